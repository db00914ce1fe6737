"""A child of the worker that runs llama.cpp's RPC server for one connection, its parent's.

That server can only listen on a TCP port, and serves whoever comes. But it writes a line to its
log between accepting a connection and reading from it. The log's callback closes the listening
socket, and returns only if the connection is the parent's. Otherwise the process ends there.

The child prints JSON: `devices` and `port` before it listens, then `admitted` or an `error`. It
ends without either if someone else came first. The parent writes the address of its own end.
No thread waits on standard input otherwise: on Windows that holds up the loading of libraries.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from ctypes import c_char_p, c_size_t, c_void_p
from typing import TextIO

from localspec.backend import children
from localspec.errors import LoadError

_HOST = "127.0.0.1"
_ACCEPTED = b"Accepted client connection"
# Failures that another program can cause, by taking the port or resetting its connection.
_CONTESTED = ("Failed to create server socket", "Failed to accept client", "TCP_NODELAY")
# For the parent to give its address, and to connect at all: it may have been killed.
_ADDRESS_SECONDS, _CONNECT_SECONDS = 2.0, 300.0
# A new process has few of them. On Windows they are multiples of four.
_DESCRIPTORS = range(4, 1 << 16, 4) if os.name == "nt" else range(1 << 10)


class RpcServer:
    """llama.cpp's RPC server, restricted to the parent's connection."""

    def __init__(self, output: TextIO) -> None:
        self._output = output
        self._admitted = False
        with socket.create_server((_HOST, 0)) as spare:
            self._port: int = spare.getsockname()[1]

    def run(self, threads: int) -> None:
        """Returns when the connection has ended, as llama.cpp can accept no other."""
        try:
            self._serve(threads)
        except LoadError as error:
            self._print(error=str(error))

    def _serve(self, threads: int) -> None:
        from localspec.backend.ffi import devices, native
        from localspec.backend.ffi.binding import llama_cpp
        from localspec.backend.rpc import client

        @llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
        def log(level: int, text: bytes, data: object) -> None:
            if not text.startswith(_ACCEPTED):
                native.log(level, text, None)
                # The client would be sent stale results. It had better lose the worker.
                if native.gpu_has_failed([text.decode(errors="replace")]):
                    children.exit_now(1)
                return
            try:
                self._admit()
            finally:
                # ctypes would swallow an exception, and llama.cpp would go on to serve.
                if not self._admitted:
                    children.exit_now(0)

        start = client.rpc_function(
            "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
        )
        served = devices.gpus() or [devices.cpu()]
        handles = (c_void_p * len(served))(*(device.handle for device in served))
        llama_cpp.llama_log_set(log, None)
        self._print(devices=[device.name for device in served], port=self._port)
        self._exit_unless_admitted(_CONNECT_SECONDS)
        start(f"{_HOST}:{self._port}".encode(), None, threads, len(served), handles)
        cause = native.last_error()
        if not self._admitted and not any(words in cause for words in _CONTESTED):
            raise LoadError(f"The worker stopped: {cause}. Start it again.")

    def _admit(self) -> None:
        sockets = list(_sockets_at((_HOST, self._port)))
        connected = [each for each in sockets if _peer(each)]
        if len(sockets) == 2 and len(connected) == 1:
            [accepted], [listener] = connected, set(sockets) - set(connected)
            listener.close()
            self._exit_unless_admitted(_ADDRESS_SECONDS)
            if tuple(json.loads(sys.stdin.readline())) == _peer(accepted):
                accepted.detach()
                self._admitted = True
                self._print(admitted=True)

    def _exit_unless_admitted(self, seconds: float) -> None:
        def check() -> None:
            if not self._admitted:
                children.exit_now(0)

        timer = threading.Timer(seconds, check)
        timer.daemon = True
        timer.start()

    def _print(self, **message: object) -> None:
        print(json.dumps(message), file=self._output, flush=True)


def _sockets_at(address: tuple[str, int]) -> Iterator[socket.socket]:
    """llama.cpp's own sockets, which its interface does not give."""
    for descriptor in _DESCRIPTORS:
        with contextlib.suppress(OSError):
            found, wanted = socket.socket(fileno=descriptor), False
            try:
                wanted = found.getsockname() == address
            finally:
                if not wanted:
                    found.detach()
            if wanted:
                yield found


def _peer(connection: socket.socket) -> object:
    try:
        return connection.getpeername()
    except OSError:
        return None


def main(threads: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    RpcServer(os.fdopen(children.set_up(), "w", encoding="utf-8")).run(int(threads))
    # llama.cpp leaves its back ends allocated, and Metal's destructors would abort over that.
    children.exit_now(0)
