"""Real workers on loopback, and a link to one that can fail at any byte."""

import contextlib
import socket
import threading

from localspec.backend.rpc.proxy import without_delay
from tests.support.processes import started


@contextlib.contextmanager
def worker_at(port):
    with started("worker", "--port", port, "--threads", 1) as process:
        assert b"Lending" in process.stderr.readline()
        yield process


class Cable:
    """Carries connections to a worker. `failed` tells whether a planned failure has come.

    With `record`, `carried` keeps the bytes that have gone each way.
    """

    def __init__(self, address, record=False):
        self.failed = False
        self.carried = {"requests": bytearray(), "replies": bytearray()} if record else None
        self._port = int(address.partition(":")[2])
        self._left, self._frozen, self._closed = None, False, threading.Event()
        self._ends = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def fail_in(self, count, way, how="drop"):
        """After so many bytes of "requests" or "replies" it will "drop" the connection,
        "freeze" for good, "flip" a bit, or hold up that way alone for `how` seconds.
        """
        self._way, self._how, self._left = way, how, count

    def close(self):
        self._closed.set()
        _hang_up(self._listener, *self._ends)
        for end in (self._listener, *self._ends):
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := without_delay(self._listener.accept()[0]):
                far = without_delay(socket.create_connection(("127.0.0.1", self._port)))
                self._ends += [near, far]
                for way in ((near, far, "requests"), (far, near, "replies")):
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source, sink, way):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self._frozen:
                if self.carried:
                    self.carried[way] += data
                if (left := self._left) is not None and self._way == way:
                    self._left = left - len(data) if left >= len(data) else None
                    if self._left is None and self._how == "flip":
                        self.failed = True
                        data = data[:left] + bytes([data[left] ^ 1]) + data[left + 1 :]
                    elif self._left is None:
                        self.failed, self._frozen = True, self._how == "freeze"
                        sink.sendall(data[:left])
                        if isinstance(self._how, str):
                            break
                        self._closed.wait(self._how)
                        data = data[left:]
                sink.sendall(data)
        if self._frozen:
            self._closed.wait()
        _hang_up(source, sink)


def _hang_up(*ends):
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
