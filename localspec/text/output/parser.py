"""Parses a reply as it streams, into reasoning, text and tool calls."""

import re
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from localspec.backend.chat.template import ReplyRules, Run
from localspec.events import InvalidToolCall, Notice, Reasoning, Text, ToolCallPiece
from localspec.text.output.content_parser import ContentParser
from localspec.text.output.reasoning import ReasoningSplitter, ReasoningTags
from localspec.text.tools import validation
from localspec.text.tools.call_format import CallFormat
from localspec.text.tools.call_parser import DELIMITER_TOKEN, CallParser, frame, name_in
from localspec.text.tools.schema import TYPES

Piece = Reasoning | Text | ToolCallPiece | InvalidToolCall | Notice


@dataclass(frozen=True)
class CallParams:
    """The settings for parsing a reply's tool calls.

    `schemas` has the JSON of each tool's parameters, and `types` is that of `CallGrammar`. With
    `at_start`, calls come in place of an answer. `ends_reasoning` lets one begin in the reasoning.
    """

    format: CallFormat
    schemas: Mapping[str, str]
    types: Mapping[str, Mapping[str | None, frozenset[str]]]
    at_start: bool = False
    ends_reasoning: bool = False


@dataclass(frozen=True)
class ParserParams:
    """The settings of a `ReplyParser`. `rules`, `lead` and `markup` are for its `ContentParser`.

    `tags` enclose any reasoning that reaches the parser, and `thinking` says that it is open.
    """

    rules: ReplyRules | None = None
    lead: Sequence[Run] = ()
    markup: str = ""
    tags: ReasoningTags | None = None
    thinking: bool = False
    tools: CallParams | None = None


class ReplyParser:
    """Sends a reply's calls to a `CallParser`, and the text around them to a `ContentParser`.

    It never fails: what it cannot parse becomes text. `ids` are those of the valid calls.
    """

    def __init__(self, params: ParserParams) -> None:
        self._content = ContentParser(params.rules, params.lead, params.markup)
        self._call_finder = _CallFinder(params, params.tools) if params.tools else None
        self._tools = params.tools
        self._call_parser: CallParser | None = None
        self._all_ids: list[str] = []
        # The index of the call parser's first call, the calls that have been validated, and the
        # characters of the next call's arguments that have gone out in events.
        self._first_index = self._num_checked = self._num_sent = 0
        self.ids: list[str] = []

    def feed(self, text: str, special: int, source: str) -> list[Piece]:
        if not text:
            return []
        if self._call_parser:
            return self._parse_calls([(text, special)])
        if not self._call_finder:
            return [*self._content.feed(text, special, source)]
        return self._dispatch(*self._call_finder.feed(text, special), source)

    def finish(self, whole: bool) -> list[Piece]:
        """`whole` says that the model ended the reply itself."""
        pieces: list[Piece] = []
        if self._call_finder and not self._call_parser:
            pieces += self._dispatch(*self._call_finder.finish(), "target")
        if parser := self._call_parser:
            parser.finish()
            pieces += self._call_events(parser, "it is unfinished" if whole else "it was cut short")
            pieces += [Text(parser.rest)] if parser.rest.strip() else []
        return [*pieces, *self._content.finish(at_call=False)]

    def _dispatch(self, content: Sequence[Run], calls: Sequence[Run], source: str) -> list[Piece]:
        pieces: list[Piece] = [p for run in content for p in self._content.feed(*run, source)]
        if not (calls and (tools := self._tools)):
            return pieces

        def types_of(name: str, key: str) -> frozenset[str]:
            types = tools.types.get(name, {})
            return types.get(key) or types.get(None) or TYPES

        def fits(name: str, key: str, value: str) -> bool:
            return name not in tools.schemas or validation.fits(key, value, tools.schemas[name])

        self._call_parser, self._first_index = (
            CallParser(tools.format, types_of, fits),
            len(self._all_ids),
        )
        return [*pieces, *self._content.finish(at_call=True), *self._parse_calls(calls)]

    def _parse_calls(self, runs: Sequence[Run]) -> list[Piece]:
        parser = self._call_parser
        assert parser
        assert self._tools
        token = self._tools.format.syntax.delimiter_token
        parser.feed("".join(DELIMITER_TOKEN if 0 <= token == own else text for text, own in runs))
        pieces = self._call_events(parser, "")
        if parser.done and parser.rest.strip():
            self._call_parser = None
            pieces += self.feed(parser.rest, -1, "target")
        return pieces

    def _call_events(self, parser: CallParser, unfinished: str) -> list[Piece]:
        """The calls' new events. `unfinished` is why an open call is invalid at the end."""
        assert self._tools
        pieces: list[Piece] = []
        for index in range(self._num_checked, self._first_index + len(parser.calls)):
            call = parser.calls[index - self._first_index]
            if new := index == len(self._all_ids):
                self._all_ids.append(_new_id())
            id, added = self._all_ids[index], call.arguments[self._num_sent :]
            if added or new:
                pieces.append(ToolCallPiece(index, id, call.name, added))
            self._num_sent = len(call.arguments)
            if not (call.complete or unfinished):
                break
            self._num_checked, self._num_sent, fault = index + 1, 0, unfinished
            if call.complete:
                fault = validation.fault(call.name, call.arguments, self._tools.schemas)
            if fault:
                pieces.append(InvalidToolCall(index, id, call.name, call.arguments, fault))
            else:
                self.ids.append(id)
        return pieces


