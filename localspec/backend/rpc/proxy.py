"""A proxy between llama.cpp's RPC client and a worker, which answers for a worker that is lost.

llama.cpp's client has no time-out, and aborts its process at any failure (`RPC_STATUS_ASSERT`). So
it talks to this program, which never fails it: a loss is recorded in a page of shared memory, and
dummy replies are sent from then on.

The proxy is a process because a thread would wait for the GIL at each message, and for itself if
the garbage collector closed a model on it. It uses only the standard library, to start quickly.
"""

import contextlib
import itertools
import json
import mmap
import os
import select
import signal
import socket
import ssl
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

# The link is TLS with this ALPN name. The client first sends the heartbeat's milliseconds.
PROTOCOL, INTERVAL = "localspec-worker/2", struct.Struct("<H")
# A request is a command, a size and data. A reply is a size and data. A heartbeat is only a size.
REQUEST, SIZE, HEARTBEAT = struct.Struct("<BQ"), struct.Struct("<Q"), b"\xff" * 8
CHUNK = 1 << 18
# The page has two flags, the number of the parent's connection, and the cause of the loss.
PAGE_BYTES, CLAIMED, LOST, OWNER, CAUSE = 512, 0, 1, 8, 16

_HEARTBEATS_MISSED = 10
# The commands that have a reply, in this version of llama.cpp's protocol.
_VERSION = 10
_ALLOC_BUFFER, _GET_TENSOR, _HELLO, _DEVICE_COUNT, _GET_TENSOR_2D = 0, 8, 14, 15, 19
_DEVICE_MEMORY, _COMM_INIT = 11, 20
_TYPE_AND_WIDTH, _INDICES, _MAX_EXPERTS = struct.Struct("<8xI8xI"), 26, 1024
_ADDRESS = SIZE.pack(1 << 40)
_DUMMY_REPLIES = {
    1: SIZE.pack(256),  # The alignment
    2: SIZE.pack(1 << 60),  # The largest buffer
    3: _ADDRESS,  # A buffer's base
    7: b"\1",  # A tensor is in the worker's cache
    9: b"\1",  # A tensor was copied
    _DEVICE_MEMORY: bytes(16),
    13: bytes(8),  # A tensor's size, which the client raises to its minimum
}


class RpcProxy:
    """The proxy for one worker, which counts as lost after `seconds` of silence in a wait.

    Any local user can connect to the proxy, so it forwards nothing until the parent has claimed a
    connection. Each connection is told its own number in place of the free memory. The parent asks
    through llama.cpp, and writes the number that it gets to the shared page, which no other program
    can do.
    """

    def __init__(self, worker: ssl.SSLSocket, seconds: float, page: mmap.mmap) -> None:
        self._worker, self._seconds, self._page = worker, seconds, page
        self._ended = threading.Event()
        worker.sendall(INTERVAL.pack(int(1000 * seconds / _HEARTBEATS_MISSED)))
        # Zeros decline RDMA, and workers are never joined to each other: both would bypass TLS.
        if (hello := self._ask(_HELLO, bytes(24), 28))[0] != _VERSION:
            raise ConnectionError
        count = self._ask(_DEVICE_COUNT, b"", 4)
        self._known = {_HELLO: hello[:4] + bytes(24), _DEVICE_COUNT: count, _COMM_INIT: b"\0"}

    def run(self, listener: socket.socket) -> None:
        """Closes the listener at the claim, and returns when the parent has left."""
        numbers, deadline = itertools.count(1), time.monotonic() + self._seconds
        with listener:
            listener.settimeout(0.05)
            while not self._page[CLAIMED]:
                if threading.active_count() > 1:
                    deadline = time.monotonic() + self._seconds
                elif time.monotonic() > deadline:
                    return
                with contextlib.suppress(OSError, RuntimeError):
                    arguments = (listener.accept()[0], SIZE.pack(next(numbers)))
                    threading.Thread(target=self._identify, args=arguments, daemon=True).start()
        self._ended.wait()

    def _identify(self, client: socket.socket, number: bytes) -> None:
        known = self._known | {_DEVICE_MEMORY: 2 * number}
        try:
            with client, contextlib.suppress(OSError):
                without_delay(client)
                while client.recv(1, socket.MSG_PEEK) and not self._page[CLAIMED]:
                    command, size = REQUEST.unpack(receive(client, REQUEST.size))
                    if command not in known or size > CHUNK:
                        return
                    receive(client, size)
                    client.sendall(SIZE.pack(len(known[command])) + known[command])
                if self._is_owner(number):
                    self._serve(client)
        finally:
            if self._is_owner(number):
                self._ended.set()

    def _is_owner(self, number: bytes) -> bool:
        return bool(self._page[CLAIMED]) and self._page[OWNER:CAUSE] == number

    def _serve(self, client: socket.socket) -> None:
        """Raises an `OSError` when the client leaves."""
        while True:
            with self._recording_loss():
                while self._live and client not in select.select([client, self._worker], [], [])[0]:
                    self._read_heartbeat()
            header = receive(client, REQUEST.size)
            command, size = REQUEST.unpack(header)
            request = receive(client, min(size, CHUNK))
            if known := self._known.get(command):
                client.sendall(SIZE.pack(len(known)) + known)
                continue
            self._send(header + request)
            for start in range(CHUNK, size, CHUNK):
                self._send(receive(client, min(size - start, CHUNK)))
            if reply := _dummy_reply(command, request):
                self._answer(client, *reply)

    @property
    def _live(self) -> bool:
        return not self._page[LOST]

    def _send(self, data: bytearray) -> None:
        """A busy worker reads nothing but still sends heartbeats, so this waits for either."""
        rest, ends = memoryview(data), [self._worker]
        with self._recording_loss():
            while self._live and (rest := self._send_some(rest)):
                beating, taking, _ = select.select(ends, ends, [], self._seconds)
                if beating:
                    self._read_heartbeat()
                elif not taking:
                    raise TimeoutError

    def _send_some(self, rest: memoryview) -> memoryview:
        """Returns the unsent rest. A blocking send of a whole TLS record would miss heartbeats."""
        self._worker.setblocking(False)
        with contextlib.suppress(ssl.SSLWantWriteError):
            while rest:
                rest = rest[self._worker.send(rest) :]
        self._worker.settimeout(self._seconds)
        return rest

    def _answer(self, client: socket.socket, size: int, pattern: bytes) -> None:
        """Forwards a reply. A loss is on the page before the first dummy byte is sent."""
        with self._recording_loss():
            if self._live:
                self._await(size)
        client.sendall(SIZE.pack(size))
        for start in range(0, size, CHUNK):
            count, data = min(size - start, CHUNK), None
            with self._recording_loss():
                data = receive(self._worker, count) if self._live else None
            client.sendall(data or _repeated(pattern, start, count))

    def _ask(self, command: int, data: bytes, size: int) -> bytes:
        self._worker.sendall(REQUEST.pack(command, len(data)) + data)
        self._await(size)
        return bytes(receive(self._worker, size))

    def _await(self, size: int) -> None:
        while (header := receive(self._worker, SIZE.size)) == HEARTBEAT:
            pass
        if header != SIZE.pack(size):
            raise ConnectionError("it sent a malformed reply")

    def _read_heartbeat(self) -> None:
        if receive(self._worker, SIZE.size) != HEARTBEAT:
            raise ConnectionError("it sent a malformed reply")

    @contextlib.contextmanager
    def _recording_loss(self) -> Iterator[None]:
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


