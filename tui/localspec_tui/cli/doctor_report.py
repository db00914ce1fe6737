"""`localspec doctor --report`: runs the checks, and writes their report."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import rich.progress
import typer

from localspec.doctor import report, runner
from localspec.doctor.privacy import Redactor
from localspec.doctor.results import Check, CheckResult
from localspec_tui import file_names
from localspec_tui.cli.output import say, tell
from localspec_tui.cli.progress import bars
from localspec_tui.safe import safe


def write_report(name: str | None) -> None:
    results: list[CheckResult] = []
    with _ending_cleanly(), _new_file(name) as file:
        try:
            tell("Checking this machine on generated models. This takes about two minutes.")
            _run(results)
        finally:
            if results:
                file.write(report.markdown(results, Redactor.of_this_machine()))
            file.close()
            if results:
                say(f"{report.verdict(results)}\nThe report is {file.name}.")
            else:
                Path(file.name).unlink()
    if any(result.is_bad for result in results):
        raise typer.Exit(1)


def _run(results: list[CheckResult]) -> None:
    def stepped(check: Check, doing: str) -> None:
        display.update(task, description=safe(f"{check.title}: {doing}"))

    def finished(result: CheckResult) -> None:
        summary = " ".join(result.summary.split())
        tell(f"{result.state:8}{result.check.title}: {summary:.300}")

    with bars(rich.progress.TimeElapsedColumn()) as display:
        task = display.add_task("", total=None)
        runner.run_checks(results, runner.SECONDS, stepped, finished)


def _new_file(name: str | None) -> TextIO:
    """Makes the report's file. That comes before the checks, so that a wrong name costs no time."""
    if name is not None and not name.lower().endswith((".md", ".txt")):
        raise typer.BadParameter("--report takes no model, only a file that ends in .md or .txt.")
    for each in [name] if name else file_names.numbered("localspec-report", ".md"):
        with contextlib.suppress(FileExistsError):
            return Path(each).expanduser().open("x", encoding="utf-8", errors="replace")
    raise typer.BadParameter(f"{name} exists. Delete it, or name another file.")


@contextlib.contextmanager
def _ending_cleanly() -> Iterator[None]:
    """Makes a closed terminal and `kill` act as Ctrl+C does, so that the models are removed."""
    with contextlib.ExitStack() as restoring:
        for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                restoring.callback(signal.signal, number, signal.SIG_DFL)
        yield
