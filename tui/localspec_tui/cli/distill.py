"""`localspec distill`: trains a draft head for a model."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import rich.progress
import typer
from rich.console import Console

import localspec
from localspec.api import internal
from localspec.distillation.entry import DEFAULT_DISK, DEFAULT_MINUTES
from localspec_tui import figures
from localspec_tui.cli import saved_chats
from localspec_tui.cli.batch_input import read_batch
from localspec_tui.cli.loads import required, with_settings
from localspec_tui.cli.output import print_json, say, tell
from localspec_tui.cli.parameters import (
    AsJson,
    LoadKeywords,
    OptionalModel,
    loads_a_model,
    usage_errors,
)
from localspec_tui.safe import safe

_LOG_SECONDS = 60


@loads_a_model
def distill(
    loading: LoadKeywords,
    model: OptionalModel = None,
    minutes: Annotated[
        float, typer.Option(help="The budget, with all earlier work on this model.")
    ] = DEFAULT_MINUTES,
    prompts: Annotated[
        Path | None, typer.Option(help="Also learn from these prompts: lines, JSONL or CSV.")
    ] = None,
    chats: Annotated[bool, typer.Option("--chats", help="Also learn from your chats.")] = False,
    disk: Annotated[int, typer.Option(help="The most megabytes of training data.")] = DEFAULT_DISK,
    as_json: AsJson = False,
) -> None:
    """Train a draft head for a model, and use it if it is faster. Ctrl+C loses a minute at most."""
    if "draft" in loading:
        raise typer.BadParameter(
            "The new head is timed against the usual draft. Leave out --draft."
        )
    model, loading = with_settings(model, loading)
    if loading.pop("draft", "auto") != "auto":
        tell("Your settings name a draft, which stays in use until you remove it from them.")
    own: dict[str, Any] = {
        "prompts": _read_prompts(prompts),
        "chats": saved_chats.questions() if chats else [],
    }
    if chats and not own["chats"]:
        raise localspec.OptionError("There are no saved chats. Leave out --chats.")
    try:
        with usage_errors(), _progress() as report:
            head = localspec.distill(
                required(model), minutes, disk=disk, progress=report, **own, **loading
            )
    except KeyboardInterrupt:
        tell("Stopped. The same command goes on from here.")
        raise
    record = head.record
    if as_json:
        facts = {"name": head.name, "path": head.path, "default": record.wins}
        print_json({"version": 1} | facts | dataclasses.asdict(record))
        return
    say(f"The head {head.name} has learned from {record.sources}.")
    say(f"On unseen text, its first guess was right {record.acceptance:.0%} of the time.")
    if record.wins:
        say(f"It is now the draft of {record.target}: {record.verdict}.")
    else:
        say(f"It is not used unless you name it: {record.verdict}. More --minutes go on from it.")


def _read_prompts(path: Path | None) -> list[Any]:
    """The file is read as that of a batch is."""
    if not path:
        return []
    source, prompts = read_batch(path, None, (), lambda _: None), []
    for row in source.rows:
        prompt = row.request.get("prompt") or row.request.get("messages")
        try:
            if row.error or not prompt:
                raise localspec.OptionError(row.error or 'Give it a "prompt" or "messages".')
            internal.messages_of(prompt, None)
        except localspec.OptionError as error:
            raise localspec.OptionError(f"{source.label}, line {row.number}: {error}") from None
        prompts.append(prompt)
    return prompts


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[localspec.Progress], None]]:
    """A bar on a terminal, and elsewhere a line for each minute of work."""
    logged: object = None

    def report(progress: localspec.Progress) -> None:
        nonlocal logged
        if progress.stage == "note":
            tell(progress.message)
            return
        text = f"{figures.STAGES[progress.stage]} {progress.message}"
        if is_timed := progress.stage == "distill":
            text += f" · {timedelta(seconds=progress.total - progress.done)} left"
        display.update(task, description=safe(text), completed=progress.done, total=progress.total)
        place = progress.stage, is_timed and progress.done // _LOG_SECONDS
        if display.disable and place != logged:
            tell(text)
        logged = place

    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=None),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        disable=not sys.stderr.isatty(),
    ) as display:
        task = display.add_task("Starting", total=None)
        yield report
