"""What `run` is to do with each prompt, once its flags, preset and settings are merged."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Job:
    """A model and its options. `loading` has the keywords of `load`, and `options` a request's.

    `settings` is the `[load]` of `settings.toml`, which `loading` includes.
    """

    model: str
    loading: dict[str, Any]
    settings: dict[str, Any]
    system: str | None
    options: dict[str, Any]
    raw: bool
    quiet: bool
    passages: bool
