"""A request while it is being decoded, and what each of its steps gives back."""

from dataclasses import dataclass, field

from localspec.backend.interface import KVSequence
from localspec.events import Notice
from localspec.sampling.request import Request
from localspec.spec.tree_builder import DraftTree


@dataclass(eq=False)
class Lane:
    """Once `writing`, the slot holds all of the text but its last token, the root of its tree.

    The `plan` comes with the first step of writing, so that no drafter delays the first token.
    """

    request: Request
    slot: KVSequence
    writing: bool = False
    plan: DraftTree | None = None

    @property
    def unread(self) -> int:
        return len(self.request.text) - len(self.slot.tokens)

    @property
    def reading_seconds(self) -> float:
        return sum(voice.follower.reading_seconds for voice in self.plan.voices) if self.plan else 0

    @property
    def asleep(self) -> str | None:
        """Why no drafter that needs passes is at work, if there is one and none is."""
        reasons = [v.asleep for v in self.plan.voices if v.record.curve] if self.plan else []
        return reasons[0] if reasons and all(reasons) else None

    def close(self) -> None:
        for voice in self.plan.voices if self.plan else ():
            voice.follower.close()


@dataclass
class PrefillOutput:
    """`done` tokens of the text have been read, the last `count` of them in `seconds`."""

    done: int
    count: int
    seconds: float = 0.0


@dataclass
class DecodeOutput:
    """One step's tokens, each with the drafter that guessed it or `target`.

    `seconds` is its time, `plain_seconds` what it would have taken without guesses, and
    `draft_prompt_seconds` the time beside that in which draft models read the prompt.
    """

    tokens: list[int]
    sources: list[str]
    drafted: int = 0
    rejected: list[int] = field(default_factory=list)
    asleep: str | None = None
    seconds: float = 0.0
    plain_seconds: float = 0.0
    draft_prompt_seconds: float = 0.0


@dataclass
class ContextFull:
    """The reply ends here, because memory did not let the context grow any further."""


Result = PrefillOutput | DecodeOutput | ContextFull | Notice | BaseException
