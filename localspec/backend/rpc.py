"""Both ends of llama.cpp's RPC back end, which lends one machine's devices to another."""

import ctypes
import queue
import re
import socket
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any

from localspec.backend import devices, native
from localspec.backend.layout import Device
from localspec.backend.native import ggml
from localspec.errors import LoadError, OptionError

ANSWER_SECONDS = 10.0


def connect(endpoint: str) -> list[Device]:
    """A worker's devices. They are not registered with ggml, so no other model lands on them."""
    address = re.fullmatch(r"([\w.-]+):(\d{1,5})", endpoint, re.ASCII)
    if not address or not 0 < int(address[2]) < 65536:
        raise OptionError(f"rpc wants HOST:PORT with a name or an IPv4 address, not {endpoint!r}.")
    add_server = _procedure("ggml_backend_rpc_add_server", c_void_p, c_char_p)
    try:
        socket.create_connection((address[1], int(address[2])), ANSWER_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise LoadError(
            f"Cannot reach the worker at {endpoint} ({error}). "
            "Start `localspec worker` there, and check the tunnel."
        ) from error

    answer = queue.SimpleQueue[list[Device]]()

    def ask() -> None:
        worker = add_server(endpoint.encode())
        count = ggml("ggml_backend_reg_dev_count", c_size_t, c_void_p)(worker) if worker else 0
        get = ggml("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
        answer.put([devices.describe(get(worker, index)) for index in range(count)])

    # llama.cpp waits for the greeting for ever, and a worker greets one client at a time.
    threading.Thread(target=ask, daemon=True).start()
    try:
        found = [device for device in answer.get(timeout=ANSWER_SECONDS) if device.total]
    except queue.Empty:
        found = []
    if not found:
        raise LoadError(
            f"{endpoint} does not answer as a worker. It may be serving another client; "
            "otherwise run the same version of `localspec worker` there."
        )
    return found


def lent_devices() -> list[Device]:
    return devices.gpus() or [devices.cpu()]


def serve(host: str, port: int, threads: int, ready: Callable[[], object]) -> None:
    """Serves this machine's devices until the process ends."""
    start = _procedure(
        "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
    )
    try:
        address = socket.gethostbyname(host)
        socket.create_server((address, port)).close()
    except (OSError, UnicodeError) as error:
        raise LoadError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
        ) from error
    handles = [device.handle for device in lent_devices()]
    array = (c_void_p * len(handles))(*handles)
    # The call never returns, so it gets a thread of its own and Ctrl+C still reaches this one.
    arguments = (f"{address}:{port}".encode(), None, threads, len(handles), array)
    server = threading.Thread(target=start, args=arguments, daemon=True)
    server.start()
    server.join(0.2)
    if server.is_alive():
        ready()
    while server.is_alive():
        server.join(0.5)
    raise LoadError(f"The worker stopped: {native.complaint()}. Start it again.")


def _procedure(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    backend = ggml("ggml_backend_reg_by_name", c_void_p, c_char_p)(b"RPC")
    if not backend:
        raise LoadError(
            "This build of llama.cpp has no RPC. `localspec doctor` prints the command that "
            "rebuilds it."
        )
    find = ggml("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    function: Callable[..., Any] = ctypes.CFUNCTYPE(result, *arguments)(
        find(backend, name.encode())
    )
    return function
