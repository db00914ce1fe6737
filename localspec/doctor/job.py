"""This module runs one check in a child process, and tells the parent what happens."""

import faulthandler
import json
import os
import pkgutil
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from localspec.backend import children
from localspec.doctor.results import CheckFailed, CheckSkipped


@dataclass(frozen=True)
class Job:
    """A Job is a check's device, its deadline, and its channel to the parent.

    All checks share the `folder`. A check that is past its `deadline` starts nothing optional.
    """

    folder: Path
    device: str
    deadline: float
    send: Callable[[str, str], None]

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def step(self, doing: str) -> None:
        """Reports progress. A check that reports none for a long time is taken to have hung."""
        self.send("step", doing)

    def write(self, *lines: str) -> None:
        """Adds lines of our own Markdown to the report."""
        for line in lines:
            self.send("line", line)

    def note(self, words: str) -> None:
        """Adds text that may hold anything, such as an error's, and is fully redacted."""
        self.send("note", words)


def main(function: str, folder: str, device: str, seconds: str) -> None:
    """Runs a check. Each message is a line of JSON on stdout, and stderr is the log."""
    messages = os.fdopen(children.set_up(), "w", encoding="ascii")
    faulthandler.enable()

    def send(kind: str, text: str) -> None:
        print(json.dumps([kind, text]), file=messages, flush=True)

    job = Job(Path(folder), device, time.monotonic() + float(seconds), send)
    try:
        send("passed", pkgutil.resolve_name(function)(job))
    except CheckSkipped as reason:
        send("skipped", str(reason))
    except CheckFailed as fault:
        send("failed", str(fault))
    except Exception as error:
        traceback.print_exc()
        send("failed", f"{type(error).__name__}: {error}")
