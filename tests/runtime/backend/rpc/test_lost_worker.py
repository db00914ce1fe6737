"""A worker that is lost or frozen gives an error. Left to llama.cpp, it would end this process."""

import contextlib
import signal
import struct
import threading

import gguf
import httpx2
import numpy as np
import psutil
import pytest

import localspec
from localspec.backend.rpc import client, proxy
from localspec.engine.cache import disk
from tests.support import tiny
from tests.support.processes import children_running, free_port, started, wait_until, worker
from tests.support.systems import WINDOWS
from tests.support.workers import Cable, worker_at
from tests.tui.chat.test_app import chatting

slow = pytest.mark.slow

LOST = r"Lost the worker at 127\.0\.0\.1:\d+ .* load the model again"
SILENT = "no sign of life"
LONG = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 300)))


@pytest.fixture(scope="module")
def address():
    with worker() as running:
        yield running


@pytest.fixture
def cable(address):
    with contextlib.closing(Cable(address)) as connection:
        yield connection


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """More than the sockets on the way can hold."""
    return tiny.random_model(tmp_path_factory.mktemp("large") / "large.gguf", width=512, layers=3)


@pytest.fixture
def impatient(monkeypatch):
    """A live worker must stay within this too. On Windows it is silent while it starts a child."""
    monkeypatch.setattr(client, "ANSWER_SECONDS", 5.0 if WINDOWS else 1.0)


def tokens_of(model, prompt="Once upon a time"):
    reply = model.complete(prompt, seed=1, max_tokens=20)
    reply.text()
    return reply.tokens


def proxies(address):
    return children_running(proxy.__name__, *address.split(":"))


def servers(worker):
    return children_running("localspec.backend.rpc.server_child", parent=worker.pid)


def test_a_killed_worker_and_its_successor(load, files):
    port = free_port()
    workers = [f"127.0.0.1:{port}"]
    with worker_at(port):
        old = load(files["target"], rpc=workers)
        tokens = tokens_of(old)
    with worker_at(port):
        new = load(files["target"], rpc=workers)
        for _ in range(2):
            with pytest.raises(localspec.LoadError, match=LOST):
                tokens_of(old)
        old.close()
        assert (tokens_of(new), new.device) == (tokens, old.device)


def test_a_worker_outlives_a_crash_of_llama_cpp(load, files):
    port = free_port()
    workers = [f"127.0.0.1:{port}"]
    with worker_at(port) as process:
        model = load(files["target"], rpc=workers)
        tokens = tokens_of(model)
        [server] = servers(process)
        server.kill()
        with pytest.raises(localspec.LoadError, match=LOST):
            tokens_of(model)
        assert tokens_of(load(files["target"], rpc=workers)) == tokens
        [server] = servers(process)
    wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)


def test_a_frozen_worker(load, files, impatient):
    port = free_port()
    workers = [f"127.0.0.1:{port}"]
    with worker_at(port) as process:
        model = load(files["target"], rpc=workers)
        tokens = tokens_of(model)
        psutil.Process(process.pid).suspend()
        with pytest.raises(localspec.LoadError, match=SILENT):
            tokens_of(model)
        model.close()
        psutil.Process(process.pid).resume()
        assert tokens_of(load(files["target"], rpc=workers)) == tokens


@slow
def test_cancel_and_close_in_a_pass_that_is_stuck(load, files, cable, impatient):
    model = load(files["target"], rpc=[cable.address])
    reply = model.complete("Once upon a time")
    cable.fail_in(1, "requests", "freeze")
    reader = threading.Thread(target=reply.text)
    reader.start()
    wait_until(lambda: cable.failed)
    reply.cancel()
    reader.join()
    assert reply.finish_reason == "cancelled"
    model.close()
    assert not proxies(cable.address)


@pytest.mark.parametrize(
    ("count", "way"),
    [
        pytest.param(100_000, "requests", id="the upload"),
        pytest.param(10_000, "replies", id="the timed passes"),
    ],
)
def test_a_loss_while_loading_is_no_reason_to_step_down(load, files, cable, count, way):
    cable.fail_in(count, way)
    with pytest.raises(localspec.LoadError, match=LOST):
        load(files["target"], rpc=[cable.address])


