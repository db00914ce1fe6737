"""Stands between llama.cpp's RPC client and a worker, and answers for the worker once it is lost.

The client has no time-out, and aborts its process at any failure. So it talks to this program,
which never fails it: the loss goes into a page of shared memory, and the replies are made up.

It is a process because a thread would wait for the GIL at each message, and for itself if the
garbage collector closed a model on it. It uses only the standard library, to start quickly.
"""

import contextlib
import mmap
import select
import signal
import socket
import struct
import sys
from collections.abc import Iterator

# Both ends send the greeting, and the client adds the milliseconds between the worker's beats.
GREETING, INTERVAL = b"localspec worker 1\n", struct.Struct("<H")
# A request is a command, a size and data. A reply is a size and data. A beat is this size alone.
REQUEST, SIZE, BEAT = struct.Struct("<BQ"), struct.Struct("<Q"), b"\xff" * 8
CHUNK = 1 << 18
# The page has two flags, and then the cause of the loss.
PAGE_BYTES, CLAIMED, LOST, CAUSE = 512, 0, 1, 2

_BEATS_MISSED = 10
# The commands that have a reply, in this version of llama.cpp's protocol.
_VERSION = 10
_ALLOC_BUFFER, _GET_TENSOR, _HELLO, _DEVICE_COUNT, _GET_TENSOR_2D = 0, 8, 14, 15, 19
_TYPE_AND_WIDTH, _INDICES, _MOST_EXPERTS = struct.Struct("<8xI8xI"), 26, 1024
_ADDRESS = SIZE.pack(1 << 40)
_MADE_UP = {
    1: SIZE.pack(256),  # The alignment
    2: SIZE.pack(1 << 60),  # The largest buffer
    3: _ADDRESS,  # A buffer's base
    7: b"\1",  # A tensor is in the worker's cache
    9: b"\1",  # A tensor was copied
    11: bytes(16),  # Free and total memory
    13: bytes(8),  # A tensor's size, which the client raises to the least
    20: b"\0",  # The workers could not join each other
}


class Relay:
    """The worker is lost after `seconds` of silence, which count only while it is waited for.

    Any local user can connect, so nothing is passed on until the parent has claimed the relay. It
    does that while its own connection is the one being served, and no other is served after that.
    """

    def __init__(self, worker: socket.socket, seconds: float, page: mmap.mmap) -> None:
        self._worker, self._seconds, self._page = without_delay(worker), seconds, page
        worker.sendall(GREETING + INTERVAL.pack(int(1000 * seconds / _BEATS_MISSED)))
        greeted = receive(worker, len(GREETING)) == GREETING
        # Zeros decline RDMA, which would pass the relay by.
        if not greeted or (hello := self._ask(_HELLO, bytes(24), 28))[0] != _VERSION:
            raise ConnectionError
        count = self._ask(_DEVICE_COUNT, b"", 4)
        self._known = {_HELLO: hello[:4] + bytes(24), _DEVICE_COUNT: count}

    def serve(self, client: socket.socket) -> None:
        """Raises an `OSError` when the client leaves."""
        while True:
            with self._guarded():
                while self._live and client not in select.select([client, self._worker], [], [])[0]:
                    self._take_beat()
            header = receive(client, REQUEST.size)
            command, size = REQUEST.unpack(header)
            request = receive(client, min(size, CHUNK))
            if known := self._known.get(command):
                client.sendall(SIZE.pack(len(known)) + known)
                continue
            if not self._page[CLAIMED]:
                return
            self._send(header + request)
            for start in range(CHUNK, size, CHUNK):
                self._send(receive(client, min(size - start, CHUNK)))
            if reply := _made_up(command, request):
                self._answer(client, *reply)

    @property
    def _live(self) -> bool:
        return not self._page[LOST]

    def _send(self, data: bytearray) -> None:
        """A busy worker takes nothing in, but beats."""
        rest, ends = memoryview(data), [self._worker]
        with self._guarded():
            while self._live and rest:
                beating, taking, _ = select.select(ends, ends, [], self._seconds)
                if taking:
                    rest = rest[self._worker.send(rest) :]
                elif beating:
                    self._take_beat()
                else:
                    raise TimeoutError

    def _answer(self, client: socket.socket, size: int, pattern: bytes) -> None:
        """The loss is on the page before the first byte that is made up leaves."""
        with self._guarded():
            if self._live:
                self._await(size)
        client.sendall(SIZE.pack(size))
        for start in range(0, size, CHUNK):
            count, data = min(size - start, CHUNK), None
            with self._guarded():
                data = receive(self._worker, count) if self._live else None
            client.sendall(data or _repeated(pattern, start, count))

    def _ask(self, command: int, data: bytes, size: int) -> bytes:
        self._worker.sendall(REQUEST.pack(command, len(data)) + data)
        self._await(size)
        return bytes(receive(self._worker, size))

    def _await(self, size: int) -> None:
        while (header := receive(self._worker, SIZE.size)) == BEAT:
            pass
        if header != SIZE.pack(size):
            raise ConnectionError("it sent a malformed reply")

    def _take_beat(self) -> None:
        if receive(self._worker, SIZE.size) != BEAT:
            raise ConnectionError("it sent a malformed reply")

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            silence = f"no sign of life for {self._seconds:g} s"
            cause = silence if isinstance(error, TimeoutError) else error.strerror or str(error)
            self._page.seek(CAUSE)
            self._page.write(cause.encode(errors="replace")[: PAGE_BYTES - CAUSE])
            self._page[LOST] = 1
            self._worker.close()


