"""Starts a server that outlives its terminal, and waits until it answers."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import psutil

from localspec.api.remote import instances
from localspec.server.background import log
from localspec_registry.errors import LocalspecError

_MOST_LINES_SHOWN = 12


@dataclass(frozen=True)
class Launch:
    """A server's command, the `variables` that it adds to the environment, and its log's path.

    Any user can read a command, so a key belongs in the variables. The server runs in the root
    folder, where it keeps no other in use, so paths must be absolute.
    """

    command: list[str]
    variables: dict[str, str]
    log: str

    def spawn(self) -> "subprocess.Popen[bytes]":
        with log.opened(Path(self.log)) as output:
            environment = os.environ | self.variables
            return spawn_detached(self.command, env=environment, stdout=output, stderr=output)

    def replace_this_process(self) -> NoReturn:
        """Some variables, such as the loader's, work only if a process starts with them."""
        with log.opened(Path(self.log)) as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        os.chdir(_root())
        os.execve(self.command[0], self.command, os.environ | self.variables)


def detach(launch: Launch) -> list[str]:
    """Starts the server, and gives what it has logged by the time that it answers."""
    offset = log.size(Path(launch.log))
    child = launch.spawn()
    try:
        return wait_until_serving(psutil.Process(child.pid), Path(launch.log), offset)
    except BaseException:
        child.terminate()  # After Ctrl+C, no server is left that the user was not told of.
        raise


def spawn_detached(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    options = nowhere | {"cwd": _root()} | options
    if sys.platform != "win32":
        return subprocess.Popen(command, start_new_session=True, **options)
    # This gives it a hidden console. With none at all, each of its children would open a window.
    flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    # SSH and some terminals end their job's processes. Not every job lets a process leave it.
    with contextlib.suppress(PermissionError):
        leaving = flags | subprocess.CREATE_BREAKAWAY_FROM_JOB
        return subprocess.Popen(command, creationflags=leaving, **options)
    return subprocess.Popen(command, creationflags=flags, **options)


def wait_until_serving(process: psutil.Process | None, path: Path, offset: int) -> list[str]:
    """The log's lines after `offset`. It has no time limit, as a model may take minutes to load."""
    while process and instances.is_alive(process):
        servers = [each for each in instances.running() if each.ready and runs(process, each)]
        if any(_answers(server.url) for server in servers):
            return log.lines_after(path, offset)
        time.sleep(0.1)
    lines = log.lines_after(path, offset)[-_MOST_LINES_SHOWN:]
    reason = "\n".join(line.removeprefix("localspec: ") for line in lines)
    advice = "It gave no reason. Run `localspec serve` in a terminal to see more."
    raise LocalspecError(f"The server did not start. {reason or advice}")


def runs(process: psutil.Process, server: instances.Instance) -> bool:
    """Whether that is the server's process. On Windows, a venv's python.exe starts the real one."""
    with contextlib.suppress(psutil.Error):
        return process.pid in (server.process.pid, server.process.ppid())
    return False


def _answers(url: str) -> bool:
    import httpx2

    with contextlib.suppress(httpx2.HTTPError):
        return bool(httpx2.get(f"{url}/health", timeout=5, trust_env=False).status_code)
    return False


def _root() -> str:
    return Path(sys.executable).anchor