def test_a_loss_while_the_devices_are_listed(load, files, cable, monkeypatch):
    refresh_devices = client._RpcConnection.refresh_devices

    def cut(connection):
        cable.fail_in(1, "requests")
        refresh_devices(connection)

    monkeypatch.setattr(client._RpcConnection, "refresh_devices", cut)
    with pytest.raises(localspec.LoadError, match=LOST):
        load(files["target"], rpc=[cable.address])


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        pytest.param("llama", {}, marks=slow),
        pytest.param("qwen35", {"gpu_layers": 2}, marks=slow),
        ("qwen3moe", {"cpu_experts": 2}),
    ],
)
def test_no_dummy_token_reaches_a_reply(load, tmp_path, cable, architecture, options):
    path = tiny.random_model(tmp_path / "model.gguf", architecture)
    expected = tokens_of(load(path))
    for way, count in [("replies", 5), ("replies", 5000), ("requests", 50_000)]:
        with load(path, rpc=[cable.address], **options) as model:
            cable.fail_in(count, way)
            reply = model.complete("Once upon a time", seed=1, max_tokens=200)
            with pytest.raises(localspec.LoadError, match=LOST):
                reply.text()
            assert reply.tokens[:20] == expected[: len(reply.tokens)]


@pytest.mark.parametrize(("fails", "stored"), [(False, 1), (True, 0)])
def test_no_dummy_state_reaches_the_disk(load, files, cable, fails, stored):
    with load(files["target"], rpc=[cable.address], disk_cache=100) as model:
        tokens_of(model, LONG)
        if fails:
            cable.fail_in(100_000, "replies")
    assert (cable.failed, len(disk.sizes())) == (fails, stored)


@slow
def test_a_freeze_in_the_upload(load, large, cable, impatient):
    cable.fail_in(100_000, "requests", "freeze")
    with pytest.raises(localspec.LoadError, match=SILENT):
        load(large, rpc=[cable.address])


@slow
def test_a_slow_worker_is_waited_for(load, large, cable, impatient):
    """Requests that are held up look like a long pass: nothing comes back but beats."""
    cable.fail_in(100_000, "requests", 2 * client.ANSWER_SECONDS)
    model = load(large, rpc=[cable.address])
    assert cable.failed
    cable.fail_in(1, "requests", 2 * client.ANSWER_SECONDS)
    assert tokens_of(model) == tokens_of(load(large))


def test_models_share_a_worker_and_the_last_one_frees_it(load, files, address):
    first, second = (load(files["target"], rpc=[address]) for _ in range(2))
    tokens = tokens_of(first)
    first.close()
    [process] = proxies(address)
    # Neither Ctrl+C nor a service's stop may take it from under llama.cpp.
    for number in () if WINDOWS else (signal.SIGINT, signal.SIGTERM):
        process.send_signal(number)
    assert tokens_of(second) == tokens
    second.close()
    assert not proxies(address)


def test_the_proxy_ends_by_itself_and_is_not_killed(load, files, address, monkeypatch):
    start, processes = client._start_proxy, []

    def noted(endpoint):
        process, page = start(endpoint)
        processes.append(process)
        return process, page

    monkeypatch.setattr(client, "_start_proxy", noted)
    monkeypatch.setattr(client, "_EXIT_SECONDS", 60)
    with load(files["target"], rpc=[address]) as model:
        tokens_of(model)
    assert {process.returncode for process in processes} == {0}


def test_dummy_experts_differ_within_each_row():
    # A request starts with the tensor's id, type, buffer and width, and ends with the size.
    request = struct.pack("<QIQI264xQ", 1, gguf.GGMLQuantizationType.I32, 1, 3, 48)
    size, pattern = proxy._dummy_reply(8, request)
    reply = proxy._repeated(pattern, 0, 16) + proxy._repeated(pattern, 16, size - 16)
    assert np.frombuffer(reply, np.int32).tolist() == [0, 1, 2] * 4


@slow
async def test_the_chat_shows_the_loss_and_loads_again(tmp_path, cable):
    path = tiny.scripted_model(tmp_path / "m.gguf", ["Hel", "lo"])
    async with chatting(path, rpc=[cable.address]) as user:
        await user.ask("One")
        cable.fail_in(1, "requests")
        await user.ask("Two")
        await user.until("Lost the worker")
        await user.enter(f"/model {path}")
        await user.until(lambda: user.app.loaded)
        await user.ask("Three")
        assert user.thread[-2:] == ["Three", "Hello"]


@slow
def test_the_server_shows_the_loss_and_goes_on(files, cable):
    with started("serve", files["target"], "--port", 0, "--rpc", cable.address) as process:
        url = next(line for line in process.stderr if b"Serving" in line).split()[-1].decode()
        wait_until(lambda: httpx2.get(f"{url}/models").is_success)
        cable.fail_in(1, "requests")
        for stream in (False, True):
            answer = httpx2.post(f"{url}/completions", json={"prompt": "Hi", "stream": stream})
            assert "Lost the worker" in answer.text
        assert httpx2.get(f"{url}/models").is_success
        health = httpx2.get(httpx2.URL(url).join("/health"))
        assert (health.status_code, health.json()["status"]) == (503, "worker lost")
