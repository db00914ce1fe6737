"""Starts Python in a child process that behaves in the same way on every system."""

import os
import subprocess
import sys
from typing import Any


def options(shielded: bool = True, variables: dict[str, str] | None = None) -> dict[str, Any]:
    """Keywords of `Popen` for a command that starts with `sys.executable`.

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


def crash_quietly() -> None:
    """In the child: a crash leaves no core file, and opens no window that would keep it alive."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
