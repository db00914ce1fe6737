"""A header that makes llama.cpp abort gives an error, and the process lives."""

import pytest

import localspec
from localspec.backend import trial
from localspec.interrupt import Interrupt, Interrupted
from tests.support import tiny


@pytest.fixture
def untried():
    """Takes the place of the fixture that turns trials off."""


@pytest.mark.parametrize(
    ("kind", "key", "value", "cause"),
    [
        ("llama", "block_count", 0, "n_layer_all > 0"),
        ("llama", "block_count", 513, "LLAMA_MAX_LAYERS"),
        ("qwen3moe", "expert_used_count", 5, "n_expert"),
        ("qwen3moe", "rope.dimension_count", 8, "n_rot"),  # In building a pass
        ("gemma3", "rope.dimension_count", 7, "n_dims % 2"),  # In computing one
    ],
)
def test_an_impossible_value_is_named(load, tmp_path, kind, key, value, cause):
    path = tiny.random_model(tmp_path / "m.gguf", kind, metadata={f"{kind}.{key}": value})
    with pytest.raises(localspec.LoadError, match=f"crashes on .*m.gguf .*{cause}"):
        load(path)


def test_a_file_is_tried_once_and_again_when_it_changes(load, tmp_path, monkeypatch):
    path, runs, run = tiny.random_model(tmp_path / "m.gguf"), [], trial._run
    load(path).close()
    monkeypatch.setattr(trial, "_passed", {})
    monkeypatch.setattr(trial, "_run", lambda *given: runs.append(given) or run(*given))
    load(path).close()
    assert runs == []
    tiny.random_model(path, metadata={"llama.block_count": 0})
    with pytest.raises(localspec.LoadError, match="crashes"):
        load(path)


def test_a_model_loads_where_no_child_can_start(load, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", str(tmp_path / "missing"))
    model = load(tiny.random_model(tmp_path / "m.gguf"))
    assert model.complete("Hi", max_tokens=2).text()


def test_a_trial_can_be_interrupted(tmp_path):
    (interrupt := Interrupt()).set()
    with pytest.raises(Interrupted):
        trial.require_sound(tiny.random_model(tmp_path / "m.gguf"), 1, interrupt, computes=True)


def test_a_trained_context_of_one_token_is_ignored(load, tmp_path):
    assert load(tiny.random_model(tmp_path / "m.gguf", context=1)).context == 4096
