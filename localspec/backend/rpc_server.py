"""A child of the worker that runs llama.cpp's RPC server for one connection, its parent's.

That server can only listen on a TCP port, and serves whoever comes. But it writes a line to its
log between accepting a connection and reading from it. The log's callback closes the listening
socket, and returns only if the connection is the parent's. Otherwise the process ends there.

The child prints JSON: `devices` and `port` before it listens, then `admitted` or an `error`. It
ends without either if someone else came first. The parent writes the address of its own end.
"""

import concurrent.futures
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

from localspec.errors import LoadError

_HOST = "127.0.0.1"
_ACCEPTED = b"Accepted client connection"
# Failures that another program can cause, by taking the port or resetting its connection.
_CONTESTED = ("Failed to create server socket", "Failed to accept client", "TCP_NODELAY")
_PARENT_SECONDS, _ACCEPT_SECONDS = 2.0, 10.0
# A new process has few of them. On Windows they are multiples of four.
_DESCRIPTORS = range(4, 1 << 16, 4) if os.name == "nt" else range(1 << 10)


class RpcServer:
    def __init__(self, output: TextIO) -> None:
        self._output = output
        self._parent = concurrent.futures.Future[tuple[str, int]]()
        self._admitted = threading.Event()
        with socket.create_server((_HOST, 0)) as spare:
            self._port: int = spare.getsockname()[1]

    def run(self, threads: int) -> None:
        """Returns when the connection has ended, as llama.cpp can accept no other."""
        try:
            self._serve(threads)
        except LoadError as error:
            self._print(error=str(error))

    def follow_parent(self) -> None:
        """Returns when the parent has gone, or if llama.cpp accepts without the line in its log."""
        if line := sys.stdin.readline():
            host, port = json.loads(line)
            self._parent.set_result((host, port))
            if self._admitted.wait(_ACCEPT_SECONDS):
                sys.stdin.read()
            else:
                self._print(error="This llama.cpp cannot keep others out. Install localspec again.")

    def _serve(self, threads: int) -> None:
        from localspec.backend import devices, native, rpc
        from localspec.backend.binding import llama_cpp

        @llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
        def log(level: int, text: bytes, data: object) -> None:
            if not text.startswith(_ACCEPTED):
                native.log(level, text, None)
                return
            try:
                self._admit()
            finally:
                # ctypes would swallow an exception, and llama.cpp would go on to serve.
                if not self._admitted.is_set():
                    os._exit(0)

        start = rpc.procedure(
            "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
        )
        lent = devices.gpus() or [devices.cpu()]
        handles = (c_void_p * len(lent))(*(device.handle for device in lent))
        llama_cpp.llama_log_set(log, None)
        self._print(devices=[device.name for device in lent], port=self._port)
        start(f"{_HOST}:{self._port}".encode(), None, threads, len(lent), handles)
        cause = native.complaint()
        if not self._admitted.is_set() and not any(words in cause for words in _CONTESTED):
            raise LoadError(f"The worker stopped: {cause}. Start it again.")

    def _admit(self) -> None:
        sockets = list(_sockets_at((_HOST, self._port)))
        connected = [each for each in sockets if _peer(each)]
        if len(sockets) == 2 and len(connected) == 1:
            [accepted], [listener] = connected, set(sockets) - set(connected)
            listener.close()
            if self._parent.result(_PARENT_SECONDS) == _peer(accepted):
                accepted.detach()
                self._admitted.set()
                self._print(admitted=True)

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


def main(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A GPU's driver may print too.
    server = RpcServer(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)

    def follow_parent() -> None:
        try:
            server.follow_parent()
        finally:
            os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    server.run(threads)
    # llama.cpp leaves its back ends allocated, and Metal's destructors would abort over that.
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
