"""Follows a reply, and tells its reasoning, its text and its tool calls apart."""

import re
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from localspec.backend.chat.template import ReplyRules, Run
from localspec.events import InvalidToolCall, Notice, Reasoning, Text, ToolCallPiece
from localspec.text.output.prose import NoRules, ProseParser
from localspec.text.output.reasoning import ReasoningSplitter, ReasoningTags
from localspec.text.tools import validation
from localspec.text.tools.call_format import CallFormat
from localspec.text.tools.call_parser import DELIMITER_TOKEN, CallParser, frame, name_in
from localspec.text.tools.schema import TYPES

Piece = Reasoning | Text | ToolCallPiece | InvalidToolCall | Notice


@dataclass(frozen=True)
class OfferedTools:
    """The tools that a reply may call, and how.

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
    """How to read a reply. `lead` and `markup` are those of `ProseParser`.

    `tags` enclose any reasoning that reaches the parser, and `thinking` says that it is open.
    """

    rules: ReplyRules | NoRules
    lead: Sequence[Run] = ()
    markup: str = ""
    tags: ReasoningTags | None = None
    thinking: bool = False
    tools: OfferedTools | None = None


class ReplyParser:
    """Never fails: what it cannot read becomes text. `ids` are those of the valid calls."""

    def __init__(self, params: ParserParams) -> None:
        self._prose = ProseParser(params.rules, params.lead, params.markup)
        self._finder = _CallFinder(params, params.tools) if params.tools else None
        self._tools = params.tools
        self._reader: CallParser | None = None
        # The id of each call so far, and how much of the last one's arguments has been given.
        self._begun: list[str] = []
        self._first = self._judged = self._given = 0
        self.ids: list[str] = []

    def feed(self, text: str, special: int, source: str) -> list[Piece]:
        if not text:
            return []
        if self._reader:
            return self._read_calls([(text, special)])
        if not self._finder:
            return [*self._prose.feed(text, special, source)]
        return self._divide(*self._finder.feed(text, special), source)

    def finish(self, whole: bool) -> list[Piece]:
        """`whole` says that the model ended the reply itself."""
        pieces: list[Piece] = []
        if self._finder and not self._reader:
            pieces += self._divide(*self._finder.finish(), "target")
        if reader := self._reader:
            reader.finish()
            pieces += self._news(reader, "it is unfinished" if whole else "it was cut short")
            pieces += [Text(reader.rest)] if reader.rest.strip() else []
        return [*pieces, *self._prose.finish(at_call=False)]

    def _divide(self, prose: Sequence[Run], calls: Sequence[Run], source: str) -> list[Piece]:
        pieces: list[Piece] = [p for run in prose for p in self._prose.feed(*run, source)]
        if not (calls and (tools := self._tools)):
            return pieces

        def types_of(name: str, key: str) -> frozenset[str]:
            types = tools.types.get(name, {})
            return types.get(key) or types.get(None) or TYPES

        def fits(name: str, key: str, value: str) -> bool:
            return name not in tools.schemas or validation.fits(key, value, tools.schemas[name])

        self._reader, self._first = CallParser(tools.format, types_of, fits), len(self._begun)
        return [*pieces, *self._prose.finish(at_call=True), *self._read_calls(calls)]

    def _read_calls(self, runs: Sequence[Run]) -> list[Piece]:
        reader = self._reader
        assert reader
        assert self._tools
        token = self._tools.format.syntax.delimiter_token
        reader.feed("".join(DELIMITER_TOKEN if 0 <= token == own else text for text, own in runs))
        pieces = self._news(reader, "")
        if reader.done and reader.rest.strip():
            self._reader = None
            pieces += self.feed(reader.rest, -1, "target")
        return pieces

    def _news(self, reader: CallParser, unfinished: str) -> list[Piece]:
        """`unfinished` is the fault of a call that has not ended, once the reply has."""
        assert self._tools
        pieces: list[Piece] = []
        for index, call in list(enumerate(reader.calls, self._first))[self._judged - self._first :]:
            if new := index == len(self._begun):
                self._begun.append(_new_id())
            id, added = self._begun[index], call.arguments[self._given :]
            pieces += [ToolCallPiece(index, id, call.name, added)] if added or new else []
            self._given = len(call.arguments)
            if not (call.complete or unfinished):
                break
            self._judged, self._given, fault = index + 1, 0, unfinished
            if call.complete:
                fault = validation.fault(call.name, call.arguments, self._tools.schemas)
            if fault:
                pieces.append(InvalidToolCall(index, id, call.name, call.arguments, fault))
            else:
                self.ids.append(id)
        return pieces


class _CallFinder:
    """Holds back what may be the head of a call. Gives the runs before it, and those from it on."""

    def __init__(self, params: ParserParams, tools: OfferedTools) -> None:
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
            offered = name_in(found) in self._tools.schemas
            if self._may_start(held, found.start(), needs_trigger=thinking or not offered):
                return self._at_call(held, found.start())
        begun = self._head.begun.search(held, first)
        count = len(held[: begun.start() if begun else None].rstrip())
        # `TokenParts` takes an event's text for the last such text that was written.
        return self._release(0 if held[:count].strip() in held[count:] else count), []

    def finish(self) -> tuple[list[Run], list[Run]]:
        held = "".join(text for text, _ in self._held)
        begun = self._head.begun.search(held)
        if begun and self._may_start(held, begun.start(), needs_trigger=True):
            return self._at_call(held, begun.start())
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
        """Templates write their own white space before a call. The generic format writes none."""
        keeps = self._format.exact and self._answer_length > len(held) - at
        prose = self._release(at if keeps else len(held[:at].rstrip()))
        calls, self._held = self._held, []
        return prose, calls

    def _release(self, count: int) -> list[Run]:
        """A special token goes whole, or waits."""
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
