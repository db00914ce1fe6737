"""Starts Python in a child process that behaves in the same way on every system."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

_LOWEST_PRIORITY = 19


def command(module: str, *arguments: str, flags: Sequence[str] = ()) -> list[str]:
    """A command that calls the module's `main(*arguments)`, with this process's `sys.path`."""
    path = [str(entry) for entry in sys.path]
    program = f"import sys; sys.path[:] = {path!a}; from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, *flags, "-c", program, *arguments]


def options(shielded: bool = True, variables: dict[str, str] | None = None) -> dict[str, Any]:
    """The keywords of `Popen` for a command that starts with `sys.executable`.

    Ctrl+C in the terminal does not reach a child that is `shielded`, so its parent must end it.
    """
    environment = os.environ | (variables or {})
    if sys.platform != "win32":
        return {"env": environment, "start_new_session": shielded}
    # A venv's python.exe only starts the real one, which outlives it briefly when it is killed,
    # with its files still open. This passes over it, as `multiprocessing` does.
    real = getattr(sys, "_base_executable", sys.executable)
    launcher = {"__PYVENV_LAUNCHER__": sys.executable} if real != sys.executable else {}
    return {
        "executable": real,
        "env": environment | launcher,
        "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP if shielded else 0,
    }


def end_with_parent(pid: int) -> None:
    """Has Windows end a child when this process ends, whatever the child is doing."""
    if sys.platform == "win32":
        import win32api
        import win32job

        with contextlib.suppress(win32api.error):  # It has ended already.
            child = win32api.OpenProcess(_SET_QUOTA | _TERMINATE, False, pid)
            win32job.AssignProcessToJobObject(_job(), child)


if sys.platform == "win32":
    _SET_QUOTA, _TERMINATE = 0x100, 0x1

    @functools.cache
    def _job() -> Any:
        """A job whose processes end when its one handle closes, as it does with this process."""
        import win32job

        job, kind = win32job.CreateJobObject(None, ""), win32job.JobObjectExtendedLimitInformation
        limits = win32job.QueryInformationJobObject(job, kind)
        limits["BasicLimitInformation"]["LimitFlags"] = win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        win32job.SetInformationJobObject(job, kind, limits)
        # Threads that get here together each make a job, and none of them may be closed early.
        return job.Detach()


def set_up() -> int:
    """Called in the child. Returns a descriptor that only its messages to the parent use.

    Whatever else is printed to stdout, as by a GPU's driver, goes to stderr. A crash leaves no core
    file, and opens no window that would keep the child alive.
    """
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    messages = os.dup(1)
    os.dup2(2, 1)
    return messages


def lower_priority() -> None:
    """Called in the child, before it starts the threads that do its work."""
    if sys.platform == "win32":
        import psutil

        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
        return
    os.nice(_LOWEST_PRIORITY)
    # Linux shares the processor among sessions first, and a shielded child has one of its own.
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "r+", encoding="ascii") as file:
        file.write(str(_LOWEST_PRIORITY))


def exit_now(status: int) -> NoReturn:
    """Ends this process, and runs no more of its code."""
    if sys.platform == "win32":
        import _winapi

        # `os._exit` runs each library's clean-up, which may wait for a thread that it has killed.
        _winapi.TerminateProcess(_winapi.GetCurrentProcess(), status)
    os._exit(status)
