"""The connection to a server's private port, which carries any number of calls at once.

Two threads of its own use the socket. Callers touch only queues, so Ctrl+C or the garbage collector
can neither cut a message in two nor leave a lock held.
"""

import collections
import contextlib
import functools
import itertools
import os
import queue
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any

from localspec.api.remote import wire
from localspec.api.remote.instances import PRIVATE_HOST, PrivatePort
from localspec.engine.thread import POLL_SECONDS
from localspec.errors import ClosedError, ServerError
from localspec_registry.progress import Report, ignore

_GREETING_SECONDS, _CLOSING_SECONDS = 10, 1
_RESTART = "Restart it with `localspec stop` and `localspec serve --detach`."


class ServerConnection:
    """A connection on which both ends have shown their keys."""

    def __init__(self, port: PrivatePort | None) -> None:
        if not port or port.version != wire.version():
            raise ServerError(f"The server runs another version of localspec. {_RESTART}")
        self.closed = self.lost = False
        self._socket, self._process = _greeted(port), os.getpid()
        self._numbers = itertools.count()
        self._calls = weakref.WeakValueDictionary[int, RemoteCall]()
        self._outbox = queue.SimpleQueue[bytes | None]()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._writer.start()
        self._reader.start()

    def start(self, method: str, *arguments: object) -> "RemoteCall":
        self.require_open()
        number = next(self._numbers)
        call = self._calls[number] = RemoteCall(self, number, self._outbox.put)
        self._outbox.put(wire.pack(number, method, arguments))
        return call

    def require_open(self) -> None:
        if self.closed:
            raise ClosedError("This model is closed. Connect again to use it.")
        if self._process != os.getpid():
            raise ServerError("A forked process cannot use its parent's connection. Connect again.")
        if self.lost:
            raise ServerError("The server has stopped. Start it again, or load the model here.")

    def hang_up(self) -> None:
        """Ends the connection after what has been queued. The server cancels its calls."""
        self.closed = True
        self._outbox.put(None)
        self._wake_all()

    def close(self) -> None:
        """`hang_up`, with a short wait for the server to have done so too."""
        self.hang_up()
        self._reader.join(_CLOSING_SECONDS)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._outbox.get():
                self._socket.sendall(data)
            self._socket.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        try:
            with contextlib.suppress(OSError, EOFError), self._socket.makefile("rb") as stream:
                while True:
                    [length] = wire.LENGTH.unpack(_exactly(stream.read, wire.LENGTH.size))
                    self._deliver(*wire.unpack(_exactly(stream.read, length)))
        finally:
            self.lost = True
            self._outbox.put(None)
            self._wake_all()
            self._writer.join()
            self._socket.close()

    def _deliver(self, number: int, word: str, value: object) -> None:
        if call := self._calls.get(number):
            call.answers.append((word, value))
            call.wake()

    def _wake_all(self) -> None:
        for reference in self._calls.valuerefs():
            if call := reference():
                call.wake()


class RemoteCall:
    """A call that the server is working on. It is cancelled once nobody holds it."""

    def __init__(
        self, connection: ServerConnection, number: int, send: Callable[[bytes], None]
    ) -> None:
        self.answers = collections.deque[tuple[str, Any]]()
        self.read = functools.partial(send, wire.pack(number, "read", ()))
        self.cancel = functools.partial(send, wire.pack(number, "cancel", ()))
        self._connection = connection
        self._callbacks: set[Callable[[], object]] = set()
        weakref.finalize(self, self.cancel)

    def has_answer(self) -> bool:
        """Raises if none can come. What a server sent before it stopped still counts."""
        if self._connection.closed or not self.answers:
            self._connection.require_open()
        return bool(self.answers)

    def take(self) -> Any:
        word, value = self.answers.popleft()
        if word == "error":
            raise value
        return value

    def wait(self, progress: Report = ignore) -> Any:
        """The next answer. Any exception, as from Ctrl+C or from `progress`, cancels the call."""
        changed = queue.SimpleQueue[None]()
        wake = functools.partial(changed.put, None)
        try:
            while True:
                self.call_on_change(wake)
                if not self.has_answer():
                    with contextlib.suppress(queue.Empty):
                        changed.get(timeout=POLL_SECONDS)
                elif self.answers[0][0] == "progress":
                    progress(self.take())
                else:
                    return self.take()
        except BaseException:
            self.cancel()
            raise

    def call_on_change(self, callback: Callable[[], object]) -> None:
        self._callbacks.add(callback)

    def wake(self) -> None:
        while self._callbacks:
            # Another thread may have taken the last callback, or its event loop may have closed.
            with contextlib.suppress(KeyError, RuntimeError):
                self._callbacks.pop()()


def _greeted(port: PrivatePort) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        try:
            link = on_failure.enter_context(socket.socket())
            link.settimeout(_GREETING_SECONDS)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.connect((PRIVATE_HOST, port.number))
            link.sendall(port.client_key.encode())
            with link.makefile("rb") as stream:
                answer = stream.read(len(port.server_key))
            if not answer:
                raise ConnectionResetError("it has closed the connection")
        except OSError as error:
            raise ServerError(f"The server does not answer ({error}). {_RESTART}") from error
        if answer != port.server_key.encode():
            raise ServerError(f"What answers at the server's port lacks its key. {_RESTART}")
        link.settimeout(None)
        on_failure.pop_all()
    return link


def _exactly(read: Callable[[int], bytes], count: int) -> bytes:
    if len(data := read(count)) < count:
        raise EOFError
    return data
