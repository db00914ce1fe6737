"""A header that makes llama.cpp abort gives an error, and the process lives."""

import numpy as np
import psutil
import pytest

import localspec
from localspec.backend.ffi import native
from localspec.backend.model import preflight
from localspec.backend.model.quantise import quantise
from localspec.interrupt import Interrupt, Interrupted
from localspec_registry.install.import_files import import_path
from localspec_registry.progress import ignore
from tests.support import tiny
from tests.support.architectures import HEADS, TINY
from tests.support.heads import random_pair
from tests.support.processes import wait_until
from tests.support.systems import held_files


@pytest.fixture
def untried():
    """Takes the place of the fixture that turns the preflight off."""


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
    path, runs, run = tiny.random_model(tmp_path / "m.gguf"), [], preflight._run
    load(path).close()
    monkeypatch.setattr(preflight, "_passed", {})
    monkeypatch.setattr(preflight, "_run", lambda *given: runs.append(given) or run(*given))
    load(path).close()
    assert runs == []
    tiny.random_model(path, metadata={"llama.block_count": 0})
    with pytest.raises(localspec.LoadError, match="crashes"):
        load(path)


def test_a_model_loads_where_no_child_can_start(load, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "_idle_sandboxes", [])
    monkeypatch.setattr("sys.executable", str(tmp_path / "missing"))
    model = load(tiny.random_model(tmp_path / "m.gguf"))
    assert model.complete("Hi", max_tokens=2).text()


def test_a_preflight_can_be_interrupted(tmp_path):
    (interrupt := Interrupt()).set()
    with pytest.raises(Interrupted):
        preflight.check_loadable(
            tiny.random_model(tmp_path / "m.gguf"), 1, interrupt, computes=True
        )


def test_a_trained_context_of_one_token_is_ignored(load, tmp_path):
    assert load(tiny.random_model(tmp_path / "m.gguf", context=1)).context == 4096


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
@pytest.mark.slow
def test_a_head_is_tried_with_its_target(load, tmp_path, kind):
    target, head = random_pair(tmp_path, kind, keys={"rope.dimension_count": 7})
    with pytest.raises(localspec.LoadError, match=f"crashes on the head in .*{head.name}"):
        load(target, head)
    import_path(head, "q8_0", ignore, quantise)
    reply = load(target, "auto").complete("Hi", max_tokens=2)
    assert reply.text()
    assert "left out" in reply.notices[0]


@pytest.mark.parametrize(
    ("kind", "tensor", "dtype"),
    [
        ("dflash", "enc.output_norm.weight", "f2"),
        ("eagle3", "fc.weight", "i4"),
        ("dflash2", "selector_hidden.weight", "i4"),
    ],
    ids=["feeding", "encoding", "a block's second row"],
)
def test_every_pass_of_a_head_is_tried(load, tmp_path, kind, tensor, dtype):
    values = np.ones(HEADS[kind](TINY).shapes[tensor], dtype)
    with pytest.raises(localspec.LoadError, match="crashes on the head"):
        load(*random_pair(tmp_path, kind, tensors={tensor: values}))


@pytest.mark.parametrize("kind", ["mtp", "mtp-file", "assistant", "dspark", "dflash2", "eagle3"])
@pytest.mark.slow
def test_a_sound_head_passes_the_preflight(tmp_path, monkeypatch, kind):
    target, head = random_pair(tmp_path, kind)
    monkeypatch.setattr(preflight, "_run", lambda test, _: test.run())
    with native.logged() as lines:
        preflight.check_loadable(target, 1, Interrupt(), True, head or target)
    log = "".join(lines)
    assert (log.count("constructing llama_context"), "failed" in log) == (2, False)


def test_the_child_that_waits_for_another_test_holds_no_file_and_then_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "_idle_sandboxes", idle := [])
    monkeypatch.setattr(preflight, "_LINGER_SECONDS", 3600)
    preflight.check_loadable(tiny.random_model(tmp_path / "a.gguf"), 1, Interrupt(), True)
    child = psutil.Process(idle[0].generation.process.pid)
    assert held_files([tmp_path / "a.gguf"], child.pid) == []
    monkeypatch.setattr(preflight, "_LINGER_SECONDS", 0)
    preflight.check_loadable(tiny.random_model(tmp_path / "b.gguf"), 1, Interrupt(), True)
    wait_until(lambda: not child.is_running())
