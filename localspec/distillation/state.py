"""What a run has done so far, and what it does next. Its folder lasts until the run has ended."""

import contextlib
import math
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from localspec.distillation.phases import PhaseReport
from localspec.errors import DistillError
from localspec_registry import folders, private, storage

_VERSION = 1
# The target writes for this share of the time, and the head trains for the rest.
GENERATION_SHARE = 0.45
# A short first round shows early that training works, and how well.
_FIRST_ROUND_SHARE, _FIRST_ROUND_SECONDS = 0.1, 120.0
_SHORTEST_PHASE_SECONDS = 2.0
# A run is not cut short before it has trained for this share of the time that it has written.
_LEAST_TRAINING_SHARE = 0.25

Stage = Literal["generate", "train"]


@dataclass
class RunState:
    """Its fields are the keys of `state.json`.

    The counts of `tokens`, `prompts` and `chats`, and the `curve`, include those of the earlier
    runs that this one goes on from, which took `earlier_seconds`. `base` names the head that the
    first of them started from, if any. `layers` are the target's.

    This run was last given `budget` seconds, and user's texts with the digest `given`, of which it
    has `answered` so many. Its newest data still need `least_training` seconds. Its `best`
    acceptance is that of the head that it has kept.
    """

    layers: list[int]
    base: str = ""
    earlier_seconds: float = 0.0
    budget: float = 0.0
    generation_seconds: float = 0.0
    training_seconds: float = 0.0
    least_training: float = 0.0
    tokens: int = 0
    prompts: int = 0
    chats: int = 0
    given: str = ""
    answered: int = 0
    best: float = 0.0
    curve: list[list[float]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + self.generation_seconds + self.training_seconds

    def with_task(self, budget: float, given: str) -> "RunState":
        """This state, for a run that starts or resumes. No budget may leave its data unused."""
        if budget < min(self.budget, least := self.seconds + self.least_training):
            raise DistillError(
                f"This run has had {self.seconds / 60:.0f} of its {self.budget / 60:g} minutes. "
                f"Give it {math.ceil(least / 60)} or more, to learn from what it has written."
            )
        answered = self.answered if given == self.given else 0
        return replace(self, budget=budget, given=given, answered=answered)

    def next_phase(self, budget: float, can_train: bool) -> tuple[Stage, float] | None:
        """The stage and its seconds. Each second of generation earns its share of training."""
        if (left := budget - self.seconds) < _SHORTEST_PHASE_SECONDS:
            return None
        earned = self.generation_seconds * (1 / GENERATION_SHARE - 1) - self.training_seconds
        if can_train and (earned >= _SHORTEST_PHASE_SECONDS or left < _FIRST_ROUND_SECONDS / 4):
            return "train", left if left - earned < _FIRST_ROUND_SECONDS / 4 else earned
        first_round = max(_FIRST_ROUND_SHARE * left, _FIRST_ROUND_SECONDS)
        is_first = not self.training_seconds and 2 * first_round < left
        return "generate", GENERATION_SHARE * (first_round if is_first else left)

    def after(self, stage: Stage, report: PhaseReport) -> "RunState":
        """This state, and what a phase that began with it has done since."""
        points = [
            [round((self.seconds + at) / 60, 2), round(share, 4)] for at, share in report.curve
        ]
        owed = report.seconds * (_LEAST_TRAINING_SHARE if stage == "generate" else -1)
        return replace(
            self,
            least_training=max(0.0, self.least_training + owed),
            generation_seconds=self.generation_seconds + report.seconds * (stage == "generate"),
            training_seconds=self.training_seconds + report.seconds * (stage == "train"),
            tokens=self.tokens + report.tokens,
            prompts=self.prompts + report.prompts,
            chats=self.chats + report.chats,
            answered=self.answered + report.prompts + report.chats,
            best=max([self.best, *(share for _, share in report.curve)]),
            curve=self.curve + points,
        )

    def training_left(self, budget: float) -> float:
        """The seconds of all the training that is still to come."""
        planned = (1 - GENERATION_SHARE) * (budget - self.earlier_seconds)
        return planned - self.training_seconds

    @classmethod
    def read(cls, folder: Path) -> "RunState | None":
        stored = storage.read(folder / "state.json", _VERSION)
        try:
            return cls(**stored) if stored else None
        except TypeError as error:
            raise storage.damaged(folder / "state.json") from error

    def write(self, folder: Path) -> None:
        storage.write(folder / "state.json", _VERSION, asdict(self))


def runs_folder() -> Path:
    return folders.cache() / "distill.v1"


@contextlib.contextmanager
def run_folder(weights: str) -> Iterator[Path]:
    """The private folder of the run for these weights, which one process has at a time."""
    private.mkdir(runs_folder())
    lock = FileLock(runs_folder() / f"{weights}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise DistillError("This model is being distilled already. Wait, or stop that.") from None
    try:
        yield runs_folder() / weights
    finally:
        lock.release()


def delete_run(folder: Path) -> None:
    """The state goes first, so that a kill here leaves no run without its data."""
    storage.delete(folder / "state.json")
    shutil.rmtree(folder, ignore_errors=True)


def delete_unfinished() -> None:
    """Leaves the runs that are at work."""
    for folder in runs_folder().glob("*/"):
        with contextlib.suppress(DistillError), run_folder(folder.name):
            delete_run(folder)


def unfinished_bytes() -> int:
    total = 0
    for file in runs_folder().glob("*/*"):
        with contextlib.suppress(OSError):
            total += file.stat().st_size
    return total
