"""Loads a command's model."""

import sys
from typing import Any

import localspec


def load_showing_progress(model: str, loading: dict[str, Any]) -> "localspec.Model":
    if not sys.stderr.isatty():
        return localspec.load(model, **loading)

    from localspec_tui.cli.progress import load_progress

    with load_progress() as report:
        return localspec.load(model, progress=report, **loading)
