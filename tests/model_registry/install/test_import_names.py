"""`import --name`."""

import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry import library
from localspec_registry.install.import_files import import_path
from localspec_registry.progress import ignore
from tests.support.repos import installed, pulled


def imported(path, name):
    return [model.name for model in import_path(path, "q8_0", ignore, quantise, name=name)]


def test_a_model_gets_the_name_and_a_second_import_renames_it(files):
    assert imported(files["target"], "Work:v1") == ["work:v1"]
    assert library.resolve("WORK:V1").path == files["target"]
    assert imported(files["target"], "work:v1") == imported(files["target"], None) == ["work:v1"]
    imported(files["target"], "play:latest")
    assert installed() == ["play"]


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("mine", "Another model is called mine"),
        ("qwen3:8b", "the catalog's qwen3:8b-q4_k_m"),
        ("none", "a choice of draft"),
        *((name, "cannot be a model's name") for name in ("", "a/b", "m.gguf", "a b", "-x", "a:")),
    ],
)
def test_a_name_that_would_mean_two_things_changes_nothing(files, name, told):
    imported(files["good"], "mine")
    imported(files["target"], "other")
    with pytest.raises(localspec.LocalspecError, match=told):
        imported(files["target"], name)
    assert installed() == ["mine", "other"]


def test_one_name_is_not_given_to_several_models(files):
    with pytest.raises(localspec.LocalspecError, match="--name is for one"):
        imported(files["target"].parent, "mine")
    assert installed() == []


def test_a_pulled_model_keeps_its_name(publish):
    publish("tiny-Q8_0.gguf")
    with pytest.raises(localspec.LocalspecError, match="keeps that name"):
        imported(pulled("a/b").path, "mine")
    assert installed() == ["a/b:q8_0"]
