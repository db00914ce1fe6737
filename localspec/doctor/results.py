"""What a check is, and what comes of it."""

from dataclasses import dataclass, field
from typing import Literal

State = Literal["passed", "skipped", "failed", "crashed", "hung", "interrupted"]

# A device is one of these, or a GPU's name.
OUR_KERNELS, GGML_KERNELS = "our CPU kernels", "ggml's CPU kernels"


@dataclass(frozen=True)
class Check:
    """`function` is `MODULE:NAME`. It takes a `Job`, and returns its summary or raises."""

    title: str
    function: str
    device: str = ""


@dataclass
class CheckResult:
    """`lines` are Markdown of our own. `notes` and `log` are others' words, and may hold anything.

    So may the `summary` of a check that has not passed.
    """

    check: Check
    state: State = "interrupted"
    summary: str = ""
    seconds: float = 0.0
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    log: str = ""
    gpus: list[str] = field(default_factory=list)

    @property
    def is_bad(self) -> bool:
        return self.state in ("failed", "crashed", "hung")


class CheckFailed(Exception):
    """A check has found a fault, which the message names."""


class CheckSkipped(Exception):
    """A check does not apply to this machine, and the message says why."""
