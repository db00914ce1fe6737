"""A loopback worker is a real device that is not the host, so offload is tested without a GPU."""

import socket

import pytest

import localspec
from localspec.api import entry
from localspec.api.model import engine_of
from localspec.backend.ffi import native
from localspec.backend.rpc import client
from localspec.interrupt import Interrupt
from localspec.loading import loaded_weights
from tests.support import tiny
from tests.support.processes import free_port, localspec_command, worker


@pytest.fixture(scope="module")
def workers():
    with worker() as first, worker() as second:
        yield [first, second]


def tokens_of(model, **options):
    reply = model.complete("Once upon a time", seed=1, max_tokens=50, **options)
    reply.text()
    return reply.tokens, reply.stats.accepted


@pytest.mark.parametrize(
    ("count", "layers", "expected"), [(1, "auto", 5), (1, 2, 2), (2, "auto", 5)]
)
def test_offload_gives_the_tokens_of_the_cpu(
    load, tmp_path, workers, monkeypatch, count, layers, expected
):
    # The log is collected by thread.
    monkeypatch.setattr(entry, "run_interruptible", lambda work: work(Interrupt()))
    target = tiny.random_model(tmp_path / "target.gguf", layers=4)
    draft = tiny.random_model(tmp_path / "draft.gguf", layers=4, noise=0.4)
    with native.logged() as log:
        model = load(target, draft, rpc=workers[:count], gpu_layers=layers)
    plan = engine_of(model).plan
    assert (plan.target.offload.layers, plan.drafts[0].where) == (expected, "CPU")
    assert sum("assigned to device RPC" in line for line in log) == expected
    assert all(any(f"/{w}] model buffer" in line for line in log) for w in workers[:count])
    tokens, accepted = tokens_of(model)
    local = load(target)
    assert local.device == "CPU"
    assert tokens == tokens_of(local, speculation="off")[0]
    assert accepted > 0


def test_a_failed_allocation_steps_down(load, files, workers, monkeypatch):
    real = loaded_weights.LlamaModel

    def short_of_memory(path, offload, *rest, **named):
        if offload.layers:
            raise localspec.LoadError("out of memory")
        return real(path, offload, *rest, **named)

    monkeypatch.setattr(loaded_weights, "LlamaModel", short_of_memory)
    model = load(files["target"], rpc=workers[:1])
    reply = model.complete("x", max_tokens=2)
    reply.text()
    assert model.device == "CPU"
    assert any("Allocation failed" in notice for notice in reply.notices)
    with pytest.raises(localspec.LoadError, match="out of memory"):
        load(files["target"], rpc=workers[:1], gpu_layers=2)


def test_an_unreachable_worker(files):
    with pytest.raises(localspec.LoadError, match="Cannot reach the worker"):
        localspec.load(files["target"], rpc=[f"127.0.0.1:{free_port()}"])


def test_a_port_that_is_no_worker(files, monkeypatch):
    monkeypatch.setattr(client, "ANSWER_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(localspec.LoadError, match="does not answer as a worker"):
            localspec.load(files["target"], rpc=[endpoint])


@pytest.mark.parametrize("endpoint", ["localhost", "localhost:0", "localhost:99999", ""])
def test_a_malformed_endpoint(files, endpoint):
    with pytest.raises(localspec.OptionError, match="HOST:PORT"):
        localspec.load(files["target"], rpc=[endpoint])


def test_a_worker_on_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = localspec_command("worker", "--port", taken.getsockname()[1])
    assert done.returncode == 1
    assert "Cannot listen" in done.stderr
