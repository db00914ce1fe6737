"""The service on Windows: a value of the user's Run key, which needs no administrator."""

import contextlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from localspec.server.background.launch import spawn_detached
from localspec_registry.errors import LocalspecError

RUN_KEY = r"Software\Microsoft\Windows\CurrentVersion\Run"
_LONGEST_COMMAND = 260

if sys.platform == "win32":
    import winreg

    class RunKeyValue:
        """A command that Windows runs once at each login, and never restarts."""

        def __init__(self, name: str) -> None:
            self._name = name

        @property
        def place(self) -> str:
            return rf"HKEY_CURRENT_USER\{RUN_KEY}\{self._name}"

        def install(self, command: Sequence[str]) -> None:
            # python.exe would open a console window.
            command = [str(Path(command[0]).with_name("pythonw.exe")), *command[1:]]
            line = subprocess.list2cmdline(command)
            if len(line) > _LONGEST_COMMAND or winreg.ExpandEnvironmentStrings(line) != line:
                raise LocalspecError(
                    f"Windows cannot run this at login: {line}. It must have at most "
                    f"{_LONGEST_COMMAND} characters, and no variable's name between percent signs. "
                    "Move localspec or LOCALSPEC_HOME to a shorter, plainer path."
                )
            with winreg.CreateKey(winreg.HKEY_CURRENT_USER, RUN_KEY) as key:
                winreg.SetValueEx(key, self._name, 0, winreg.REG_SZ, line)
            spawn_detached(command)

        def pause(self) -> None:
            pass

        def remove(self) -> None:
            with (
                contextlib.suppress(FileNotFoundError),
                winreg.OpenKey(winreg.HKEY_CURRENT_USER, RUN_KEY, 0, winreg.KEY_SET_VALUE) as key,
            ):
                winreg.DeleteValue(key, self._name)
