"""The one protocol of all drafters. The defaults are those of a drafter that costs nothing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from localspec.backend.interface import KVSequence, Outputs
from localspec.sampling.request import Request
from localspec.spec.tree import Node, Odds, Path

# Up to so many passes of one shape are quicker than one of another, and the change back.
MOST_PIECES = 4


@dataclass(frozen=True)
class VerifyResult:
    """A verified tree with the target's logits. `tokens` came of the rows `kept`, one of each."""

    rows: Sequence[Node]
    logits: Outputs
    kept: Sequence[int]
    tokens: Sequence[int]


class ProposerState(ABC):
    """What a drafter knows of one request's text, which grows between steps.

    `reading_seconds` is the time that it has spent on the prompt.
    """

    reading_seconds = 0.0

    @abstractmethod
    def guess(self, path: Path) -> Odds | None:
        """What may follow the text and then `path`; None if that takes a pass."""

    def advance(self) -> str | None:
        """Catches up as far as is free, before a step. Says why if it cannot guess in this one."""
        return None

    def lag(self) -> int:
        """The tokens of the text that its next pass has to read first."""
        return 0

    def rows(self, path: Path) -> int:
        """The rows of a pass down `path`, counting any lag as one."""
        return 0

    def reaches(self, path: Path) -> bool:
        """Whether one pass can give the guesses after `path`, and at the nodes on the way."""
        return True

    def span(self) -> int:
        """How many guesses in a row one pass gives."""
        return 1

    def proposal(self, path: Path) -> dict[int, float] | None:
        """The distribution to draw a guess from under the rejection rule, if it has one."""
        return None

    def learn(self, outcome: VerifyResult) -> None:
        """Takes in a verified pass, before its tokens join the text."""
        return None

    def close(self) -> None:
        """The request has ended, or has to make way for another."""
        return None


@dataclass(frozen=True)
class DraftRequest:
    """A wish for guesses down `path`. To catch up, only the text's last `window` tokens count.

    With `rows`, passes keep their shape: each has so many rows of the text, all with logits.
    """

    follower: ProposerState
    path: Path
    window: int
    rows: int = 0


@dataclass(frozen=True)
class DraftTiming:
    """A pass of `rows` after `held` tokens in all. `seconds` leaves out long catching up."""

    rows: int = 0
    held: int = 0
    seconds: float = 0.0


class Proposer(ABC):
    """A drafter as its model keeps it. `kind` is what `Text.source` calls its guesses."""

    name: str
    kind: str

    @abstractmethod
    def follow(self, request: Request, slot: KVSequence) -> ProposerState | None:
        """None if it has nothing to offer this request, whose text the target holds in `slot`.

        Must cost next to nothing.
        """

    def run(self, asks: Sequence[DraftRequest], briefly: bool) -> DraftTiming:
        """One pass for several texts. `briefly` leaves most of a long lag to later steps."""
        return DraftTiming()
