"""The one thread that owns a model's contexts.

Python raises KeyboardInterrupt only in the main thread, so work that runs here is never left half
done. A caller may be interrupted at any point, and so uses only calls that are atomic.
"""

import _thread
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Never, TypeVar

from localspec.interrupt import Interrupt

# Waiting in short spells lets a signal through on any system.
SPELL_SECONDS = 0.2
# The thread stays for this long without work. Its end also ends llama.cpp's OpenMP threads, which
# would slow the passes of any other model.
_LINGER_SECONDS = 0.05

_Result = TypeVar("_Result")
Task = Callable[[], object]


class Worker:
    """Runs tasks in order, and between them `step` for as long as that finds work."""

    def __init__(self, step: Callable[[], bool], shut_down: Task) -> None:
        self.closed = False
        self._step, self._shut_down = step, shut_down
        self._inbox = queue.SimpleQueue[Task]()
        self._owner = threading.Lock()
        self._thread: int | None = None

    def submit(self, task: Task = int) -> None:
        """Without a task, it just looks for work again."""
        self._inbox.put(task)
        if not self._owner.locked():
            _thread.start_new_thread(self._serve, ())

    def close(self, hurry: Task) -> None:
        """Shuts down after the step in progress. It starts no thread, as none can be at exit."""
        self.closed = True
        hurry()
        self._inbox.put(int)
        # From inside a step, as by the garbage collector, that is left to the step's end.
        if self._thread != threading.get_ident():
            with self._owner:
                self._finish()

    def _serve(self) -> None:
        # A task that comes just before the lock is let go finds no thread started for it.
        while not self._inbox.empty() and self._owner.acquire(blocking=False):
            try:
                self._thread = threading.get_ident()
                self._work()
                if self.closed:
                    self._finish()
            finally:
                self._thread = None
                self._owner.release()

    def _work(self) -> None:
        with contextlib.suppress(queue.Empty):
            while not self.closed:
                self._drain()
                if not self.closed and not self._step():
                    self._inbox.get(timeout=_LINGER_SECONDS)()

    def _drain(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _finish(self) -> None:
        self._drain()
        self._shut_down()


def apart(work: Callable[[Interrupt], _Result]) -> _Result:
    """Runs native work on a thread of its own, and lets Ctrl+C stop it through the flag.

    In the main thread, the signal would land in one of llama.cpp's callbacks and be lost.
    """
    interrupt, running = Interrupt(), threading.Lock()
    outcome = queue.SimpleQueue[Callable[[], _Result]]()

    def run() -> None:
        with running:
            try:
                if not interrupt.is_set():
                    outcome.put([work(interrupt)].pop)
            except BaseException as error:
                outcome.put(_raising(error))

    try:
        _thread.start_new_thread(run, ())
        while True:
            try:
                result = outcome.get(timeout=SPELL_SECONDS)
                break
            except queue.Empty:
                continue
    except BaseException:
        interrupt.set()
        with running:
            raise
    return result()


def _raising(error: BaseException) -> Callable[[], Never]:
    def fail() -> Never:
        raise error

    return fail
