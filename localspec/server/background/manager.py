"""The seam between `serve --at-login` and each system's way to start a program at login."""

import subprocess
import time
from collections.abc import Sequence
from typing import Protocol

from localspec_registry.errors import LocalspecError


class ServiceManager(Protocol):
    """One service of the user's. If it restarts the command, it does so only after a crash."""

    @property
    def place(self) -> str:
        """Where the user finds the service."""

    def install(self, command: Sequence[str]) -> None:
        """Has the command run now, and at every login."""

    def pause(self) -> None:
        """Keeps it from running until the next login. Harmless if it is not installed."""

    def remove(self) -> None:
        """Undoes `install`, or as much of it as was done."""


def run(*command: str) -> str:
    """Runs a manager's program, and gives the reason if it has failed."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=150, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    said = done.stderr.decode(errors="replace").strip().rstrip(".")
    return (said or f"status {done.returncode}") if done.returncode else ""


def require(*command: str, needs: str, retry_seconds: float = 0) -> None:
    deadline = time.monotonic() + retry_seconds
    while (reason := run(*command)) and time.monotonic() < deadline:
        time.sleep(0.5)
    if reason:
        raise LocalspecError(
            f"`{' '.join(command)}` failed: {reason}. --at-login needs {needs}. "
            "`localspec serve --detach` works without."
        )
