"""The real command in a real pseudo-terminal."""

import contextlib
import os
import select
import signal

import pyte
import pytest

from tests.support.processes import started, wait_until


class Terminal:
    def __init__(self, process, descriptor, size):
        self.process, self._descriptor = process, descriptor
        self.raw = b""
        self._screen = pyte.Screen(*size)
        self._stream = pyte.ByteStream(self._screen)

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def hang_up(self):
        """What closing the terminal's window does."""
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), self._descriptor)
        self.process.send_signal(signal.SIGHUP)

    def read(self, seconds=0.0):
        """What the program has written, unparsed."""
        data = b""
        with contextlib.suppress(OSError):
            while select.select([self._descriptor], [], [], seconds)[0]:
                data, seconds = data + os.read(self._descriptor, 1 << 16), 0.0
        self.raw += data
        return data

    def text(self):
        self._stream.feed(self.read())
        return "\n".join(self._screen.display)

    def until(self, text):
        wait_until(lambda: text in self.text(), seconds=180)


@contextlib.contextmanager
def terminal(*arguments, size=(80, 24)):
    termios = pytest.importorskip("termios", reason="Windows has no pseudo-terminals of this kind")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, size[::-1])
    environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    try:
        with started(
            *arguments, env=environment | {"TERM": "xterm-256color"}, **streams
        ) as process:
            yield Terminal(process, ours, size)
    finally:
        os.close(ours)
        os.close(theirs)
