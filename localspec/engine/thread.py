"""The one thread that owns a model's contexts.

Python raises KeyboardInterrupt only in the main thread, so work that runs here is never left half
done. A caller may be interrupted at any point, and so uses only calls that are atomic.
"""

import _thread
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from localspec.errors import ClosedError
from localspec.interrupt import Interrupt

# Waiting for short times lets a signal through on any system.
POLL_SECONDS = 0.2
# The thread stays for this long without work. Its end also ends llama.cpp's OpenMP threads, which
# would slow the passes of any other model.
_LINGER_SECONDS = 0.05

_Result = TypeVar("_Result")
Task = Callable[[], object]


def _do_nothing() -> None:
    pass


class EngineThread:
    """A thread that runs tasks in order, and between them `step` for as long as that finds work."""

    def __init__(self, step: Callable[[], bool], shut_down: Task) -> None:
        self.closed = False
        self._step, self._shut_down = step, shut_down
        self._inbox = queue.SimpleQueue[Task]()
        self._owner = threading.Lock()
        self._thread: int | None = None
        self._halted = False
        _THREADS.add(self)

    def submit(self, task: Task) -> None:
        """Runs a task between steps, without waiting for it."""
        self._inbox.put(task)
        if not self._owner.locked():
            _thread.start_new_thread(self._serve, ())

    def wake(self) -> None:
        """Makes the thread look for work again."""
        self.submit(_do_nothing)

    def call(self, task: Callable[[], _Result]) -> _Result:
        """Runs a task between steps, and waits for its result."""

        def unless_closed() -> _Result:
            if self.closed:
                raise ClosedError
            return task()

        outcome = queue.SimpleQueue[Future[_Result]]()
        self.submit(lambda: outcome.put(_attempt(unless_closed)))
        # A task that comes while the thread is closing finds no thread started for it.
        return _wait(outcome, self.wake).result()

    def close(self, hurry: Task) -> None:
        """Shuts down after the step in progress. It starts no thread, as none can be at exit."""
        self.closed = True
        hurry()
        self._inbox.put(_do_nothing)
        # From inside a step, as by the garbage collector, that is left to the step's end.
        if self._thread != threading.get_ident():
            with self._owner:
                self._finish()

    def halt(self) -> None:
        """Waits for the step in progress, and lets no other start until `resume`."""
        if self._thread != threading.get_ident():
            self._halted = True
            self._inbox.put(_do_nothing)
            self._owner.acquire()
            self._halted = True  # Another thread may have halted and resumed it meanwhile.

    def resume(self) -> None:
        if self._halted:
            self._halted = False
            self._owner.release()
            self.wake()

    def _serve(self) -> None:
        # A task that comes just before the lock is let go finds no thread started for it.
        while not (self._inbox.empty() or self._halted) and self._owner.acquire(blocking=False):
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
            while not (self.closed or self._halted):
                self._drain()
                if not (self.closed or self._halted or self._step()):
                    self._inbox.get(timeout=_LINGER_SECONDS)()

    def _drain(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _finish(self) -> None:
        self._drain()
        self._shut_down()


_THREADS = weakref.WeakSet[EngineThread]()


def _on_all(action: Callable[[EngineThread], None]) -> Task:
    return lambda: list(map(action, list(_THREADS)))


if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads, so it must not inherit a step that is half done.
    _resume = _on_all(EngineThread.resume)
    os.register_at_fork(
        before=_on_all(EngineThread.halt), after_in_parent=_resume, after_in_child=_resume
    )


def run_interruptible(work: Callable[[Interrupt], _Result]) -> _Result:
    """Runs native work on a thread of its own, and lets Ctrl+C stop it through the flag.

    In the main thread, the signal would land in one of llama.cpp's callbacks and be lost.
    """
    interrupt, running, process = Interrupt(), threading.Lock(), os.getpid()
    outcome = queue.SimpleQueue[Future[_Result]]()

    def run() -> None:
        with running:
            if not interrupt.is_set():
                outcome.put(_attempt(lambda: work(interrupt)))

    def stop() -> None:
        interrupt.set()
        # A forked child has not inherited the thread.
        with running if os.getpid() == process else contextlib.nullcontext():
            pass

    # Also at exit, if a daemon thread is waiting here: Metal aborts a process that ends with a
    # buffer allocated. After a finalizer, Python still runs that of a model that was just made.
    stopping = weakref.finalize(interrupt, stop)
    try:
        _thread.start_new_thread(run, ())
        result = _wait(outcome)
    except BaseException:
        stop()
        raise
    finally:
        stopping.detach()
    return result.result()


def _attempt(work: Callable[[], _Result]) -> Future[_Result]:
    outcome = Future[_Result]()
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)
    return outcome


def _wait(outcome: queue.SimpleQueue[_Result], meanwhile: Task = _do_nothing) -> _Result:
    """Waits on a queue and not on a `Future`, whose lock Ctrl+C could leave held."""
    while True:
        with contextlib.suppress(queue.Empty):
            return outcome.get(timeout=POLL_SECONDS)
        meanwhile()
