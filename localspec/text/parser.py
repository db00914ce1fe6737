"""Follows a reply with llama.cpp's parser, which tells reasoning, text and calls apart."""

import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from localspec.backend.chat.template import Parsed, Rules, Run
from localspec.backend.guarded import Failure
from localspec.events import InvalidToolCall, Notice, Reasoning, Text, ToolCallPiece
from localspec.text import validity

Piece = Reasoning | Text | ToolCallPiece | InvalidToolCall | Notice
# Each parse starts from the beginning, so it waits until the reply has grown by this share.
_GROWTH, _GROWTH_IN_CALLS = 1 / 512, 1 / 16


@dataclass(frozen=True)
class Reading:
    """`lead` is the end of the prompt. `schemas` has the JSON of each tool's parameters."""

    rules: Rules
    lead: Sequence[Run]
    schemas: Mapping[str, str]


class Parser:
    """Never fails: what it cannot read becomes text."""

    def __init__(self, reading: Reading) -> None:
        self._rules, self._runs = reading.rules, list(reading.lead)
        self._schemas = reading.schemas
        self._shown = self._parse(whole=False) or Parsed()
        self._unread: list[str] = []
        self._size = self._waiting = 0
        self._broken = False
        self._begun: list[str] = []
        self.ids: list[str] = []

    def feed(self, text: str, special: int, source: str) -> list[Piece]:
        if not text:
            return []
        if self._broken:
            return [Text(text, source)]
        if special == -1 and self._runs and self._runs[-1][1] == -1:
            self._runs[-1] = self._runs[-1][0] + text, -1
        else:
            self._runs.append((text, special))
        self._unread.append(text)
        self._size += len(text)
        self._waiting += len(text)
        if self._waiting < self._size * (_GROWTH_IN_CALLS if self._begun else _GROWTH):
            return []
        self._waiting = 0
        return self._news(self._parse(whole=False), source)

    def finish(self, whole: bool) -> list[Piece]:
        """`whole` says that the model ended the reply itself."""
        pieces = [] if self._broken else self._rest(whole)
        return pieces + self._verdict(self._shown.calls)

    def _verdict(self, calls: Sequence[tuple[str, str]]) -> list[Piece]:
        """Checks the last of the calls, which is finished."""
        if not calls:
            return []
        name, arguments = calls[-1]
        if fault := validity.fault(name, arguments, self._schemas):
            return [InvalidToolCall(len(calls) - 1, self._begun[-1], name, arguments, fault)]
        self.ids.append(self._begun[-1])
        return []

    def _rest(self, whole: bool) -> list[Piece]:
        pieces = self._news(self._parse(whole=False), "target")
        # Reading a cut call as whole could close its brackets, and so make it look valid.
        if not self._broken and (whole or not self._begun):
            parsed = self._parse(whole=True)
            if parsed and whole:
                calls = [(name, arguments or "{}") for name, arguments in parsed.calls]
                parsed = Parsed(parsed.reasoning, parsed.text, calls)
            if parsed or whole:
                pieces += self._news(parsed, "target")
        return pieces

    def _parse(self, whole: bool) -> Parsed | None:
        try:
            return self._rules.parse(self._runs, whole)
        except Failure:
            return None

    def _news(self, parsed: Parsed | None, source: str) -> list[Piece]:
        if parsed is None:
            self._broken = True
            rest = "".join(self._unread)
            notice = Notice("The reply left the model's own format, so the rest is shown as it is.")
            return [notice, Text(rest, source)] if rest.strip() else []
        shown, pieces = self._shown, list[Piece]()
        if reasoning := _added(shown.reasoning, parsed.reasoning):
            pieces.append(Reasoning(reasoning))
        if text := _added(shown.text, parsed.text):
            pieces.append(Text(text, source))
        calls = list(shown.calls)
        for index, (name, arguments) in enumerate(parsed.calls):
            # A name may still grow while the arguments are no more than their bracket.
            if index == len(calls) and len(arguments) > 1:
                pieces += self._verdict(calls)
                calls.append((name, ""))
                self._begun.append(_new_id())
            if index < len(calls) and (added := _added(calls[index][1], arguments)):
                calls[index] = calls[index][0], arguments
                pieces.append(ToolCallPiece(index, self._begun[index], calls[index][0], added))
        self._shown = Parsed(shown.reasoning + reasoning, shown.text + text, calls)
        if pieces:
            self._unread = []
        return pieces


def _added(before: str, after: str) -> str:
    return after[len(before) :] if after.startswith(before) else ""


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
