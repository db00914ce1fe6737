"""Adapts a user's drafter to the tree."""

import itertools
import operator

from localspec.backend.interface import MAX_ROWS, KVSequence
from localspec.errors import DecodeError
from localspec.sampling.request import Request
from localspec.spec.proposers.base import Proposer, ProposerState
from localspec.spec.proposers.protocol import Drafter
from localspec.spec.tree import Odds, Path

_UNSTATED_CONFIDENCE = 0.7


class UserProposer(Proposer):
    kind = "custom"

    def __init__(self, drafter: Drafter, vocabulary_size: int) -> None:
        self.name = type(drafter).__name__
        self._drafter = drafter
        self._vocabulary_size = vocabulary_size

    def follow(self, request: Request, slot: KVSequence) -> ProposerState:
        return _UserState(self, request.text)

    def propose(self, text: list[int]) -> list[tuple[int, float]]:
        proposed = itertools.islice(self._drafter.propose(tuple(text), MAX_ROWS), MAX_ROWS)
        return [self._checked(guess) for guess in proposed]

    def _checked(self, guess: int | tuple[int, float]) -> tuple[int, float]:
        try:
            token, confidence = guess if isinstance(guess, tuple) else (guess, _UNSTATED_CONFIDENCE)
            if 0 <= operator.index(token) < self._vocabulary_size and 0 <= confidence <= 1:
                return int(token), min(max(confidence, 0.01), 0.99)
        except (TypeError, ValueError):
            pass
        raise DecodeError(
            f"{self.name} proposed {guess!r}. A drafter must give ids below "
            f"{self._vocabulary_size}, alone or with a confidence from 0 to 1."
        )


class _UserState(ProposerState):
    def __init__(self, source: UserProposer, text: list[int]) -> None:
        self._source, self._text = source, text
        self._guesses: list[tuple[int, float]] = []

    def advance(self) -> None:
        self._guesses = self._source.propose(self._text)

    def guess(self, path: Path) -> Odds:
        on_chain = tuple(token for token, _ in self._guesses[: len(path)]) == path
        following = self._guesses[len(path) : len(path) + 1] if on_chain else []
        return {token: confidence / (1 - confidence) for token, confidence in following}
