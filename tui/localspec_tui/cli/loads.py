"""Chooses a command's model and load options, and loads it."""

import contextlib
import sys
from typing import Any

import typer

import localspec
from localspec.settings.reader import read_defaults
from localspec.settings.values import Defaults, Preset, settings_path
from localspec_registry.progress import Report
from localspec_tui.cli.job import Job
from localspec_tui.cli.output import tell


def with_settings(
    model: str | None,
    loading: dict[str, Any],
    preset: Preset | None = None,
    settings: Defaults | None = None,
) -> tuple[str | None, dict[str, Any]]:
    """The model and the keywords of `load`: the command line's, a preset's, then `settings.toml`'s.

    `loading` holds only the flags that were given, so one wins even with the default's value.
    """
    settings = settings or read_defaults(notify=tell)
    if not preset and (preset := settings.preset_meant_by(model)):
        model = None
    preset = preset or Preset()
    return model or preset.model or settings.model, settings.load | preset.load | loading


def required(model: str | None) -> str:
    if not model:
        raise typer.BadParameter(f"There is no model. Name one, or set model in {settings_path()}.")
    return model


def load_showing_progress(model: str, loading: dict[str, Any]) -> "localspec.Model":
    with _progress(quiet=False) as report:
        return localspec.load(model, progress=report, **loading)


def open_for(job: Job) -> "localspec.Model":
    """The model of `run`, which is the server's while one runs."""
    from localspec_tui.opening import open_model

    notices: list[str] = []
    try:
        with _progress(job.quiet) as report:
            return open_model(job.model, job.loading, job.settings, notices.append, report)
    finally:
        for notice in notices:
            tell(notice)


def _progress(quiet: bool) -> contextlib.AbstractContextManager[Report | None]:
    if quiet or not sys.stderr.isatty():
        return contextlib.nullcontext()

    from localspec_tui.cli.progress import load_progress

    return load_progress()
