"""Removing a model, or choosing a draft, takes work in proportion to the number of models."""

import shutil
from unittest import mock

import pytest

from localspec_registry import library, pairing, storage
from localspec_registry.install import removal
from localspec_registry.library import index
from localspec_registry.metadata import modelfile
from tests.support import tiny

COUNT = 40


@pytest.fixture(autouse=True)
def installed(tmp_path):
    """`cub` is every fox's best draft, and `runt` could draft for them too."""
    sizes = {"fox0": 8, "cub": 1, "runt": 2}
    paths = {n: tiny.random_model(tmp_path / f"{n}.gguf", layers=k) for n, k in sizes.items()}
    for name in (f"fox{number}" for number in range(1, COUNT)):
        paths[name] = tmp_path / f"{name}.gguf"
        shutil.copy(paths["fox0"], paths[name])
    with index.editing() as records:
        records |= {name: index.LibraryEntry.of(path, "imported") for name, path in paths.items()}


@pytest.mark.parametrize(("name", "is_needed"), [("cub", True), ("runt", False), ("fox3", False)])
def test_a_plan_to_remove(monkeypatch, name, is_needed):
    monkeypatch.setattr(modelfile, "stamp", stamps := mock.Mock(wraps=modelfile.stamp))
    notes = removal.plan_removal(name).notes
    assert stamps.call_count < 40 * COUNT
    assert [("fox0, " in note, " and others" in note) for note in notes] == [
        (True, True)
    ] * is_needed


def test_the_caches_of_headers_are_not_read_for_each_model(monkeypatch):
    found = library.scan()
    monkeypatch.setattr(storage, "read", reads := mock.Mock(wraps=storage.read))
    assert [draft.name for draft in pairing.choose(found.get("fox0"), found)] == ["cub"]
    assert reads.call_count < 10
