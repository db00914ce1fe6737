"""The service on macOS: a launch agent."""

import plistlib
from collections.abc import Sequence
from pathlib import Path

from localspec.server.background.manager import require, run
from localspec_registry import private

_NEEDS = "you to be logged in to this Mac's desktop, and the item to be allowed in Login Items"
# For some seconds after `bootout` has returned, `bootstrap` of the same label fails with error 5.
RETRY_SECONDS = 15.0


class LaunchAgent:
    """A job in launchd's domain for the desktop of the user with the id `user`."""

    def __init__(self, name: str, user: int) -> None:
        self._label, self._domain = name, f"gui/{user}"
        self._file = Path.home() / "Library/LaunchAgents" / f"{name}.plist"

    @property
    def place(self) -> str:
        return str(self._file)

    def install(self, command: Sequence[str]) -> None:
        job = {
            "Label": self._label,
            "ProgramArguments": list(command),
            "RunAtLoad": True,
            "KeepAlive": {"Crashed": True},
            # Any other type has its use of the processor and the disk throttled.
            "ProcessType": "Interactive",
            "ExitTimeOut": 60,
        }
        self._file.parent.mkdir(parents=True, exist_ok=True)
        # launchd refuses a file that others may write to.
        with open(self._file, "wb", opener=private.opener) as file:
            plistlib.dump(job, file)
        run("launchctl", "enable", self._target)
        bootstrap = "launchctl", "bootstrap", self._domain, str(self._file)
        require(*bootstrap, needs=_NEEDS, retry_seconds=RETRY_SECONDS)
        # launchd may put off the start that RunAtLoad asks for. A running job is left alone.
        run("launchctl", "kickstart", self._target)

    def pause(self) -> None:
        run("launchctl", "bootout", self._target)

    def remove(self) -> None:
        self.pause()
        self._file.unlink(missing_ok=True)

    @property
    def _target(self) -> str:
        return f"{self._domain}/{self._label}"