class _CallFinder:
    """Finds where the first call begins, and holds back text that may turn out to be its head.

    `feed` and `finish` return the runs of text before the call, and those from its head on.
    """

    def __init__(self, params: ParserParams, tools: CallParams) -> None:
        self._tools, self._format = tools, tools.format
        self._head = frame(*tools.format.heads)
        self._trigger = frame(*tools.format.triggers) if tools.format.triggers else None
        self._splitter = ReasoningSplitter(params.tags, params.thinking)
        self._held: list[Run] = []
        # The end of the text before what is held, and how long the answer is with what is held.
        self._before, self._answer_length = "", 0

    def feed(self, text: str, special: int) -> tuple[list[Run], list[Run]]:
        thinking = self._splitter.thinking
        answer = self._splitter.feed(text)[1]
        self._answer_length += len(answer if self._answer_length else answer.lstrip())
        if special == -1 and self._held and self._held[-1][1] == -1:
            text = self._held.pop()[0] + text
        self._held.append((text, special))
        held = "".join(text for text, _ in self._held)
        if thinking and not (self._tools.ends_reasoning or answer):
            return self._release(len(held)), []
        # A token that closes the reasoning may go on into the answer.
        first = 0 if self._tools.ends_reasoning or not thinking else max(len(held) - len(answer), 0)
        for found in self._head.whole.finditer(held, first):
            is_known_tool = name_in(found) in self._tools.schemas
            if self._may_start(held, found.start(), needs_trigger=thinking or not is_known_tool):
                return self._at_call(held, found.start())
        partial = self._head.partial.search(held, first)
        count = len(held[: partial.start() if partial else None].rstrip())
        # `TokenParts` matches an event to the last equal text, so wait while a copy is held.
        return self._release(0 if held[:count].strip() in held[count:] else count), []

    def finish(self) -> tuple[list[Run], list[Run]]:
        held = "".join(text for text, _ in self._held)
        partial = self._head.partial.search(held)
        if partial and self._may_start(held, partial.start(), needs_trigger=True):
            return self._at_call(held, partial.start())
        return self._release(len(held)), []

    def _may_start(self, held: str, at: int, needs_trigger: bool) -> bool:
        format, before = self._format, (self._before + held[:at]).rstrip()
        if self._tools.at_start and not format.anchor and self._answer_length > len(held) - at:
            return False
        if format.anchor and before and not before.endswith(format.anchor):
            return False
        if not (self._trigger and self._trigger.whole.match(held, at)):
            return not needs_trigger
        # A special token's spelling in ordinary tokens is text, unless a grammar chose them.
        return self._tools.at_start or format.trigger_token in (-1, self._run_at(at)[1])

    def _run_at(self, at: int) -> Run:
        for run in self._held:
            if (at := at - len(run[0])) < 0:
                return run
        return "", -1

    def _at_call(self, held: str, at: int) -> tuple[list[Run], list[Run]]:
        """Splits the held text at a call. Only the generic format keeps white space before it."""
        keeps = self._format.exact and self._answer_length > len(held) - at
        content = self._release(at if keeps else len(held[:at].rstrip()))
        calls, self._held = self._held, []
        return content, calls

    def _release(self, count: int) -> list[Run]:
        """Releases the first `count` held characters, but never part of a special token."""
        released = []
        while self._held and count >= len(self._held[0][0]):
            released.append(self._held.pop(0))
            count -= len(released[-1][0])
        if count and self._held[0][1] == -1:
            text = self._held[0][0]
            released.append((text[:count], -1))
            self._held[0] = text[count:], -1
        self._before = re.sub(r"\s+\Z", " ", self._before + "".join(t for t, _ in released))[-100:]
        return released


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
