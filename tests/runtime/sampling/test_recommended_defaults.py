"""A model's file may recommend how to sample it, and list tokens that it must never write."""

import json

import pytest

from tests.support import tiny
from tests.support.processes import localspec_command
from tests.support.texts import finished

ASK = {"seed": 1, "max_tokens": 40}


def tokens(model, **options):
    return finished(model.complete("Hi", **ASK | options)).tokens


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {}, {"verify": "rejection"}, {"grammar": "root ::= .{40}"}],
    ids=str,
)
def test_suppressed_tokens_are_never_written(load, files, tmp_path, options):
    liked = tokens(load(files["target"]), **options)[:10]
    metadata = {"tokenizer.ggml.suppress_tokens": [*liked, 10**6]}
    model = load(tiny.random_model(tmp_path / "m.gguf", metadata=metadata), files["target"])
    written = tokens(model, **options)
    assert len(written) > 20
    assert not set(written) & set(liked)


@pytest.mark.parametrize(
    ("key", "value", "meaning"),
    [
        ("temp", 1.75, {"temperature": 1.75}),
        ("top_k", 1, {"top_k": 1}),
        ("top_p", 0.25, {"top_p": 0.25}),
        ("min_p", 0.75, {"min_p": 0.75}),
        ("penalty_repeat", 3.0, {"repeat_penalty": 3}),
        ("xtc_probability", 1.0, {"xtc_probability": 1}),
    ],
)
def test_the_file_replaces_a_default_and_the_caller_wins(
    load, files, tmp_path, key, value, meaning
):
    metadata = {f"general.sampling.{key}": value}
    model, bare = (
        load(tiny.random_model(tmp_path / "m.gguf", metadata=metadata)),
        load(files["target"]),
    )
    assert tokens(model) == tokens(bare, **meaning) != tokens(bare)
    ours = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1}
    assert tokens(model, xtc_probability=0, **ours) == tokens(bare)


def test_advice_that_is_out_of_range_is_ignored(load, files, tmp_path):
    advice = {"temp": float("nan"), "top_k": "many", "top_p": 7.0, "penalty_repeat": 0.0}
    metadata = {f"general.sampling.{key}": value for key, value in advice.items()}
    model = load(tiny.random_model(tmp_path / "m.gguf", metadata=metadata))
    assert tokens(model) == tokens(load(files["target"]))


def test_run_follows_the_file(tmp_path):
    path = tiny.random_model(tmp_path / "m.gguf", metadata={"general.sampling.top_k": 1})

    def text(*flags):
        done = localspec_command("run", path, "Hi", "--seed=1", "--max-tokens=30", "--json", *flags)
        return json.loads(done.stdout)["text"]

    assert text() == text("--temperature=0") != text("--top-k=40")
