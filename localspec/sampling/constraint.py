"""Decides where in a reply its grammar holds."""

import bisect
import collections
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.backend.grammar.definition import Grammar
from localspec.backend.grammar.matcher import GrammarMatcher
from localspec.backend.interface import Ids
from localspec.backend.model.tokenizer import Tokenizer
from localspec.options import RequestOptions
from localspec.sampling import schema
from localspec.sampling.processor import Constraint
from localspec.text.output.encoded import EncodedPrompt
from localspec.text.output.reasoning import ReasoningTags
from localspec.text.tools.json_schema import as_json

# No trigger matches more bytes.
_LONGEST_TRIGGER = 512
_MOST_BREAKS = 2


def constraint_for(
    options: RequestOptions, tokenizer: Tokenizer, prompt: EncodedPrompt
) -> Constraint | None:
    """The prompt's own grammar, that of the options, or a choice between the two."""
    grammar, answer = prompt.grammar, None
    if grammar is None or prompt.answer_opening is not None:
        answer = _of_options(options, tokenizer)
    if grammar and (grammar.trigger_tokens or grammar.trigger_patterns):
        answer = Triggered(grammar, tokenizer)
    elif grammar and answer:
        opening = prompt.answer_opening or ()
        breaks = _MOST_BREAKS if prompt.tags and not opening else 0
        answer = CallOrAnswer(
            GrammarMatcher(grammar, tokenizer), answer, opening, breaks, tokenizer
        )
    elif grammar:
        answer = GrammarMatcher(grammar, tokenizer)
    if not (answer and prompt.tags):
        return answer
    call_opening = grammar.ends_reasoning if grammar else ""
    return AfterReasoning(answer, tokenizer, prompt.tags, prompt.thinking, call_opening)


def _of_options(options: RequestOptions, tokenizer: Tokenizer) -> Constraint | None:
    if options["grammar"] is not None:
        return GrammarMatcher(Grammar(options["grammar"]), tokenizer)
    if options["json_schema"] is not None:
        return schema.matcher(Grammar(as_json(options["json_schema"]), "schema"), tokenizer)
    return None


class CallOrAnswer:
    """Allows `calls`, or the tokens of `opening` and then `answer`, until the reply has chosen.

    Up to `breaks` tokens of line breaks may come first. A model writes them after its reasoning,
    and they must not make its choice.
    """

    free = False

    def __init__(
        self,
        calls: Constraint,
        answer: Constraint,
        opening: Sequence[int],
        breaks: int,
        tokenizer: Tokenizer,
    ) -> None:
        self._calls: Constraint | None = calls
        self._answer: Constraint | None = answer
        self._opening, self._breaks, self._size = list(opening), breaks, tokenizer.size
        encoded = (tokenizer.encode(text) for text in ("\n", "\n\n"))
        self._line_breaks = [
            t for each in encoded for t in each if not tokenizer.piece(t).strip(b"\n")
        ]

    def allows(self, ids: Ids | None) -> NDArray[np.bool_]:
        tested = np.arange(self._size) if ids is None else ids
        allowed = self._answer_allows(tested) | np.isin(
            tested, self._line_breaks if self._breaks else []
        )
        return allowed | self._calls.allows(ids) if self._calls else allowed

    def accept(self, token: int) -> None:
        one = np.array([token])
        answers = self._answer_allows(one)[0]
        if self._breaks and token in self._line_breaks and not answers:
            self._breaks -= 1
            return
        self._breaks = 0
        if self._calls and self._calls.allows(one)[0]:
            self._calls.accept(token)
        else:
            self._calls = None
        if not (self._answer and answers):
            self._answer = None
        elif self._opening:
            del self._opening[0]
        else:
            self._answer.accept(token)

    def _answer_allows(self, ids: Ids) -> NDArray[np.bool_]:
        if self._answer and not self._opening:
            return self._answer.allows(ids)
        return np.isin(ids, self._opening[:1] if self._answer else [])


