"""Finds a marker in text that arrives in pieces, without letting any part of it through."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._held = ""
        self.found: str | None = None

    def feed(self, piece: str) -> tuple[str, str | None]:
        """The text that is now safe to show, and what follows the marker if one has ended."""
        text, self._held = self._held + piece, ""
        if found := [(text.index(marker), marker) for marker in self._markers if marker in text]:
            start, self.found = min(found)
            return text[:start], text[start + len(self.found) :]
        for start in range(len(text) if self._markers else 0):
            if any(marker.startswith(text[start:]) for marker in self._markers):
                text, self._held = text[:start], text[start:]
                break
        return text, None

    def flush(self) -> str:
        """What was held back as the possible start of a marker."""
        held, self._held = self._held, ""
        return held
