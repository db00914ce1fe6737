"""The client's end of llama.cpp's RPC back end, which uses the devices of another machine."""

import contextlib
import dataclasses
import itertools
import json
import mmap
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any

from localspec.backend import children
from localspec.backend.ffi import devices
from localspec.backend.ffi.layout import Device
from localspec.backend.ffi.native import call, get_proc_address, ggml
from localspec.backend.kernels import library
from localspec.backend.rpc import proxy, worker_keys
from localspec.errors import WorkerError

ANSWER_SECONDS = 10.0
# The limit for a proxy to end by itself, once llama.cpp has closed its connection.
_EXIT_SECONDS = 3.0

_SERIALS = itertools.count()
_NAMES: dict[tuple[str, int], str] = {}
# A worker serves one connection at a time, so a process's models share it.
_CONNECTIONS = weakref.WeakValueDictionary[str, "_RpcConnection"]()
_CONNECTING = threading.Lock()


def connect(endpoint: str) -> list[Device]:
    """Lists a worker's devices, for `RpcConnections`. Each `handle` is only an index."""
    worker_keys.parse_endpoint(endpoint)
    return [
        dataclasses.replace(
            device,
            name=_NAMES.setdefault((endpoint, index), f"RPC{len(_NAMES)}"),
            description=endpoint,
            handle=index,
        )
        for index, device in enumerate(_connection_to_worker(endpoint).devices)
        if device.total
    ]


class RpcConnections:
    """A model's hold on the workers of its remote devices, if it has any, until `close`.

    `handles` are the ggml devices to give to llama.cpp. Once a worker is lost, llama.cpp's calls
    still return, but with dummy data. So callers must check `require_alive` after each.
    """

    def __init__(self, chosen: Iterable[Device]) -> None:
        self.handles: list[int] = []
        self._connections: list[_RpcConnection] = []
        try:
            for device in chosen:
                self.handles.append(self._hold(device) if device.remote else device.handle)
        except BaseException:
            self.close()
            raise

    @property
    def loss(self) -> WorkerError | None:
        return next(filter(None, [connection.loss for connection in self._connections]), None)

    def require_alive(self) -> None:
        if self._connections and (loss := self.loss):
            raise loss

    def close(self) -> None:
        """Must come after llama.cpp has freed all that it had on the workers."""
        self._connections.clear()

    def _hold(self, device: Device) -> int:
        self._connections.append(_connection_to_worker(device.description))
        if device.handle >= len(found := self._connections[-1].devices):
            raise WorkerError(f"The worker at {device.description} has changed. Try again.")
        return found[device.handle].handle


class _RpcConnection:
    """A proxy process, and llama.cpp's one connection to it. Both end when this is collected."""

    def __init__(self, endpoint: str) -> None:
        add_server = rpc_function("ggml_backend_rpc_add_server", c_void_p, c_char_p)
        self._endpoint, backends = endpoint, list[int]()
        process, self._page = _start_proxy(endpoint)
        # At exit a load may still be using it. The proxy then ends when its connection does.
        weakref.finalize(self, _end, process, backends).atexit = False
        assert process.stdout
        port = process.stdout.readline().strip()
        if not port.isdigit():
            raise WorkerError(port or f"The proxy to {endpoint} did not start. Try again.")
        # llama.cpp remembers each address for ever, and ignores what follows the port. The devices
        # are not registered with ggml, so no other model lands on them.
        server = add_server(f"127.0.0.1:{port}/{next(_SERIALS)}/{endpoint}".encode())
        count = ggml("ggml_backend_reg_dev_count", c_size_t, c_void_p)(server) if server else 0
        get = ggml("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
        self._handles = [get(server, index) for index in range(count)]
        # It keeps a connection only for as long as a back end or a buffer uses it.
        if not (count and (backend := call("ggml_backend_dev_init", self._handles[0], 0))):
            raise WorkerError(f"llama.cpp cannot use {endpoint}. Run the same version there.")
        backends.append(backend)
        number = devices.describe(self._handles[0]).free
        self._page[proxy.OWNER : proxy.CAUSE] = proxy.SIZE.pack(number)
        self._page[proxy.CLAIMED] = 1
        self.refresh_devices()

    def refresh_devices(self) -> None:
        """Asks for the free memory, which also shows whether the worker is still there."""
        self.devices = [devices.describe(handle) for handle in self._handles]

    @property
    def loss(self) -> WorkerError | None:
        if not self._page[proxy.LOST]:
            return None
        cause = self._page[proxy.CAUSE :].rstrip(b"\0").decode(errors="replace")
        return WorkerError(
            f"Lost the worker at {self._endpoint} ({cause}). Check the link, start "
            "`localspec worker` there if it has stopped, and load the model again."
        )


def rpc_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    return get_proc_address(library.load().localspec_rpc(), name, result, *arguments)


def _connection_to_worker(endpoint: str) -> _RpcConnection:
    with _CONNECTING:
        if connection := _CONNECTIONS.get(endpoint):
            connection.refresh_devices()
        if not connection or connection.loss:
            connection = _CONNECTIONS[endpoint] = _RpcConnection(endpoint)
    if loss := connection.loss:
        raise loss
    return connection


def _start_proxy(endpoint: str) -> tuple[subprocess.Popen[str], mmap.mmap]:
    # No site customisation may print before the port does.
    arguments, flags = (*endpoint.split(":"), str(ANSWER_SECONDS)), ("-I", "-S", "-Xutf8")
    identities = [worker_keys.identity(key) for key in worker_keys.keys_for(endpoint)]
    try:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(proxy.PAGE_BYTES) + json.dumps(identities).encode())
            file.flush()
            page = mmap.mmap(file.fileno(), proxy.PAGE_BYTES)
            return subprocess.Popen(
                children.command(proxy.__name__, *arguments, flags=flags),
                stdin=file,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                **children.options(),
            ), page
    except OSError as error:
        raise WorkerError(
            f"Cannot start the proxy to {endpoint} ({error}). It needs a temporary file and a "
            "new process."
        ) from error


def _end(process: subprocess.Popen[str], backends: list[int]) -> None:
    """Kills the proxy only if it does not end by itself.

    Wine can leave a socket open for good if its process is killed in a call on it. The worker would
    then go on serving that connection, and admit no other.
    """
    for backend in backends:
        call("ggml_backend_free", backend)
    with process:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS if backends else 0)
        finally:
            process.kill()
