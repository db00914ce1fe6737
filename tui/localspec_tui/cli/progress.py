"""Progress bars on stderr; plain lines where that is not a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import rich.progress
from rich.console import Console

from localspec import Progress
from localspec_tui.cli.output import tell
from localspec_tui.figures import STAGES
from localspec_tui.safe import safe


def bars(
    *middle: rich.progress.ProgressColumn, refresh: bool = True, quiet: bool = False
) -> rich.progress.Progress:
    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=None),
        *middle,
        rich.progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=refresh,
        disable=quiet or not sys.stderr.isatty(),
    )


@contextlib.contextmanager
def pull_progress() -> Iterator[Callable[[Progress], None]]:
    last: tuple[str, str] | None = None
    display: rich.progress.Progress | None = None

    def report(progress: Progress) -> None:
        nonlocal last, display
        if (progress.stage, progress.message) != last:
            last = progress.stage, progress.message
            stack.close()
            display = None
            if progress.stage == "note":
                tell(progress.message)
                return
            if progress.total > 1e6 or progress.stage == "quantise":
                tell(f"{STAGES[progress.stage]} {progress.message}")
            in_bytes = rich.progress.DownloadColumn(), rich.progress.TransferSpeedColumn()
            counted = (rich.progress.TaskProgressColumn(),)
            display = stack.enter_context(bars(*(counted if last[0] == "quantise" else in_bytes)))
            display.add_task("", total=progress.total, completed=progress.done)
        if display:
            display.update(display.task_ids[0], completed=progress.done)

    with contextlib.ExitStack() as stack:
        yield report


@contextlib.contextmanager
def load_progress() -> Iterator[Callable[[Progress], None]]:
    """One line that is gone when the model is ready. It shows only on a terminal."""
    with bars(rich.progress.TaskProgressColumn()) as display:
        stage: tuple[str, str] | None = None

        def report(progress: Progress) -> None:
            nonlocal stage
            if stage != (progress.stage, progress.message):
                stage = progress.stage, progress.message
                for task in display.task_ids:
                    display.remove_task(task)
                text = safe(f"{STAGES[progress.stage]} {progress.message}")
                display.add_task(text, total=progress.total or None)
            display.update(display.task_ids[0], completed=progress.done)

        yield report
