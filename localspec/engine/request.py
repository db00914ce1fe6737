"""A request in the engine's hands, and the queue from which its reader takes the results."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable

from localspec.engine.lane import Result
from localspec.interrupt import Interrupt
from localspec.sampling.request import Request

# A reply runs so many steps ahead of its reader, which keeps the model busy between reads.
_STEPS_AHEAD = 4


class Session:
    """The reader touches only `results`, `bells` and `interrupt`, which need no lock.

    It has had its place in the batch for `steps`, and has had to make way `turns` times.
    `passes` have run since it came or lost its place, and `reached` is the most of its text that a
    slot has held.
    """

    def __init__(self, request: Request, reader: object) -> None:
        self.request, self.interrupt = request, Interrupt()
        self.results = deque[Result]()
        self.bells: set[Callable[[], object]] = set()
        self.steps, self.turns, self.passes, self.reached = 0.0, 0, 0, -1
        self._reader = weakref.ref(reader)

    @property
    def wanted(self) -> bool:
        return len(self.results) < _STEPS_AHEAD

    @property
    def over(self) -> bool:
        """Cancelled, or left by its reader."""
        return self.interrupt.is_set() or self._reader() is None

    def post(self, result: Result) -> None:
        self.results.append(result)
        self.ring()

    def ring(self) -> None:
        """Each bell rings once. That of an event loop may outlive the loop."""
        while self.bells:
            with contextlib.suppress(KeyError, RuntimeError):
                self.bells.pop()()
