"""Defines the progress reports of downloads, builds and loads, and formats sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Progress:
    """One report from `pull`, `load` or `distill`.

    In the stage `note`, `message` is a sentence for the user. In the others it names the file or
    model, and `done` of `total` counts bytes (tensors, while quantising). A `total` of 0 means
    that the stage cannot be counted. `check`, `load` and `measure` are the stages of `load`. In
    `distill`, `message` says how the work stands, and `done` of `total` counts seconds.
    """

    stage: Literal[
        "note", "download", "verify", "convert", "quantise", "check", "load", "measure", "distill"
    ]
    message: str
    done: int = 0
    total: int = 0


Report = Callable[[Progress], object]
"""Receives progress. An exception that it raises cancels the work and passes through."""


def ignore(progress: Progress) -> None:
    """The report of a caller who wants none."""


def size_text(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
