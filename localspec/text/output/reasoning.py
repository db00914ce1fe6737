"""Splits a thinking model's reasoning from its answer, by the tags around the reasoning."""

from collections.abc import Collection
from dataclasses import dataclass

from localspec.text.output.stops import StopMatcher


@dataclass(frozen=True)
class ReasoningTags:
    """The texts that open and close a block of reasoning."""

    opening: str
    closing: str


_KNOWN = (
    ReasoningTags("<think>", "</think>"),
    ReasoningTags("<|channel>thought", "<channel|>"),
    ReasoningTags("[THINK]", "[/THINK]"),
)

# For formats with channels, by the reasoning's opening tag: the start of another message, the
# marker that every channel begins with, and the rest of the answer channel's header.
ANSWER_CHANNELS = {
    "<|channel|>analysis<|message|>": ("<|start|>assistant", "<|channel|>", "final<|message|>"),
}


def find_tags(template: str, spellings: Collection[str]) -> ReasoningTags | None:
    known = (t for t in _KNOWN if t.opening in template or t.closing in template)
    return next(known, None) or next((t for t in _KNOWN if t.closing in spellings), None)


class ReasoningSplitter:
    """Splits streamed text into reasoning and answer.

    A block counts only at the start of a reply, so that an answer can mention the tags. With
    `begun`, the text goes on from earlier reasoning, and not from a tag.
    """

    def __init__(self, tags: ReasoningTags | None, thinking: bool, begun: bool = False) -> None:
        self._opening = tags.opening if tags else ""
        self._closing = StopMatcher([tags.closing] if tags else [])
        self._start: str | None = "" if tags and not thinking else None
        self._trim = thinking and not begun
        self.thinking = thinking

    def feed(self, piece: str) -> tuple[str, str]:
        """The reasoning and the answer in this piece."""
        if self._start is not None:
            piece = self._start + piece
            if piece.lstrip().startswith(self._opening):
                piece = piece.lstrip().removeprefix(self._opening)
                self.thinking = self._trim = True
            elif self._opening.startswith(piece.lstrip()):
                self._start = piece
                return "", ""
            self._start = None
        if not self.thinking:
            return "", self._trimmed(piece)
        reasoning, rest = self._closing.feed(self._trimmed(piece))
        if rest is None:
            return reasoning, ""
        self.thinking, self._trim = False, True
        return reasoning, self._trimmed(rest)

    def flush(self) -> tuple[str, str]:
        start, self._start = self._start, None
        return self._closing.flush(), start or ""

    def _trimmed(self, piece: str) -> str:
        """Drops the line breaks that follow a tag."""
        if self._trim:
            piece = piece.lstrip("\n")
            self._trim = not piece
        return piece
