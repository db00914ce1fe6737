"""Runs native code that bad input could crash or hang in a child process, within limits."""

import atexit
import contextlib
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

from localspec_registry import children

MOST_MEGABYTES = 1000
_TOO_SLOW, _TOO_LARGE, _CRASHED = 70, 71, 72
# The status of a process that the system has ended for its processor time.
if sys.platform == "win32":
    _OUT_OF_TIME = 1816
else:
    _OUT_OF_TIME = -signal.SIGPROF
_START = "import sys; sys.path[:] = sys.argv[1:]; from {} import _serve; _serve()"
_Result = TypeVar("_Result")


class SandboxError(Exception):
    """The call raised, crashed or passed a limit. The message is a clause."""

    @property
    def reason(self) -> str:
        """The message on one line and without a full stop, to stand in a sentence."""
        return " ".join(str(self).split()).rstrip(".")


class Sandbox:
    """The child starts at the first call, keeps its state, and ends with this process.

    Holding `lock` keeps other threads' calls out.
    """

    _child: subprocess.Popen[bytes] | None

    def __init__(self) -> None:
        self._reset()
        atexit.register(self._stop_if_idle)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    @property
    def generation(self) -> object:
        """Is another object, or None, once the child's state is lost."""
        return child if (child := self._child) and child.poll() is None else None

    def call(self, seconds: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """`seconds` counts the child's processor time, so a busy machine fails no call."""
        with self.lock:
            try:
                child = self._child if self._child and self.generation else self._start()
                assert child.stdin
                assert child.stdout
                child.stdin.write(pickle.dumps((seconds, function, arguments)))
                child.stdin.flush()
                done, result = pickle.load(child.stdout)
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                raise SandboxError(self._cause(seconds) or f"no process starts ({error})") from None
            except BaseException:
                self.stop()
                raise
        if not done:
            raise SandboxError(result)
        return cast(_Result, result)

    def stop(self) -> None:
        """Waits for another thread's call, which would fail on closed pipes."""
        with self.lock:
            if child := self._child:
                self._child = None
                with contextlib.suppress(OSError), self._log, child:
                    child.kill()

    def _stop_if_idle(self) -> None:
        """At exit a daemon thread may be in a call. That child ends once its pipes have closed."""
        if self.lock.acquire(blocking=False):
            try:
                self.stop()
            finally:
                self.lock.release()

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self._child = None

    def _start(self) -> subprocess.Popen[bytes]:
        self.stop()
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        quiet = {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        self._child = subprocess.Popen(
            [sys.executable, "-c", _START.format(__name__), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            **children.options(variables=quiet),
        )
        return self._child

    def _cause(self, seconds: float) -> str | None:
        if not self._child:
            return None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        status = self._child.returncode
        self._log.seek(0)
        log = self._log.read(10_000).decode(errors="replace")
        self.stop()
        if status in (_TOO_SLOW, _OUT_OF_TIME):
            return f"it takes over {seconds:g} s of processor time"
        if status == _TOO_LARGE:
            return f"it takes over {MOST_MEGABYTES} MB"
        stated = re.findall(r"(?:what\(\):|Error:|\.cpp:\d+:) +(.*)", log)
        return stated[-1] if stated else f"it is too deep or too large (status {status})"


def printed() -> str:
    """In the child: what this call has written to stderr."""
    os.lseek(2, 0, os.SEEK_SET)
    return os.read(2, 10_000).decode(errors="replace")


class _Watch(threading.Thread):
    """Ends the child at a limit, also if its parent is gone. It sleeps between bursts of calls."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._deadline: float | None = None
        self._needed = threading.Event()
        if sys.platform == "win32":
            import win32api
            import win32job

            self._job = win32job.CreateJobObject(None, "")
            win32job.AssignProcessToJobObject(self._job, win32api.GetCurrentProcess())

    def allow(self, seconds: float | None) -> None:
        self._deadline = seconds and time.process_time() + seconds
        if seconds:
            self._needed.set()
        self._tell_system(2 * (seconds or 0))

    def _tell_system(self, seconds: float) -> None:
        """A second limit, for native code that keeps the GIL. 0 lifts it."""
        if sys.platform == "win32":
            import win32job

            kind = win32job.JobObjectBasicLimitInformation
            limits = win32job.QueryInformationJobObject(self._job, kind)
            limits["LimitFlags"] = win32job.JOB_OBJECT_LIMIT_PROCESS_TIME if seconds else 0
            limits["PerProcessUserTimeLimit"] = int((os.times().user + seconds) * 10**7)
            win32job.SetInformationJobObject(self._job, kind, limits)
        else:
            signal.setitimer(signal.ITIMER_PROF, seconds)

    def run(self) -> None:
        import psutil

        process = psutil.Process()
        while self._needed.wait():
            self._needed.clear()
            time.sleep(0.05)
            if deadline := self._deadline:
                self._needed.set()
                if time.process_time() > deadline:
                    os._exit(_TOO_SLOW)
                if process.memory_info().rss > MOST_MEGABYTES * 10**6:
                    os._exit(_TOO_LARGE)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    children.crash_quietly()
    watch = _Watch()
    watch.start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            seconds, function, arguments = pickle.load(sys.stdin.buffer)
            if os.lseek(2, 0, os.SEEK_END):
                os.ftruncate(2, os.lseek(2, 0, os.SEEK_SET))
            watch.allow(seconds)
            try:
                answer = True, function(*arguments)
            except BaseException as error:  # A panic in Rust is no Exception.
                if os.name == "nt" and type(error) is OSError:
                    # ctypes makes this of a crash, which leaves nothing here to be trusted.
                    os._exit(_CRASHED)
                answer = False, str(error) or type(error).__name__
            watch.allow(None)
            answers.write(pickle.dumps(answer))
            answers.flush()
    os._exit(0)
