"""Continues the longest earlier occurrence of the text's last few tokens."""

import math
from collections import deque
from collections.abc import Sequence

from localspec.backend.interface import KVSequence, shared_length
from localspec.sampling.request import Request
from localspec.spec.proposers.base import Proposer, ProposerState
from localspec.spec.tree import Odds, Path

_SIZES = (10, 4, 2, 1)
_LONGEST_MATCH = 24
_OCCURRENCES, _GUESSES = 6, 3
_KEPT_INDEXES = 4
# Fitted on SmolLM2: the log-odds of a match of one token, and what is added by the logarithm of a
# match's length, by its share of the occurrences, and by the logarithm of their number.
_BASE, _BY_LENGTH, _BY_SHARE, _BY_COUNT = -2.6, 1.15, 1.7, 0.7
# A caller's prediction is made to be right, and starts so much higher.
_PREDICTED = 2.0


class NgramIndex:
    """Where each n-gram of `corpus` occurs, with constant work for each token."""

    def __init__(self) -> None:
        self.corpus: list[int] = []
        # The hash of an n-gram leads to the positions that follow it. Matches are measured on the
        # tokens themselves, so a collision is harmless.
        self._after: dict[int, list[int]] = {}

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for key in self._keys():
                self._after.setdefault(key, []).append(len(self.corpus))
            self.corpus.append(token)

    def truncate(self, length: int) -> None:
        while len(self.corpus) > length:
            self.corpus.pop()
            for key in self._keys():
                self._after[key].pop()
                if not self._after[key]:
                    del self._after[key]

    def continuations(self, text: list[int], path: Path, base: float) -> Odds:
        suffix = [*text[-_LONGEST_MATCH:], *path][-_LONGEST_MATCH:]
        corpus = self.corpus
        matches: dict[int, list[int]] = {}
        for size in _SIZES:
            for at in reversed(self._after.get(hash(tuple(suffix[-size:])), [])[-_OCCURRENCES:]):
                length, most = 0, min(at, len(suffix))
                while length < most and corpus[at - 1 - length] == suffix[-1 - length]:
                    length += 1
                if length:
                    matches.setdefault(corpus[at], []).append(length)
            if matches:
                break
        total = sum(map(len, matches.values()))
        ranked = sorted(matches.items(), key=lambda item: (-max(item[1]), -len(item[1])))
        return {
            token: math.exp(base + _BY_SHARE * len(lengths) / total)
            * max(lengths) ** _BY_LENGTH
            * len(lengths) ** _BY_COUNT
            for token, lengths in ranked[:_GUESSES]
        }

    def _keys(self) -> list[int]:
        tail = tuple(self.corpus[-_SIZES[0] :])
        return [hash(tail[-size:]) for size in _SIZES if size <= len(tail)]


class NgramProposer(Proposer):
    """Keeps the last few indexes, so that a long chat's is not built anew for each turn."""

    name = kind = "lookup"

    def __init__(self) -> None:
        self.idle = deque[NgramIndex](maxlen=_KEPT_INDEXES)

    def follow(self, request: Request, slot: KVSequence) -> ProposerState:
        return _NgramState(self, request.text)

    def index_for(self, text: list[int]) -> NgramIndex:
        for index in reversed(self.idle):
            if 2 * (shared := shared_length(index.corpus, text)) >= len(index.corpus):
                self.idle.remove(index)
                index.truncate(shared)
                return index
        return NgramIndex()


class _NgramState(ProposerState):
    def __init__(self, source: NgramProposer, text: list[int]) -> None:
        self._source, self._text = source, text
        self._index = NgramIndex()

    def advance(self) -> None:
        if not self._index.corpus:
            self._index = self._source.index_for(self._text)
        self._index.extend(self._text[len(self._index.corpus) :])

    def guess(self, path: Path) -> Odds:
        return self._index.continuations(self._text, path, _BASE)

    def close(self) -> None:
        if self._index.corpus:
            self._source.idle.append(self._index)


class PredictionProposer(Proposer):
    """Looks up in a text that the caller expects the reply to resemble."""

    name, kind = "prediction", "lookup"

    def follow(self, request: Request, slot: KVSequence) -> ProposerState | None:
        return _PredictionState(request) if request.prediction else None


class _PredictionState(ProposerState):
    def __init__(self, request: Request) -> None:
        self._text, self._index = request.text, NgramIndex()
        # With the prompt's end in front of it, the prediction's start matches the reply's.
        prompt = request.text[: request.prompt_length]
        self._expected = [*prompt[-_LONGEST_MATCH:], *request.prediction]

    def advance(self) -> None:
        self._index.extend(self._expected[len(self._index.corpus) :])

    def guess(self, path: Path) -> Odds:
        return self._index.continuations(self._text, path, _BASE + _PREDICTED)
