"""The folders where localspec keeps its state. `LOCALSPEC_HOME` moves all of them."""

import os
from collections.abc import Callable
from pathlib import Path

import platformdirs


def data() -> Path:
    """The folder of the library and the chats."""
    return _folder(platformdirs.user_data_path)


def config() -> Path:
    """The folder of the settings file."""
    return _folder(platformdirs.user_config_path)


def cache() -> Path:
    """The folder of whatever can be measured or read again."""
    return _folder(platformdirs.user_cache_path, under_home="cache")


def models() -> Path:
    """The folder of the models that localspec downloaded or built."""
    return data() / "models"


def _folder(default: Callable[..., Path], under_home: str = "") -> Path:
    if home := os.environ.get("LOCALSPEC_HOME"):
        return Path(home).expanduser().absolute() / under_home
    return default("localspec", appauthor=False)
