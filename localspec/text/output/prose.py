"""Tells a reply's reasoning from its answer with llama.cpp's parser, where a template has one."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from localspec.backend.chat.template import ParsedReply, ReplyRules, Run
from localspec.backend.interface import shared_length
from localspec.backend.sandbox import SandboxError
from localspec.events import Notice, Reasoning, Text

# Each parse starts from the beginning, so it waits until the reply has grown by this share.
_GROWTH = 1 / 512


@dataclass(frozen=True)
class NoRules:
    """Stands for the rules of a template whose replies are plain text."""

    closings: Sequence[str] = ()


class ProseParser:
    """Never fails: what llama.cpp cannot read, or passes over, becomes text.

    `lead` is the end of the prompt. The words in `markup` belong to the template.
    """

    def __init__(self, rules: ReplyRules | NoRules, lead: Sequence[Run], markup: str) -> None:
        self._rules = rules if isinstance(rules, ReplyRules) else None
        self._runs, self._markup = list(lead), markup
        self._shown = self._parse(whole=False) or ParsedReply()
        self._unread: list[Run] = []
        self._size = self._waiting = 0

    def feed(self, text: str, special: int, source: str) -> list[Reasoning | Text | Notice]:
        if not self._rules:
            return [Text(text, source)]
        if special == -1 and self._runs and self._runs[-1][1] == -1:
            self._runs[-1] = self._runs[-1][0] + text, -1
        else:
            self._runs.append((text, special))
        self._unread.append((text, special))
        self._size += len(text)
        self._waiting += len(text)
        if self._waiting < self._size * _GROWTH:
            return []
        self._waiting = 0
        parsed = self._parse(whole=False)
        return self._news(parsed, source) if parsed else self._give_up(source)

    def finish(self, at_call: bool) -> list[Reasoning | Text | Notice]:
        """Gives all that was held back. Text that still comes is passed on as it is."""
        pieces: list[Reasoning | Text | Notice] = []
        for whole in (False,) if at_call else (False, True):
            pieces += self._news(parsed, "target") if (parsed := self._parse(whole)) else ()
        plain = "".join(text if special == -1 else " " for text, special in self._unread)
        words = re.findall(r"\w+|[^\w\s=]", plain)
        if all(re.search(rf"(?<!\w){re.escape(word)}", self._markup) for word in words):
            self._unread = []
        return pieces + self._give_up("target")

    def _parse(self, whole: bool) -> ParsedReply | None:
        try:
            return self._rules.parse(self._runs, whole) if self._rules else None
        except SandboxError:
            return None

    def _news(self, parsed: ParsedReply, source: str) -> list[Reasoning | Text | Notice]:
        shown, pieces = self._shown, list[Reasoning | Text | Notice]()
        if reasoning := _added(shown.reasoning, parsed.reasoning):
            pieces.append(Reasoning(reasoning))
        if text := _added(shown.text, parsed.text):
            pieces.append(Text(text, source))
        self._shown = ParsedReply(
            parsed.reasoning if reasoning else shown.reasoning, parsed.text if text else shown.text
        )
        if pieces:
            self._unread = []
        return pieces

    def _give_up(self, source: str) -> list[Reasoning | Text | Notice]:
        unread, self._unread, self._rules = self._unread, [], None
        rest = "".join(text for text, _ in itertools.dropwhile(lambda run: run[1] >= 0, unread))
        notice = Notice("The reply left the model's own format, so the rest is shown as it is.")
        return [notice, Text(rest, source)] if rest else []


def _added(before: str, after: str) -> str:
    """What is new in `after`, also where the parser has revised what it gave."""
    if after.startswith(before):
        return after[len(before) :]
    return after[shared_length(before, after) :]
