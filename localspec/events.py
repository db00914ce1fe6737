"""The stream of events that a reply is made of, and its figures."""

from dataclasses import asdict, dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A reply's figures so far.

    `decode_seconds` runs from the first token to the last. It leaves out the time that the caller
    spends between events, and `draft_prompt_seconds`, in which a draft model read the prompt.
    `estimated_speedup` sets it against the cost of passes without guesses. It is 1 until a few
    steps have been timed.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    tokens_per_second: float = 0.0
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0
    draft_prompt_seconds: float = 0.0
    estimated_speedup: float = 1.0

    @property
    def acceptance_rate(self) -> float:
        """The share of the verified guesses that were kept."""
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def tokens_per_step(self) -> float:
        """An end token counts, since it took a step like any other."""
        ended = self.tokens < self.steps + self.accepted
        return (self.tokens + ended) / self.steps if self.steps else 0.0

    def as_dict(self) -> dict[str, float]:
        rates = {"acceptance_rate": self.acceptance_rate, "tokens_per_step": self.tokens_per_step}
        return asdict(self) | rates


@dataclass(frozen=True)
class Prefill:
    """`done` of the prompt's `total` tokens have been read."""

    done: int
    total: int


@dataclass(frozen=True)
class Text:
    """A piece of the answer. `source` is `target`, `draft`, `lookup` or `custom`."""

    text: str
    source: str = "target"


@dataclass(frozen=True)
class Reasoning:
    """A piece of a thinking model's reasoning."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Step:
    """One pass of the target, after the text that it gave.

    `rejected` is the text of the guesses that failed where the last token stands, and `asleep`
    says why the draft model is not being used, if it is not.
    """

    tokens: tuple[int, ...]
    drafted: int
    accepted: int
    rejected: tuple[str, ...]
    seconds: float
    asleep: str | None
    stats: Stats


@dataclass(frozen=True)
class Notice:
    """Something that the user should be told, such as that old turns were dropped."""

    message: str


@dataclass(frozen=True)
class Finish:
    """The last event."""

    reason: FinishReason
    stats: Stats


Event = Prefill | Text | Reasoning | Step | Notice | Finish