class Triggered:
    """Free until a trigger comes. The grammar then begins with the trigger's own text."""

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer) -> None:
        self._grammar, self._tokenizer = grammar, tokenizer
        self._patterns = [re.compile(pattern.encode()) for pattern in grammar.trigger_patterns]
        self._matcher = GrammarMatcher(grammar, tokenizer)
        self._text, self._tokens, self._starts = bytearray(), list[int](), list[int]()
        self._searched = 0
        self.free = True

    def allows(self, ids: Ids | None) -> NDArray[np.bool_]:
        return _all(ids, self._tokenizer) if self.free else self._matcher.allows(ids)

    def accept(self, token: int) -> None:
        if not self.free:
            self._matcher.accept(token)
            return
        self._tokens.append(token)
        self._starts.append(len(self._text))
        self._text += self._tokenizer.piece(token)
        start = self._starts[-1] if token in self._grammar.trigger_tokens else self._search()
        if start is not None:
            self._begin(start)

    def _search(self) -> int | None:
        first = max(self._searched, len(self._text) - _LONGEST_TRIGGER)
        for pattern in self._patterns:
            if match := pattern.search(self._text, first):
                groups = (n for n in range(1, pattern.groups + 1) if match[n])
                return match.start(next(groups, 0))
        return None

    def _begin(self, start: int) -> None:
        """A trigger's last token may run on into what is no call. It then stays text."""
        first = bisect.bisect_right(self._starts, start) - 1
        while first and 0x80 <= self._text[self._starts[first]] < 0xC0:  # Inside a character.
            first -= 1
        lead = self._text[self._starts[first] : start].decode(errors="replace")
        matcher = GrammarMatcher(self._grammar, self._tokenizer, lead) if lead else self._matcher
        for token in self._tokens[first:]:
            if not matcher.allows(np.array([token]))[0]:
                self._matcher, self._searched = (
                    GrammarMatcher(self._grammar, self._tokenizer),
                    start + 1,
                )
                return
            matcher.accept(token)
        self._matcher, self.free = matcher, False


class AfterReasoning:
    """Keeps `answer` out of the reasoning, which the prompt has opened or the reply may open.

    The text `call_opening` ends the reasoning too, and is the start of the answer.
    """

    def __init__(
        self,
        answer: Constraint,
        tokenizer: Tokenizer,
        tags: ReasoningTags,
        thinking: bool,
        call_opening: str,
    ) -> None:
        opening, self._call_opening = tags.opening, call_opening.encode()
        self._recent = collections.deque[int](maxlen=len(self._call_opening))
        self._answer, self._tokenizer, self._thinking = answer, tokenizer, thinking
        self._opening, self._closing = opening.encode(), tags.closing.encode()
        self._call_token = next(
            (s.token for s in tokenizer.specials if s.spelling == call_opening), None
        )
        self._thought = b""
        # The reply so far, for as long as it could be the start of the opening tag.
        self._start: bytes | None = None if thinking or not opening else b""
        # Where the answer is not free, the tag can be told from it only by a token of its own.
        firsts = [s for s in tokenizer.specials if s.spelling and opening.startswith(s.spelling)]
        self._tag = list[int]()
        if firsts and not (thinking or answer.free):
            self._tag = [firsts[0].token, *tokenizer.encode(opening[len(firsts[0].spelling) :])]

    @property
    def free(self) -> bool:
        return self._answer.free

    def allows(self, ids: Ids | None) -> NDArray[np.bool_]:
        if self.free:
            return _all(ids, self._tokenizer)
        tested = np.arange(self._tokenizer.size) if ids is None else ids
        if self._thinking:
            return ~np.isin(tested, [*self._tokenizer.end_tokens, *self._overshooting(tested)])
        if not self._tag:
            return self._answer.allows(ids)
        opens: NDArray[np.bool_] = tested == self._tag[0]
        return opens if self._start else opens | self._answer.allows(ids)

    def accept(self, token: int) -> None:
        piece = self._tokenizer.piece(token)
        if self._thinking:
            self._thought = self._thought[-len(self._closing) :] + piece
            self._thinking = self._closing not in self._thought
            if self._thinking and self._call_opening:
                self._look_for_call(token)
            return
        in_tag = self._tag[:1] == [token]
        self._tag = self._tag[1:] if in_tag else []
        if self._start is not None and (in_tag or self.free):
            start = (self._start + piece).lstrip()
            self._thinking = start.startswith(self._opening)
            self._start = start if self._opening.startswith(start) and not self._thinking else None
        if not in_tag:
            self._answer.accept(token)

    def _look_for_call(self, token: int) -> None:
        """Hands `answer` the fewest recent tokens that hold the opening of a call, if any do."""
        self._recent.append(token)
        tokens = list(self._recent)
        for first in reversed(range(len(tokens))):
            if self._call_opening in b"".join(map(self._tokenizer.piece, tokens[first:])):
                break
        else:
            return
        self._recent.clear()
        # Where a special token opens a call, its spelling in other tokens is text.
        if self._call_token in (None, token):
            self._thinking = False
            for each in tokens[first:]:
                self._answer.accept(each)

    def _overshooting(self, ids: Ids) -> list[int]:
        """Tokens that would end a half-written closing tag and run on into the answer."""
        closing = self._closing
        written = [n for n in range(2, len(closing)) if self._thought.endswith(closing[:n])]
        if not written:
            return []
        rest = closing[written[-1] :]
        pieces = ((token, self._tokenizer.piece(token)) for token in ids.tolist())
        return [t for t, p in pieces if p.startswith(rest) and p[len(rest) :].strip(b"\n")]


def _all(ids: Ids | None, tokenizer: Tokenizer) -> NDArray[np.bool_]:
    return np.ones(tokenizer.size if ids is None else len(ids), bool)
