"""The service on Linux: a unit of the user's systemd."""

import os
import re
from collections.abc import Sequence

import platformdirs

from localspec.server.background.manager import require, run

_UNIT = """\
[Unit]
Description=localspec server
StartLimitIntervalSec=10min
StartLimitBurst=5

[Service]
ExecStart={command}
Restart=on-abnormal
RestartSec=2
KillMode=mixed

[Install]
WantedBy=default.target
"""
# systemd refuses a program whose own path has a quote or a backslash, but takes it as an argument.
_EXECUTE = ("/bin/sh", "-c", 'exec "$@"', "sh")
_SYSTEMCTL = ("systemctl", "--user")


class SystemdUnit:
    """A service of the user's own systemd, which starts with their first session."""

    def __init__(self, name: str) -> None:
        self._unit = f"{name}.service"
        self._file = platformdirs.user_config_path("systemd") / "user" / self._unit

    @property
    def place(self) -> str:
        return str(self._file)

    def install(self, command: Sequence[str]) -> None:
        line = " ".join(map(_quoted, [*_EXECUTE, *command]))
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.write_text(_UNIT.format(command=line), "ascii")
        for words in (["daemon-reload"], ["enable", "--now", self._unit]):
            require(*_SYSTEMCTL, *words, needs="systemd to be running for your user")

    def pause(self) -> None:
        run(*_SYSTEMCTL, "stop", self._unit)

    def remove(self) -> None:
        run(*_SYSTEMCTL, "disable", "--now", self._unit)
        self._file.unlink(missing_ok=True)
        run(*_SYSTEMCTL, "daemon-reload")
        run(*_SYSTEMCTL, "reset-failed", self._unit)


def _quoted(word: str) -> str:
    """Specifiers and variables are expanded after escapes are, so `%` and `$` must be doubled."""
    escaped = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\x%02x" % byte[0][0], os.fsencode(word))
    return '"' + escaped.decode().replace("%", "%%").replace("$", "$$") + '"'
