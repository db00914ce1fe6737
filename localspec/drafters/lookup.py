"""Continues the longest earlier occurrence of the text's last few tokens."""

import math
from collections.abc import Sequence

from localspec.decoding.context import shared_length
from localspec.drafters.base import Guess

_SIZES = (10, 4, 2, 1)
_LONGEST_MATCH = 24
_OCCURRENCES = 6


class Lookup:
    """An n-gram index with constant work for each token, kept from one turn to the next."""

    def __init__(self, name: str = "lookup") -> None:
        self.name = name
        self._corpus: list[int] = []
        # The hash of an n-gram leads to the positions that follow it. Matches are measured on the
        # tokens themselves, so a collision is harmless.
        self._after: dict[int, list[int]] = {}
        self._text: list[int] = []
        self._aligned = False

    def begin(self, text: list[int]) -> None:
        self._text, self._aligned = text, False

    def advance(self) -> None:
        if not self._aligned:
            self._truncate(shared_length(self._corpus, self._text))
            self._aligned = True
        self._extend(self._text[len(self._corpus) :])

    def guess(self, path: tuple[int, ...]) -> list[Guess]:
        suffix = [*self._text[-_LONGEST_MATCH:], *path][-_LONGEST_MATCH:]
        corpus = self._corpus
        matches: dict[int, list[int]] = {}
        for size in _SIZES:
            for position in reversed(
                self._after.get(hash(tuple(suffix[-size:])), [])[-_OCCURRENCES:]
            ):
                before = corpus[max(0, position - _LONGEST_MATCH) : position]
                if length := shared_length(before[::-1], suffix[::-1]):
                    matches.setdefault(corpus[position], []).append(length)
            if matches:
                break
        total = sum(map(len, matches.values()))
        ranked = sorted(matches.items(), key=lambda item: (-max(item[1]), -len(item[1])))
        longest = max(ranked[0][1]) if ranked else 0
        return [
            (
                token,
                (
                    1.0,
                    math.log(max(lengths)),
                    len(lengths) / total,
                    math.log(len(lengths)),
                    math.log(max(lengths) / longest),
                ),
            )
            for token, lengths in ranked[:3]
        ]

    def _extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for key in self._keys():
                self._after.setdefault(key, []).append(len(self._corpus))
            self._corpus.append(token)

    def _truncate(self, length: int) -> None:
        if 2 * length < len(self._corpus):
            self._corpus, self._after = [], {}
        while len(self._corpus) > length:
            self._corpus.pop()
            for key in self._keys():
                self._after[key].pop()
                if not self._after[key]:
                    del self._after[key]

    def _keys(self) -> list[int]:
        tail = tuple(self._corpus[-_SIZES[0] :])
        return [hash(tail[-size:]) for size in _SIZES if size <= len(tail)]


class Prediction(Lookup):
    """Looks up in a text that the caller expects the reply to resemble."""

    def __init__(self, prompt: Sequence[int], expected: Sequence[int]) -> None:
        super().__init__("prediction")
        # With the prompt's end in front of it, the prediction's start matches the reply's.
        self._expected = [*prompt[-_LONGEST_MATCH:], *expected]

    def advance(self) -> None:
        self._extend(self._expected[len(self._corpus) :])
