"""Only a holder of the worker's key can reach llama.cpp, on any port at either end."""

import asyncio
import contextlib
import json
import os
import socket
import ssl
import subprocess
import threading

import psutil
import pytest

import localspec
from localspec.backend import children
from localspec.backend.rpc import client as rpc_client
from localspec.backend.rpc import proxy, worker_keys
from localspec.backend.rpc import server as rpc_server
from tests.support.processes import (
    children_running,
    free_port,
    localspec_command,
    started,
    wait_until,
    worker,
)
from tests.support.systems import is_private, windows_lacks, wine_lacks
from tests.support.workers import Cable, worker_at

OTHER_KEY = "0123456789abcdef" * 4
HELLO = proxy.REQUEST.pack(14, 24) + bytes(24)
DEVICE_MEMORY = proxy.REQUEST.pack(11, 4) + bytes(4)
FIRST_GREETING = b"localspec worker 1\n"
NO_KEY = r"needs a key .*--show-key.*--add-key 127\.0\.0\.1:\d+"


@pytest.fixture(scope="module")
def address():
    with worker() as running:
        yield running


@pytest.fixture
def key(address):
    return os.environ[worker_keys.VARIABLE].split(",")[0]


def connection_to(address):
    return socket.create_connection(worker_keys.parse_endpoint(address), 60)


def answer(connection, request):
    """What comes back first, or nothing if the connection ends."""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        connection.sendall(request)
        return connection.recv(4096)
    return b""


def listening_ports(*processes):
    connections = [each for process in processes for each in process.net_connections()]
    return {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}


def test_a_key_is_made_once_kept_private_and_passed_on(files, home, tmp_path, monkeypatch):
    monkeypatch.delenv(worker_keys.VARIABLE, raising=False)
    address = f"127.0.0.1:{(port := free_port())}"
    with started("worker", "--port", port, "--threads", 1) as process:
        said = (process.stderr.readline() + process.stderr.readline()).decode()
        assert f"`localspec worker --add-key {address}`" in said
        key = localspec_command("worker", "--show-key").stdout
        assert key == (home / "keys/worker.key").read_text()
        assert rpc_client.connect(address)

        monkeypatch.setenv("LOCALSPEC_HOME", str(tmp_path / "client"))
        with pytest.raises(localspec.LoadError, match=NO_KEY):
            rpc_client.connect(address)
        added = localspec_command("worker", "--add-key", address, stdin=key.encode())
        shown = localspec_command("show", files["target"], "--rpc", address, "--json")
        assert (added.returncode, shown.returncode) == (0, 0)
        with localspec.load(files["target"], rpc=[address]) as model:
            assert "RPC" in model.device
            ours = psutil.Process().children(recursive=True)
            said += str([child.as_dict(["cmdline", "environ"]) for child in ours])
    assert key.strip() not in said + added.stderr + shown.stdout + shown.stderr
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    holders = [path for path in files if key.strip().encode() in path.read_bytes()]
    assert [is_private(path.parent) and is_private(path) for path in holders] == [True, True]


def test_a_wrong_key(address, key, monkeypatch):
    monkeypatch.setenv(worker_keys.VARIABLE, OTHER_KEY)
    with pytest.raises(localspec.LoadError, match=NO_KEY) as refusal:
        rpc_client.connect(address)
    assert OTHER_KEY not in str(refusal.value)
    monkeypatch.setenv(worker_keys.VARIABLE, f"{OTHER_KEY},{key}")
    assert rpc_client.connect(address)


def test_one_workers_key_does_not_let_it_pose_as_another(address, key, monkeypatch):
    monkeypatch.delenv(worker_keys.VARIABLE)
    worker_keys.add_key("elsewhere:50052", key)
    with pytest.raises(localspec.LoadError, match=NO_KEY):
        rpc_client.connect(address)


def test_bad_keys_are_refused_and_not_repeated(home, monkeypatch):
    cut = OTHER_KEY[:-1]
    for words, given in [("a:1", cut), ("a:1", "\xe9"), (OTHER_KEY, ""), (f"{OTHER_KEY}:1", "")]:
        done = localspec_command("worker", "--add-key", words, stdin=given.encode("latin-1"))
        assert done.returncode
        assert cut not in done.stderr
    assert not home.exists()
    monkeypatch.setenv(worker_keys.VARIABLE, cut)
    with pytest.raises(localspec.OptionError, match=worker_keys.VARIABLE) as refusal:
        rpc_client.connect("127.0.0.1:1")
    assert cut not in str(refusal.value)


@pytest.mark.parametrize(
    ("mode", "text", "cause"),
    [
        pytest.param(0o644, OTHER_KEY, "Other users", marks=windows_lacks("modes"), id="exposed"),
        pytest.param(0o600, "", "is damaged", id="damaged"),
    ],
)
def test_a_worker_does_not_start_with_an_exposed_or_damaged_key(mode, text, cause):
    worker_keys.own_key()
    worker_keys.own_key_path().write_text(text)
    worker_keys.own_key_path().chmod(mode)
    done = localspec_command("worker", "--port", free_port())
    assert (done.returncode, cause in done.stderr) == (1, True)


@pytest.mark.parametrize("has", ["the key", "another key", "no key"])
def test_the_worker_checks_a_client_that_does_not_check_it(address, key, has):
    own = {"the key": key, "another key": OTHER_KEY}.get(has)
    context = proxy.tls_context(ssl.PROTOCOL_TLS_CLIENT, worker_keys.identity(own) if own else "")
    context.verify_mode = ssl.CERT_NONE
    with context.wrap_socket(connection_to(address)) as client:
        assert bool(answer(client, proxy.INTERVAL.pack(60_000) + HELLO)) == (has == "the key")