def tls_context(side: "ssl._SSLMethod", identity: str) -> ssl.SSLContext:
    """Mutual TLS 1.3, in which both ends have this identity and trust no other."""
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.set_alpn_protocols([PROTOCOL])
    if side == ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0
    if identity:
        # `ssl` takes a private key only from a file. No other user can enter this folder.
        with tempfile.TemporaryDirectory() as folder:
            with open(path := os.path.join(folder, "identity.pem"), "wb") as file:
                file.write(identity.encode())
            context.load_cert_chain(path)
            context.load_verify_locations(path)
    return context


def _dummy_reply(command: int, request: bytearray) -> tuple[int, bytes] | None:
    """The size of the reply, if there is one, and a harmless pattern to fill it with."""
    if command == _GET_TENSOR:
        return SIZE.unpack(request[-8:])[0], _tensor_pattern(request)
    if command == _GET_TENSOR_2D:
        size, copies, _ = struct.unpack("<3Q", request[-24:])
        return size * copies, _tensor_pattern(request)
    # Allocation succeeds, since llama.cpp does not survive its failure everywhere.
    reply = _ADDRESS + request[-8:] if command == _ALLOC_BUFFER else _DUMMY_REPLIES.get(command)
    return (len(reply), reply) if reply else None


def _tensor_pattern(request: bytearray) -> bytes:
    """Zeros, except that indices count up in each row: kernels assume distinct experts."""
    kind, width = _TYPE_AND_WIDTH.unpack_from(request)
    count = min(width, _MAX_EXPERTS) if kind == _INDICES else 0
    return struct.pack(f"<{count}i", *range(count)) or b"\0"


def _repeated(pattern: bytes, start: int, count: int) -> bytes:
    start %= len(pattern)
    return (pattern * (count // len(pattern) + 2))[start : start + count]


def _open(host: str, port: int, seconds: float, page: mmap.mmap, identities: list[str]) -> RpcProxy:
    """Tries each identity, and exits with the reason if none is the worker's."""
    # Without any, a handshake still shows whether a worker is there.
    for identity in identities or [""]:
        context = tls_context(ssl.PROTOCOL_TLS_CLIENT, identity)
        try:
            connection = without_delay(socket.create_connection((host, port), seconds))
        except (OSError, UnicodeError) as error:
            sys.exit(
                f"Cannot reach the worker at {host}:{port} ({error}). "
                "Start `localspec worker` there, and check its --host or the tunnel."
            )
        try:
            return RpcProxy(context.wrap_socket(connection), seconds, page)
        except ssl.SSLCertVerificationError:
            continue
        except TimeoutError:
            sys.exit(
                f"{host}:{port} does not answer as a worker. It may be frozen, or serving another "
                "client."
            )
        except OSError:
            sys.exit(
                f"{host}:{port} does not answer as a worker of this version. Run the same version "
                "of `localspec worker` there, and let it finish with any other client."
            )
    sys.exit(
        f"The worker at {host}:{port} needs a key that you have not given. Print it with "
        "`localspec worker --show-key` there, and paste it into "
        f"`localspec worker --add-key {host}:{port}` here."
    )


def main(host: str, port: str, seconds: str) -> None:
    """Prints the port that it listens on, or else why not.

    Standard input is a file with the page, and after that the identities as JSON.
    """
    # A parent that is told to stop still needs the proxy to free its model.
    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
        if number := getattr(signal, name, None):
            signal.signal(number, signal.SIG_IGN)
    # On Windows, descriptor 0 would give memory that is not the file's.
    page = mmap.mmap(os.dup(sys.stdin.fileno()), PAGE_BYTES)
    sys.stdin.buffer.seek(PAGE_BYTES)
    rpc_proxy = _open(host, int(port), float(seconds), page, json.load(sys.stdin.buffer))
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    rpc_proxy.run(listener)