def receive(source: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        if not (size := source.recv_into(rest)):
            raise ConnectionError("the connection was closed")
        rest = rest[size:]
    return data


def without_delay(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _made_up(command: int, request: bytearray) -> tuple[int, bytes] | None:
    """The size of the reply, if there is one, and a harmless pattern to fill it with."""
    if command == _GET_TENSOR:
        return SIZE.unpack(request[-8:])[0], _tensor_pattern(request)
    if command == _GET_TENSOR_2D:
        size, copies, _ = struct.unpack("<3Q", request[-24:])
        return size * copies, _tensor_pattern(request)
    # Allocation succeeds, since llama.cpp does not survive its failure everywhere.
    reply = _ADDRESS + request[-8:] if command == _ALLOC_BUFFER else _MADE_UP.get(command)
    return (len(reply), reply) if reply else None


def _tensor_pattern(request: bytearray) -> bytes:
    """Zeros, but indices count up along each row: kernels trust a token's experts to differ."""
    kind, width = _TYPE_AND_WIDTH.unpack_from(request)
    count = min(width, _MOST_EXPERTS) if kind == _INDICES else 0
    return struct.pack(f"<{count}i", *range(count)) or b"\0"


def _repeated(pattern: bytes, start: int, count: int) -> bytes:
    start %= len(pattern)
    return (pattern * (count // len(pattern) + 2))[start : start + count]


def main(host: str, port: int, seconds: float) -> str:
    """Prints the port that it listens on, or else gives why not. The page is standard input."""
    # A parent that is told to stop still needs the relay to free its model.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    page = mmap.mmap(sys.stdin.fileno(), PAGE_BYTES)
    try:
        worker = socket.create_connection((host, port), seconds)
    except (OSError, UnicodeError) as error:
        return (
            f"Cannot reach the worker at {host}:{port} ({error}). "
            "Start `localspec worker` there, and check the tunnel."
        )
    try:
        relay = Relay(worker, seconds, page)
    except OSError:
        return (
            f"{host}:{port} does not answer as a worker. It may be frozen, or serving another "
            "client; otherwise run the same version of `localspec worker` there."
        )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(seconds)
        print(listener.getsockname()[1], flush=True)
        while not page[CLAIMED]:
            with listener.accept()[0] as client, contextlib.suppress(OSError):
                relay.serve(without_delay(client))
    return ""


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])) or None)
