"""Runs native code that bad input could crash or hang in a child process, within limits.

The parent pickles a function and its arguments to the child's stdin. The child answers on stdout
with any number of progress messages, and then a result or an error. Its stderr is a log file.
"""

import _thread
import atexit
import contextlib
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar, cast

from localspec.backend import children

MAX_MEGABYTES = 1000
# In place of a call's seconds, this lifts the limits on both time and memory.
UNLIMITED = math.inf

_PROGRESS, _RESULT, _ERROR = range(3)
_TOO_SLOW, _TOO_LARGE, _CRASHED = 70, 71, 72
# The status of a process that the system has ended for its processor time.
if sys.platform == "win32":
    _OUT_OF_TIME = _TOO_SLOW
else:
    _OUT_OF_TIME = -signal.SIGPROF
_LOG_BYTES, _EXIT_SECONDS = 10_000, 5.0
_WATCH_SECONDS, _PARENT_WATCH_SECONDS = 0.05, 0.5
# The parent cannot tell a call from the child's start and imports, so it allows this much more.
_START_SECONDS = 10.0
_QUIET = {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
_Result = TypeVar("_Result")


class SandboxError(Exception):
    """A call raised, crashed or passed a limit. The message is a clause."""

    @property
    def reason(self) -> str:
        """The message on one line and without a full stop, to stand in a sentence."""
        return " ".join(str(self).split()).rstrip(".")


class SandboxExit(SandboxError):
    """The child ended during a call, with this exit status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Sandbox:
    """A child process that starts at the first call, keeps its state, and ends with this process.

    Holding `lock` keeps other threads' calls out.

    Ctrl+C can land anywhere, and leave half a message in a pipe or `Popen.poll`'s lock held. So the
    child is taken out of `_child` for each use, and is put back only if that use ran to its end.
    """

    _child: "_Child | None"

    def __init__(self, variables: dict[str, str] = _QUIET) -> None:
        """`variables` join the child's environment. The usual ones keep it off the GPU."""
        self._variables = variables
        self._reset()
        atexit.register(self.stop_if_idle)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    @property
    def generation(self) -> "_Child | None":
        """The running child, if any. It is another object once the child's state is lost."""
        with self.lock:
            child, self._child = self._child, None
            try:
                if child and child.process.poll() is None:
                    self._child = child
            finally:
                if child and not self._child:
                    child.close(seconds=0)  # After an interrupted `poll`, no wait can succeed.
            return self._child

    def call(
        self,
        seconds: float,
        function: Callable[..., _Result],
        *arguments: Any,
        on_progress: Callable[[Any], object] | None = None,
    ) -> _Result:
        """`seconds` counts the child's processor time, so a busy machine fails no call.

        `on_progress` gets what the function passes to `report`. During an `UNLIMITED` call it also
        gets None many times a second. It can cancel the call by raising.
        """
        with self.lock:
            child = self.generation or _Child(self._variables)
            try:
                self._child = None
                child.begin_call(seconds, function, arguments)
                kind, value = child.receive(seconds)
                while kind == _PROGRESS:
                    if on_progress:
                        on_progress(value)
                    kind, value = child.receive(seconds)
                child.end_call()
                self._child = child
            finally:
                if not self._child:
                    child.close()
        if kind == _ERROR:
            raise SandboxError(value)
        return cast(_Result, value)

    def stop(self) -> None:
        """Ends the child, after waiting for any other thread's call."""
        with self.lock:
            child, self._child = self._child, None
            if child:
                child.close()

    def stop_if_idle(self) -> None:
        """At exit a daemon thread may be in a call. That child ends once its pipes have closed."""
        if self.lock.acquire(blocking=False):
            try:
                self.stop()
            finally:
                self.lock.release()

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self._child = None


class _Child:
    """The parent's end of one child process: its pipes and its log."""

    def __init__(self, variables: dict[str, str]) -> None:
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self.process = subprocess.Popen(
                children.command(__name__),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                **children.options(variables=variables),
            )
        except OSError as error:
            raise SandboxError(f"no process starts ({error})") from None
        assert self.process.stdin
        assert self.process.stdout
        self._requests, self._answers = self.process.stdin, self.process.stdout
        self._limited_call: object = None
        self._limit = math.inf
        self._watching, self._overran = threading.Lock(), False
        children.end_with_parent(self.process.pid)

    def begin_call(self, seconds: float, function: object, arguments: object) -> None:
        data = pickle.dumps((seconds, function, arguments))
        if sys.platform == "win32" and seconds != UNLIMITED:
            self._limit, self._limited_call = 2 * seconds + _START_SECONDS, object()
            if not self._watching.locked():
                _thread.start_new_thread(self._watch, ())
        with contextlib.suppress(OSError):  # The child has ended, and `receive` will say why.
            self._requests.write(data)
            self._requests.flush()

    def end_call(self) -> None:
        self._limited_call = None

    def receive(self, seconds: float) -> tuple[int, Any]:
        try:
            return cast(tuple[int, Any], pickle.load(self._answers))
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._wait(_EXIT_SECONDS) or 0
            raise SandboxExit(self._cause(status, seconds), status) from None

    def close(self, seconds: float = _EXIT_SECONDS) -> None:
        """Waits so long for the process to end, as Windows deletes no file that it has open."""
        self.end_call()
        self.process.kill()
        self._wait(seconds)
        for file in self._requests, self._answers, self._log:
            with contextlib.suppress(OSError):
                file.close()

    def _watch(self) -> None:
        """Windows's second limit, for code that keeps the GIL. The thread ends between calls."""
        while self._limited_call and self._watching.acquire(blocking=False):
            try:
                self._watch_call(self._limited_call)
            finally:
                self._watching.release()

    def _watch_call(self, call: object) -> None:
        import psutil

        start = math.inf
        time.sleep(_PARENT_WATCH_SECONDS)
        while call and call is self._limited_call:
            with contextlib.suppress(psutil.Error, OSError):
                # Under Wine, `cpu_times` gives the caller's own.
                threads = psutil.Process(self.process.pid).threads()
                used = sum(thread.user_time + thread.system_time for thread in threads)
                start = min(start, used)
                if used - start > self._limit and call is self._limited_call:
                    self._overran = True
                    self.process.kill()
            time.sleep(_PARENT_WATCH_SECONDS)

    def _wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode

    def _cause(self, status: int, seconds: float) -> str:
        if status in (_TOO_SLOW, _OUT_OF_TIME) or self._overran:
            return f"it takes over {seconds:g} s of processor time"
        if status == _TOO_LARGE:
            return f"it takes over {MAX_MEGABYTES} MB"
        # These are the last words of C++'s `terminate`, of Python, and of `ggml_abort`.
        pattern = r"(?:what\(\):|Error:|\.(?:c|cpp|h):\d+:) +(.*)"
        if stated := re.findall(pattern, _read_log(self._log.fileno())):
            return str(stated[-1])
        if seconds == UNLIMITED:
            return f"status {status}"
        return f"it is too deep or too large (status {status})"


def _read_log(descriptor: int) -> str:
    os.lseek(descriptor, 0, os.SEEK_SET)
    return os.read(descriptor, _LOG_BYTES).decode(errors="replace")


# The rest of this file runs in the child.

_answers: IO[bytes]
_answering = threading.Lock()


def printed() -> str:
    """What the running call has written to stderr."""
    return _read_log(2)


def report(progress: object) -> None:
    """Sends a value to the running call's `on_progress`."""
    _answer(_PROGRESS, progress)


def _answer(kind: int, value: object) -> None:
    with _answering:
        try:
            _answers.write(pickle.dumps((kind, value)))
            _answers.flush()
        except OSError:  # The parent has gone.
            children.exit_now(0)


class _Watchdog(threading.Thread):
    """A thread that ends the child at a limit, also if the parent has gone. It sleeps when idle."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._deadline: float | None = None
        self._needed = threading.Event()

    def begin_call(self, seconds: float) -> None:
        self._deadline = time.process_time() + seconds
        self._needed.set()
        if seconds != UNLIMITED:
            self._set_system_limit(2 * seconds)

    def end_call(self) -> None:
        self._deadline = None
        self._set_system_limit(0)

    def _set_system_limit(self, seconds: float) -> None:
        """A second limit, for code that keeps the GIL. 0 lifts it. On Windows the parent has it."""
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, seconds)

    def run(self) -> None:
        import psutil

        process = psutil.Process()
        while self._needed.wait():
            self._needed.clear()
            time.sleep(_WATCH_SECONDS)
            if (deadline := self._deadline) is None:
                continue
            self._needed.set()
            if deadline == UNLIMITED:
                report(None)
            elif time.process_time() > deadline:
                children.exit_now(_TOO_SLOW)
            elif process.memory_info().rss > MAX_MEGABYTES * 10**6:
                children.exit_now(_TOO_LARGE)


def main() -> None:
    global _answers
    _answers = os.fdopen(children.set_up(), "wb")
    watchdog = _Watchdog()
    watchdog.start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            seconds, function, arguments = pickle.load(sys.stdin.buffer)
            if os.lseek(2, 0, os.SEEK_END):
                os.ftruncate(2, os.lseek(2, 0, os.SEEK_SET))
            watchdog.begin_call(seconds)
            try:
                answer = _RESULT, function(*arguments)
            except BaseException as error:  # A panic in Rust is no Exception.
                if os.name == "nt" and type(error) is OSError:
                    # ctypes raises this for a crash, which leaves nothing here to be trusted.
                    children.exit_now(_CRASHED)
                answer = _ERROR, str(error) or type(error).__name__
            watchdog.end_call()
            _answer(*answer)
    children.exit_now(0)
