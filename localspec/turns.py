"""Lets replies from several threads share one model, without an abandoned one blocking it."""

import contextlib
import threading
import time
from collections.abc import Iterator

from localspec.errors import ClosedError
from localspec.interrupt import Interrupt, Interrupted

PATIENCE_SECONDS = 1.0


class Turns:
    """A reply, known by its interrupt, keeps the model from its first step to its last.

    Nothing tells an abandoned reply from a slow reader's. So its own thread may take the model at
    once, and any other after `PATIENCE_SECONDS` without a step; if it goes on after all, it reads
    its text again.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owner: Interrupt | None = None
        self._thread: int | None = None
        self._stepping = False
        self._idle_since = 0.0
        self.closed = False

    @contextlib.contextmanager
    def step(self, reply: Interrupt) -> Iterator[bool]:
        """Holds the model for one step. Gives whether another reply has had it since the last."""
        with self._changed:
            while not self._is_free_for(reply):
                if reply.is_set():
                    raise Interrupted
                self._changed.wait(0.05)
            if self.closed:
                raise ClosedError
            taken_over = self._owner is not reply
            self._owner, self._thread, self._stepping = reply, threading.get_ident(), True
        try:
            yield taken_over
        finally:
            with self._changed:
                self._stepping, self._idle_since = False, time.monotonic()
                if self.closed:
                    self._changed.notify_all()

    def finish(self, reply: Interrupt) -> None:
        with self._changed:
            if self._owner is reply:
                self._owner = None
                self._changed.notify_all()

    def close(self) -> None:
        """Interrupts the step in progress and waits for it. No other will start."""
        with self._changed:
            if self._stepping and self._thread == threading.get_ident():
                raise ClosedError("A model cannot be closed from inside its own step.")
            self.closed = True
            if self._stepping and self._owner:
                self._owner.set()
            self._changed.wait_for(lambda: not self._stepping)

    def _is_free_for(self, reply: Interrupt) -> bool:
        if self.closed:
            return True
        return not self._stepping and (
            self._owner is None
            or self._owner is reply
            or self._owner.is_set()
            or self._thread == threading.get_ident()
            or time.monotonic() - self._idle_since > PATIENCE_SECONDS
        )
