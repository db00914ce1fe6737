"""Puts into words how a model would run on this machine, for the commands and the chat."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from localspec_registry.progress import size_text
from localspec_registry.search.summary import ModelSummary

if TYPE_CHECKING:
    from localspec.api.internal import capacity

_FITS = {
    "GPU": "fits the GPU",
    "partly GPU": "partly fits the GPU",
    "CPU": "fits in memory",
    "no": "too large for this machine",
}


@dataclass(frozen=True)
class RunEstimate:
    """Whether a model fits, and its tokens a second before speculation if it writes text here."""

    model: ModelSummary
    fit: str
    speed: float | None

    @classmethod
    def of(cls, model: ModelSummary, machine: "capacity.Capacity") -> "RunEstimate":
        fit = machine.fit(model.pair_size)
        # An automatic draft is left out where only the target fits.
        fit = machine.fit(model.size) if fit == "no" else fit
        runs = fit != "no" and model.kind == "text"
        return cls(model, fit, machine.speed(model.size, model.active_share) if runs else None)

    @property
    def fits(self) -> bool:
        return self.fit != "no"

    @property
    def text(self) -> str:
        speed = [f"about {speed_text(self.speed)} tok/s"] if self.speed else []
        return " · ".join([size_text(self.model.size), _FITS[self.fit], *speed])

    @property
    def row(self) -> dict[str, Any]:
        """The keys of `--json`."""
        row = dataclasses.asdict(self.model)
        del row["keywords"], row["active_share"]
        return row | {"fit": self.fit, "tokens_per_second": self.speed and round(self.speed, 1)}


def speed_text(speed: float) -> str:
    """An estimate is good for two digits at most."""
    return f"{speed:.1g}" if speed < 9.5 else f"{float(f'{speed:.2g}'):.0f}"


def capabilities_text(model: ModelSummary) -> str:
    return ", ".join(model.capabilities) if model.kind == "text" else model.kind


def drafts_text(model: ModelSummary) -> str:
    return " + ".join(model.drafts) or "lookup"
