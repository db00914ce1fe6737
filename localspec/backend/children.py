"""Starts Python in a child process that behaves in the same way on every system."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any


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
