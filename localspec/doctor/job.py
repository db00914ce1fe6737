"""The child's side of a check: it runs one, and tells the parent what happens."""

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
    """All checks share the `folder`. One that passes its `deadline` starts nothing optional."""

    folder: Path
    device: str
    deadline: float
    send: Callable[[str, str], None]

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def step(self, doing: str) -> None:
        """Shows progress. A check that takes no step for long is taken to hang."""
        self.send("step", doing)

    def write(self, *lines: str) -> None:
        for line in lines:
            self.send("line", line)

    def note(self, words: str) -> None:
        """For words that may hold anything, such as an error's."""
        self.send("note", words)


def main(function: str, folder: str, device: str, seconds: str) -> None:
    """Messages go to stdout, a JSON pair on each line. All else goes to stderr, the log."""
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
