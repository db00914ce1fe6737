"""The events that a reply streams, and its statistics."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length", "cancelled", "tool_calls"]
Part = Literal["text", "reasoning", "call", "markup"]


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A reply's statistics so far.

    `decode_seconds` runs from the first token to the last. It leaves out the time that the caller
    spends between events, and `draft_prompt_seconds`, which is the draft model's prefill.
    `estimated_speedup` compares it with the cost of plain decoding, and is 1 until a few steps have
    been timed. The `from_` counts are the accepted draft tokens by their source.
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
    from_head: int = 0
    from_draft: int = 0
    from_lookup: int = 0
    from_custom: int = 0

    @property
    def acceptance_rate(self) -> float:
        """The share of the draft tokens that were accepted."""
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def tokens_per_step(self) -> float:
        """The mean tokens from a step. An end token counts, since it took a step like any other."""
        ended = self.tokens < self.steps + self.accepted
        return (self.tokens + ended) / self.steps if self.steps else 0.0

    def as_dict(self) -> dict[str, float]:
        rates = {"acceptance_rate": self.acceptance_rate, "tokens_per_step": self.tokens_per_step}
        return asdict(self) | rates


@dataclass(frozen=True)
class Prefill:
    """Progress through the prompt: `done` of its `total` tokens have been prefilled."""

    done: int
    total: int


@dataclass(frozen=True)
class Text:
    """A piece of the answer. `source` is `target`, `draft`, `head`, `lookup` or `custom`."""

    text: str
    source: str = "target"


@dataclass(frozen=True)
class Reasoning:
    """A piece of a thinking model's reasoning."""

    text: str


@dataclass(frozen=True)
class ToolCallPiece:
    """A piece of the JSON text of a call's arguments, which may be empty.

    `index` counts the reply's calls from 0. Every piece of a call has its whole `id` and `name`.
    """

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class InvalidToolCall:
    """A call that does not fit its tool's schema, and must not be run.

    It follows the call's pieces, and comes before any later call's. `arguments` is all that the
    model generated for it, and `reason` says what is wrong.
    """

    index: int
    id: str
    name: str
    arguments: str
    reason: str


@dataclass(frozen=True)
class ToolCall:
    """A whole call of a tool."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Logprob:
    """A token's log probability by the model's own logits, and the likeliest in its place.

    `part` says what the token belongs to. `markup` is a tag, a control token that is left out, a
    stop string, or blank space that is trimmed. The pieces of the `text` entries spell exactly the
    answer, so a token that is only partly in it has only that part as its `piece`.
    """

    token: int
    piece: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()
    part: Part = "text"

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


@dataclass(frozen=True, kw_only=True)
class Step:
    """One forward pass of the target. The event follows the text that the pass produced.

    `rejected` is the text of the draft tokens that were rejected at the last token's position, and
    `asleep` says why the draft model is disabled, if it is. `logprobs` has the tokens' entries, if
    the request asked for them. Those of text that is held back come in the step that releases it.
    """

    tokens: tuple[int, ...]
    drafted: int
    accepted: int
    rejected: tuple[str, ...]
    seconds: float
    asleep: str | None
    stats: Stats
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class Notice:
    """A message for the user, such as that old turns were dropped."""

    message: str


@dataclass(frozen=True)
class Finish:
    """The last event. `stop` is the stop string that ended the reply, if one did."""

    reason: FinishReason
    stats: Stats
    stop: str | None = None


Event = Prefill | Text | Reasoning | ToolCallPiece | InvalidToolCall | Step | Notice | Finish
