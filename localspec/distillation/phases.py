"""Runs each phase of the work in a child process of its own, at low priority.

So the target and PyTorch are never in memory together, their OpenMP runtimes never meet, and Ctrl+C
ends either at once.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from localspec.backend import children, sandbox
from localspec.errors import DistillError
from localspec.options import LoadOptions

Clock = Callable[[], float]
LOW_PRIORITY = True
# A longer gap between two readings of the clock means that the machine was asleep.
_LONGEST_STEP_SECONDS = 300.0


@dataclass(frozen=True)
class Phase:
    """The work of one child: `seconds` on the run in `folder`.

    `model` loads the target, whose file is at `path`.
    """

    model: str
    path: Path
    options: LoadOptions
    folder: Path
    layers: list[int]
    seconds: float
    clock: Clock


@dataclass(frozen=True)
class Training:
    """A phase of training. It starts from the folder's checkpoint, or else from any base head.

    The run has trained for `done` seconds, and will for `left` more, which sets the learning rate.
    The head's file is replaced only by one whose acceptance is at least `best`.
    """

    phase: Phase
    done: float
    left: float
    best: float


@dataclass(frozen=True)
class PhaseReport:
    """What a phase has done since its start. If it is `saved`, a kill no longer loses that.

    `curve` has the acceptance on held-out text after each of so many seconds.
    """

    seconds: float
    saved: bool = False
    tokens: int = 0
    prompts: int = 0
    chats: int = 0
    curve: tuple[tuple[float, float], ...] = ()


class Stopwatch:
    """The seconds that a phase has worked."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._last, self.seconds = clock, clock(), 0.0

    def read(self) -> float:
        now = self._clock()
        self.seconds += min(now - self._last, _LONGEST_STEP_SECONDS)
        self._last = now
        return self.seconds


def run_phase(module: str, task: object, on_report: Callable[[PhaseReport | None], object]) -> None:
    """Calls the module's `run(task, report)` in a child. `on_report` also gets None often."""
    child = sandbox.Sandbox({"GGML_NO_BACKTRACE": "1", "PYTORCH_ENABLE_MPS_FALLBACK": "1"})
    try:
        child.call(sandbox.UNLIMITED, _run, module, task, LOW_PRIORITY, on_progress=on_report)
    except sandbox.SandboxError as error:
        raise DistillError(
            f"Distilling has stopped: {error.reason}. The same command goes on from there."
        ) from None
    finally:
        child.stop()


def _run(module: str, task: object, low_priority: bool) -> None:
    if low_priority:
        children.lower_priority()
    try:
        importlib.import_module(f"localspec.distillation.{module}").run(task, sandbox.report)
    except OSError as error:
        raise DistillError(error.strerror or str(error)) from error
