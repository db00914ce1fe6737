"""Splits a reply into reasoning and content with llama.cpp's chat parser, common_chat_parse."""

import itertools
import re
from collections.abc import Sequence

from localspec.backend.chat.template import ParsedReply, ReplyRules, Run
from localspec.backend.interface import shared_length
from localspec.backend.sandbox import SandboxError
from localspec.events import Notice, Reasoning, Text

# Each parse starts from the beginning, so it waits until the reply has grown by this share.
_REPARSE_GROWTH = 1 / 512


class ContentParser:
    """Streams the output of llama.cpp's parser, which takes only the whole reply so far.

    It never fails: what llama.cpp cannot parse, or skips, becomes text. Without `rules` all text
    passes through. `lead` is the end of the prompt, and the words in `markup` belong to the
    template.
    """

    def __init__(self, rules: ReplyRules | None, lead: Sequence[Run], markup: str) -> None:
        self._rules = rules
        self._runs, self._markup = list(lead), markup
        self._sent = self._parse(whole=False) or ParsedReply()
        self._unparsed: list[Run] = []
        self._size = self._waiting = 0

    def feed(self, text: str, special: int, source: str) -> list[Reasoning | Text | Notice]:
        if not self._rules:
            return [Text(text, source)]
        if special == -1 and self._runs and self._runs[-1][1] == -1:
            self._runs[-1] = self._runs[-1][0] + text, -1
        else:
            self._runs.append((text, special))
        self._unparsed.append((text, special))
        self._size += len(text)
        self._waiting += len(text)
        if self._waiting < self._size * _REPARSE_GROWTH:
            return []
        self._waiting = 0
        parsed = self._parse(whole=False)
        return self._new_events(parsed, source) if parsed else self._give_up(source)

    def finish(self, at_call: bool) -> list[Reasoning | Text | Notice]:
        """Gives all that was held back. Text that still comes is passed on as it is."""
        pieces: list[Reasoning | Text | Notice] = []
        for whole in (False,) if at_call else (False, True):
            if parsed := self._parse(whole):
                pieces += self._new_events(parsed, "target")
        plain = "".join(text if special == -1 else " " for text, special in self._unparsed)
        words = re.findall(r"\w+|[^\w\s=]", plain)
        if all(re.search(rf"(?<!\w){re.escape(word)}", self._markup) for word in words):
            self._unparsed = []
        return pieces + self._give_up("target")

    def _parse(self, whole: bool) -> ParsedReply | None:
        try:
            return self._rules.parse(self._runs, whole) if self._rules else None
        except SandboxError:
            return None

    def _new_events(self, parsed: ParsedReply, source: str) -> list[Reasoning | Text | Notice]:
        sent, pieces = self._sent, list[Reasoning | Text | Notice]()
        if reasoning := _added(sent.reasoning, parsed.reasoning):
            pieces.append(Reasoning(reasoning))
        if text := _added(sent.text, parsed.text):
            pieces.append(Text(text, source))
        self._sent = ParsedReply(
            parsed.reasoning if reasoning else sent.reasoning, parsed.text if text else sent.text
        )
        if pieces:
            self._unparsed = []
        return pieces

    def _give_up(self, source: str) -> list[Reasoning | Text | Notice]:
        unparsed, self._unparsed, self._rules = self._unparsed, [], None
        rest = "".join(text for text, _ in itertools.dropwhile(lambda run: run[1] >= 0, unparsed))
        notice = Notice("The reply left the model's own format, so the rest is shown as it is.")
        return [notice, Text(rest, source)] if rest else []


def _added(before: str, after: str) -> str:
    """The new part of `after`, even if the parser has revised the end of `before`."""
    if after.startswith(before):  # The usual case, and far quicker.
        return after[len(before) :]
    return after[shared_length(before, after) :]
