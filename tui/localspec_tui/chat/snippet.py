"""The words around a match in a message, as a search shows them."""

import re
from dataclasses import dataclass

# The search index puts these around each match. Unicode keeps them out of text.
OPEN, CLOSE = "\ufdd0", "\ufdd1"
_BEFORE, _AFTER = 40, 160


@dataclass(frozen=True)
class Snippet:
    """One line of a message. `parts` are the text before a match, the match, and so on in turn."""

    message: int
    role: str
    parts: tuple[str, ...]

    @classmethod
    def of(cls, message: int, role: str, marked: str) -> "Snippet":
        """`marked` is the whole message, with OPEN and CLOSE around each match."""
        first = max(0, marked.find(OPEN))
        start, end = max(0, first - _BEFORE), first + _AFTER
        line = " ".join(marked[start:end].split()) + ("…" if end < len(marked) else "")
        before, *rest = re.split(f"[{OPEN}{CLOSE}]", line)
        return cls(message, role, (_from_a_word(before) if start else before, *rest))

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def starting_within(self, characters: int) -> "Snippet":
        """The same with at most so many characters before the first match, for a narrow place."""
        before, *rest = self.parts
        if len(before) > characters:
            before = _from_a_word(before[-characters:])
        return Snippet(self.message, self.role, (before, *rest))


def _from_a_word(cut: str) -> str:
    return "…" + (cut.partition(" ")[2] if " " in cut else cut[1:])
