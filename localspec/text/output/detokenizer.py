"""Turns generated tokens, one at a time, into events of text, reasoning and tool calls."""

import codecs
from collections.abc import Iterable, Iterator, Sequence

from localspec.backend.model.tokenizer import Tokenizer
from localspec.events import InvalidToolCall, Reasoning, Text, ToolCallPiece
from localspec.text.output.encoded import EncodedPrompt
from localspec.text.output.parser import Piece, ReplyParser
from localspec.text.output.reasoning import ReasoningSplitter
from localspec.text.output.stops import DecodedToken, StopMatcher, TokenStopMatcher
from localspec.text.output.token_parts import TokenParts


class IncrementalDetokenizer:
    """The chain of stages from one reply's tokens to its events.

    In order: UTF-8 decoding, stop strings that contain a control token, reasoning tags, the
    template's own stops, the parser of channels and calls, and last the request's other stop
    strings, which therefore see only the answer. With `track_parts`, `parts` tells which part of
    the reply each token went to.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: EncodedPrompt,
        stops: Sequence[str],
        skip_special_tokens: bool = True,
        track_parts: bool = False,
    ) -> None:
        self._piece = tokenizer.piece
        self._spellings = {special.token: special.spelling for special in tokenizer.specials}
        controls = {special.token for special in tokenizer.specials if special.control}
        self._skipped = controls - prompt.preserved if skip_special_tokens else set()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        tags = None if prompt.parsed_closings else prompt.tags
        self._splitter = ReasoningSplitter(
            tags, bool(tags) and prompt.thinking, prompt.continues_reasoning
        )
        self._parser = ReplyParser(prompt.parser_params) if prompt.parser_params else None
        self._template_stops, self._stops = StopMatcher(prompt.stops), StopMatcher(stops)
        markup = [self._spellings[token] for token in controls | prompt.preserved] if stops else []
        spelling = [stop for stop in stops if any(m in stop and m.strip() for m in markup)]
        self._token_stops = TokenStopMatcher(spelling) if spelling else None
        self._calls_begun = 0
        closing = prompt.tags.closing if prompt.tags else ""
        self.parts = TokenParts(closing) if track_parts else None

    @property
    def stop(self) -> str | None:
        """The request's stop string that has come, if one has."""
        return self._stops.found or self._token_stop

    @property
    def stopped(self) -> bool:
        return bool(self.stop or self._template_stops.found)

    @property
    def called(self) -> bool:
        return bool(self._parser and self._parser.ids)

    @property
    def _token_stop(self) -> str | None:
        return self._token_stops.found if self._token_stops else None

    def feed(self, token: int, source: str) -> list[Piece]:
        skipped = token in self._skipped
        if self.parts:
            self.parts.add(self._piece(token), skipped)
        text = self._spellings[token] if skipped else self._utf8.decode(self._piece(token))
        decoded = DecodedToken(text, token, source)
        safe = self._token_stops.feed(decoded) if self._token_stops else [decoded]
        return self._track(self._apply_stops(self._split_reasoning(safe)))

    def flush(self, whole: bool) -> list[Piece]:
        """Releases what was held back. `whole` says that the model ended the reply itself."""
        if self.parts:
            self.parts.end()
        pieces = self._track(self._apply_stops(self._drain(whole and not self._token_stop)))
        held = self._stops.flush()
        return pieces + self._track([Text(held)] if held else [])

    def _split_reasoning(self, tokens: Iterable[DecodedToken]) -> Iterator[Piece]:
        for text, token, source in tokens:
            if token not in self._skipped:
                yield from self._after_split(*self._splitter.feed(text), source, token)

    def _drain(self, whole: bool) -> Iterator[Piece]:
        yield from self._split_reasoning(self._token_stops.flush() if self._token_stops else ())
        if not self._token_stop:
            yield from self._after_split(*self._splitter.feed(self._utf8.decode(b"", final=True)))
        yield from self._after_split(*self._splitter.flush())
        yield from self._parse(self._template_stops.flush())
        if self._parser:
            yield from self._parser.finish(whole)

    def _after_split(
        self, reasoning: str, answer: str, source: str = "target", token: int = -1
    ) -> Iterator[Piece]:
        if reasoning:
            yield Reasoning(reasoning)
        if answer and not self._template_stops.found:
            yield from self._parse(self._template_stops.feed(answer)[0], source, token)

    def _parse(self, text: str, source: str = "target", token: int = -1) -> list[Piece]:
        if not self._parser:
            return [Text(text, source)]
        spelling = self._spellings.get(token)
        if not (spelling and text.endswith(spelling)):
            return self._parser.feed(text, -1, source)
        before = self._parser.feed(text.removesuffix(spelling), -1, source)
        return before + self._parser.feed(spelling, token, source)

    def _apply_stops(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Drops everything after a stop string, except the rest of a call that began before it."""
        for piece in pieces:
            if isinstance(piece, ToolCallPiece | InvalidToolCall):
                if not self._stops.found:
                    self._calls_begun = max(self._calls_begun, piece.index + 1)
                if piece.index < self._calls_begun:
                    yield piece
            elif self._stops.found:
                continue
            elif not isinstance(piece, Text):
                yield piece
            elif shown := self._stops.feed(piece.text)[0]:
                yield Text(shown, piece.source)

    def _track(self, pieces: Iterable[Piece]) -> list[Piece]:
        """Tells `parts` of each piece, and how much later text the stop matchers are holding."""
        if not self.parts:
            return list(pieces)
        placed = []
        for piece in pieces:
            held = self._token_stops.held if self._token_stops else ()
            withheld = sum(len(each.text) for each in held if each.token not in self._skipped)
            if isinstance(piece, Text):
                withheld += self._stops.withheld + self._template_stops.withheld
            self.parts.place(piece, withheld)
            placed.append(piece)
        return placed
