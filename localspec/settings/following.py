"""Follows the changes to `settings.toml`, for a process that outlasts them."""

import threading
from collections.abc import Callable

from localspec.errors import OptionError
from localspec.settings.reader import read_defaults
from localspec.settings.values import Defaults, settings_path


class FollowedSettings:
    """The file's latest content without a mistake. A mistake at the start is raised instead."""

    def __init__(self, notify: Callable[[str], object]) -> None:
        self._path, self._notify, self._lock = settings_path(), notify, threading.Lock()
        self._stored = self._bytes()
        self._settings = read_defaults(self._path, notify)

    def current(self) -> Defaults:
        with self._lock:
            if (stored := self._bytes()) != self._stored:
                self._stored = stored
                try:
                    self._settings = read_defaults(self._path, self._notify)
                except OptionError as error:
                    self._notify(f"{error} Until then, the earlier settings apply.")
            return self._settings

    def _bytes(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except OSError:
            return None
