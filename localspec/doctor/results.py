"""These types describe a check and its result."""

from dataclasses import dataclass, field
from typing import Literal

State = Literal["passed", "skipped", "failed", "crashed", "hung", "interrupted"]

# A device is one of these, or a GPU's name.
OUR_KERNELS, GGML_KERNELS = "our CPU kernels", "ggml's CPU kernels"


@dataclass(frozen=True)
class Check:
    """A Check names a function, as `MODULE:NAME`, that takes a `Job` and returns a summary."""

    title: str
    function: str
    device: str = ""


@dataclass
class CheckResult:
    """A CheckResult is what one check has found.

    `lines` are our own Markdown. `notes`, `log`, and the `summary` of a check that has not passed
    come from other programs, and may hold anything.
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
    """A check raises this when it finds a fault, which the message names."""


class CheckSkipped(Exception):
    """A check raises this when it does not apply to the machine, and says why."""