@pytest.mark.parametrize("sent", [HELLO, FIRST_GREETING + bytes(2)], ids=["llama.cpp", "older"])
def test_a_client_without_tls_is_turned_away(address, sent):
    with connection_to(address) as client:
        # Nothing, or a TLS alert.
        assert answer(client, sent)[:1] in (b"", b"\x15")


def test_a_worker_without_tls_is_named_as_another_version():
    with socket.create_server(("127.0.0.1", 0)) as older:

        def refuse():
            with older.accept()[0] as client:
                client.recv(len(FIRST_GREETING))

        threading.Thread(target=refuse, daemon=True).start()
        with pytest.raises(localspec.LoadError, match="Run the same version"):
            rpc_client.connect(f"127.0.0.1:{older.getsockname()[1]}")


def test_silent_strangers_keep_nobody_out(address, monkeypatch):
    """The client would give up before the worker drops them for their silence."""
    monkeypatch.setattr(rpc_client, "ANSWER_SECONDS", rpc_server._WAIT_SECONDS / 2)
    with contextlib.ExitStack() as stack:
        count = 2 * rpc_server._MAX_HANDSHAKES
        oldest, *_ = [stack.enter_context(connection_to(address)) for _ in range(count)]
        assert rpc_client.connect(address)
        oldest.setblocking(False)
        assert answer(oldest, b"") == b""


def test_the_link_is_secret_and_notices_a_changed_bit(load, files, address):
    with contextlib.closing(Cable(address, record=True)) as cable:
        model = load(files["target"], rpc=[cable.address])
        assert len(cable.carried["requests"]) > files["target"].stat().st_size / 2
        assert b"attn_q.weight" not in cable.carried["requests"]
        cable.fail_in(1000, "replies", "flip")
        with pytest.raises(localspec.LoadError, match="Lost the worker"):
            model.complete("Once upon a time", max_tokens=20).text()


@wine_lacks("list of a process's listening sockets")
def test_only_the_gateway_listens_at_either_end(load, files):
    with worker_at(port := free_port()) as process:
        gateway = psutil.Process(process.pid)
        assert listening_ports(gateway, *gateway.children()) == {port}
        load(files["target"], rpc=[f"127.0.0.1:{port}"])
        assert listening_ports(gateway, *gateway.children()) == {port}
        [ours] = children_running(proxy.__name__)
        wait_until(lambda: not listening_ports(ours))


@pytest.mark.parametrize("first", ["the parent", "a stranger"])
def test_llama_cpp_serves_only_its_parent_whoever_comes_first(first):
    command = children.command("localspec.backend.rpc.server_child", "1")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, **children.options()) as server:
        port = json.loads(server.stdout.readline())["port"]

        def connected():
            with contextlib.suppress(ConnectionRefusedError):
                return connection_to(f"127.0.0.1:{port}")

        with wait_until(connected) as client:
            client.sendall(HELLO)
            host, own = client.getsockname()
            told = [host, own if first == "the parent" else own ^ 1]
            os.write(server.stdin.fileno(), f"{json.dumps(told)}\n".encode())
            assert bool(answer(client, b"")) == (first == "the parent")
        assert server.wait() == 0


async def test_the_worker_starts_another_server_after_a_stranger_came_first(monkeypatch):
    connect, strangers, ready = asyncio.open_connection, [], asyncio.Event()

    async def second(host, port, **options):
        if not strangers:
            strangers.append(await connect(host, port))
            strangers[0][1].write(HELLO)
        return await connect(host, port, **options)

    monkeypatch.setattr(asyncio, "open_connection", second)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        gateway = asyncio.create_task(
            rpc_server._TlsGateway(listener, None).run(1, lambda _: ready.set())
        )
        await asyncio.wait_for(ready.wait(), 60)
        gateway.cancel()
        await asyncio.wait([gateway])
    with contextlib.closing(strangers[0][1]), pytest.raises(ConnectionResetError):
        await strangers[0][0].read()


def test_a_stranger_at_the_proxy_gets_nothing_passed_on_and_holds_nobody_up(address, monkeypatch):
    strangers, start = [], rpc_client._start_proxy

    class Port:
        """Strangers connect as soon as the proxy listens, before llama.cpp can."""

        def __init__(self, pipe):
            self.close, self._pipe = pipe.close, pipe

        def readline(self):
            port = self._pipe.readline()
            strangers.extend(connection_to(f"127.0.0.1:{int(port)}") for _ in range(3))
            before = len(cable.carried["requests"])
            assert answer(strangers[0], proxy.REQUEST.pack(0, 12) + bytes(12)) == b""
            assert answer(strangers[1], DEVICE_MEMORY)
            assert len(cable.carried["requests"]) == before
            return port

    def watched(endpoint):
        process, page = start(endpoint)
        process.stdout = Port(process.stdout)
        return process, page

    monkeypatch.setattr(rpc_client, "_start_proxy", watched)
    with contextlib.closing(Cable(address, record=True)) as cable:
        connection = rpc_client._connection_to_worker(cable.address)
        assert connection.devices[0].total > 1 << 20
        for stranger in strangers:
            with stranger:
                assert answer(stranger, DEVICE_MEMORY) == b""
        connection.refresh_devices()
        assert not connection.loss
