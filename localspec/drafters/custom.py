"""Adapts a user's drafter to the tree."""

import itertools
import math
import operator

from localspec.decoding.context import MAX_ROWS
from localspec.drafters.base import Guess
from localspec.drafters.protocol import Drafter
from localspec.errors import DecodeError


class CustomDrafter:
    def __init__(self, drafter: Drafter, number: int, vocabulary_size: int) -> None:
        self.name = f"custom:{number}"
        self._drafter = drafter
        self._vocabulary_size = vocabulary_size
        self._text: list[int] = []
        self._tokens: tuple[int, ...] = ()
        self._confidences: list[float] = []

    def begin(self, text: list[int]) -> None:
        self._text = text

    def advance(self) -> None:
        proposed = itertools.islice(self._drafter.propose(tuple(self._text), MAX_ROWS), MAX_ROWS)
        guesses = [self._checked(guess) for guess in proposed]
        self._tokens = tuple(token for token, _ in guesses)
        self._confidences = [confidence for _, confidence in guesses]

    def guess(self, path: tuple[int, ...]) -> list[Guess]:
        depth = len(path)
        if depth >= len(self._tokens) or self._tokens[:depth] != path:
            return []
        confidence = min(max(self._confidences[depth], 0.01), 0.99)
        odds = math.log(confidence / (1 - confidence))
        return [(self._tokens[depth], (1.0, odds, float(depth > 0), 0.0, 0.0))]

    def _checked(self, guess: int | tuple[int, float]) -> tuple[int, float]:
        try:
            token, confidence = guess if isinstance(guess, tuple) else (guess, 0.7)
            if 0 <= operator.index(token) < self._vocabulary_size and 0 <= confidence <= 1:
                return int(token), confidence
        except (TypeError, ValueError):
            pass
        raise DecodeError(
            f"{type(self._drafter).__name__} proposed {guess!r}. A drafter must give ids below "
            f"{self._vocabulary_size}, alone or with a confidence from 0 to 1."
        )
