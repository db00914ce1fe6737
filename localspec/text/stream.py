"""Turns generated tokens into events of text, reasoning and calls."""

import codecs
from collections.abc import Iterable, Iterator, Sequence

from localspec.backend.tokenizer import Tokenizer
from localspec.events import Reasoning, Text
from localspec.text.encoded import EncodedPrompt
from localspec.text.parser import Parser, Piece
from localspec.text.reasoning import ReasoningSplitter
from localspec.text.stops import StopMatcher


class TextStream:
    """Assembles UTF-8, splits off reasoning and calls, and ends the answer at a stop string.

    The prompt's own stops end the model's turn. The request's are looked for only in the answer.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: EncodedPrompt, stops: Sequence[str]) -> None:
        self._piece = tokenizer.piece
        self._spellings = {special.token: special.spelling for special in tokenizer.specials}
        self._silent = {s.token for s in tokenizer.specials if s.control} - prompt.preserved
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        tags = None if prompt.reading and prompt.reading.rules.closings else prompt.tags
        self._splitter = ReasoningSplitter(tags, bool(tags) and prompt.thinking)
        self._parser = Parser(prompt.reading) if prompt.reading else None
        self._turn, self._stops = StopMatcher(prompt.stops), StopMatcher(stops)

    @property
    def stop(self) -> str | None:
        """The request's stop string that has come, if one has."""
        return self._stops.found

    @property
    def stopped(self) -> bool:
        return bool(self._stops.found or self._turn.found)

    @property
    def called(self) -> bool:
        return bool(self._parser and self._parser.ids)

    def feed(self, token: int, source: str) -> list[Piece]:
        piece = self._utf8.decode(b"" if token in self._silent else self._piece(token))
        return list(self._cut(self._read(*self._splitter.feed(piece), source, token)))

    def flush(self, whole: bool) -> list[Piece]:
        """Releases what was held back. `whole` says that the model ended the reply itself."""
        pieces = list(self._cut(self._rest(whole)))
        held = self._stops.flush()
        return [*pieces, Text(held)] if held else pieces

    def _rest(self, whole: bool) -> Iterator[Piece]:
        yield from self._read(*self._splitter.feed(self._utf8.decode(b"", final=True)))
        yield from self._read(*self._splitter.flush())
        yield from self._parse(self._turn.flush())
        if self._parser:
            yield from self._parser.finish(whole)

    def _read(
        self, reasoning: str, answer: str, source: str = "target", token: int = -1
    ) -> Iterator[Piece]:
        if reasoning:
            yield Reasoning(reasoning)
        if answer and not self._turn.found:
            yield from self._parse(self._turn.feed(answer)[0], source, token)

    def _parse(self, text: str, source: str = "target", token: int = -1) -> list[Piece]:
        if not self._parser:
            return [Text(text, source)]
        spelling = self._spellings.get(token)
        if not (spelling and text.endswith(spelling)):
            return self._parser.feed(text, -1, source)
        before = self._parser.feed(text.removesuffix(spelling), -1, source)
        return before + self._parser.feed(spelling, token, source)

    def _cut(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            if self._stops.found:
                return
            if not isinstance(piece, Text):
                yield piece
            elif shown := self._stops.feed(piece.text)[0]:
                yield Text(shown, piece.source)
