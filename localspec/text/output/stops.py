"""Finds stop strings in streamed text, and holds back whatever may be the start of one."""

import collections
from collections.abc import Sequence
from typing import NamedTuple


class StopMatcher:
    """Looks for any of `markers` in text. `withheld` counts the characters not yet released."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._held = ""
        self.found: str | None = None
        self.withheld = 0

    def feed(self, piece: str) -> tuple[str, str | None]:
        """The text that is now safe to show, and what follows the marker if one has ended."""
        text, self._held = self._held + piece, ""
        if found := [(text.index(marker), marker) for marker in self._markers if marker in text]:
            start, self.found = min(found)
            self.withheld = len(text) - start
            return text[:start], text[start + len(self.found) :]
        for start in range(len(text) if self._markers else 0):
            if any(marker.startswith(text[start:]) for marker in self._markers):
                text, self._held = text[:start], text[start:]
                break
        self.withheld = len(self._held)
        return text, None

    def flush(self) -> str:
        """Releases the text that was held back as the possible start of a marker."""
        held, self._held = self._held, ""
        self.withheld -= len(held)
        return held


class DecodedToken(NamedTuple):
    """A token with its text, and the kind of proposer that drafted it or else `target`."""

    text: str
    token: int
    source: str


class TokenStopMatcher:
    """A `StopMatcher` that holds back whole tokens, in `held`."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._matcher, self._safe = StopMatcher(markers), 0
        self.held = collections.deque[DecodedToken]()

    @property
    def found(self) -> str | None:
        return self._matcher.found

    def feed(self, decoded: DecodedToken) -> list[DecodedToken]:
        """The tokens that are now safe. The one in which a marker starts is cut there."""
        held, released = self.held, []
        held.append(decoded)
        self._safe += len(self._matcher.feed(decoded.text)[0])
        while held and len(held[0].text) <= self._safe:
            self._safe -= len(held[0].text)
            released.append(held.popleft())
        if self.found:
            released.append(held[0]._replace(text=held[0].text[: self._safe]))
            held[0] = held[0]._replace(text=held[0].text[self._safe :])
        return released

    def flush(self) -> list[DecodedToken]:
        """Releases the tokens that were held back as the possible start of a marker."""
        if self.found:
            return []
        released, self.held = list(self.held), collections.deque()
        return released
