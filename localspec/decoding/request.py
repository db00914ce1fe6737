"""A request as the loop sees it, and what each of its steps gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from localspec.decoding.sampler import Sampler
from localspec.interrupt import Interrupt
from localspec.options import Options


@dataclass(eq=False)
class Request:
    """`text` starts as the prompt and grows to at most `limit` tokens."""

    text: list[int]
    limit: int
    options: Options
    sampler: Sampler
    prediction: Sequence[int] = ()
    interrupt: Interrupt = field(default_factory=Interrupt)
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.text)

    @property
    def remaining(self) -> int:
        return self.limit - len(self.text)


@dataclass(frozen=True)
class Verified:
    """One step's tokens, each with the drafter that guessed it or `target`.

    `plain_seconds` is what a one-row pass costs here, and `draft_prompt_seconds` the part of the
    step in which draft models read the prompt.
    """

    tokens: list[int]
    sources: list[str]
    drafted: int
    rejected: list[int]
    asleep: str | None
    plain_seconds: float
    draft_prompt_seconds: float
