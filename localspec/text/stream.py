"""Turns generated tokens into text events."""

import codecs
from collections.abc import Sequence

from localspec.backend.tokenizer import Tokenizer
from localspec.events import Reasoning, Text
from localspec.text.prompts import EncodedPrompt
from localspec.text.reasoning import ReasoningSplitter
from localspec.text.stops import StopMatcher


class TextStream:
    """Assembles UTF-8, splits off the reasoning, and ends the answer at a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: EncodedPrompt, stops: Sequence[str]) -> None:
        self._piece = tokenizer.piece
        tags = prompt.tags.opening + prompt.tags.closing if prompt.tags else ""
        self._silent = {s.token for s in tokenizer.specials if s.control and s.spelling not in tags}
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._splitter = ReasoningSplitter(prompt.tags, prompt.thinking)
        self._stops = StopMatcher([*stops, *prompt.stops])
        self.stopped = False

    def feed(self, token: int, source: str) -> list[Text | Reasoning]:
        piece = b"" if token in self._silent else self._piece(token)
        return self._events(*self._splitter.feed(self._utf8.decode(piece)), source)

    def flush(self) -> list[Text | Reasoning]:
        """Releases what was held back, once the reply has ended without a stop string."""
        if self.stopped:
            return []
        events = self._events(*self._splitter.feed(self._utf8.decode(b"", final=True)), "target")
        events += self._events(*self._splitter.flush(), "target")
        held = self._stops.flush()
        return [*events, Text(held)] if held else events

    def _events(self, reasoning: str, answer: str, source: str) -> list[Text | Reasoning]:
        events: list[Text | Reasoning] = [Reasoning(reasoning)] if reasoning else []
        if answer and not self.stopped:
            shown, rest = self._stops.feed(answer)
            self.stopped = rest is not None
            if shown:
                events.append(Text(shown, source))
        return events
