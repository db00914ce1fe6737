"""Turns a head's confidence into chances, by how often like guesses have been right."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from localspec.spec.tree import Odds

_EDGES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
# The head's word weighs as much as so many right guesses, and each guess fades by this factor.
_PRIOR, _MEMORY = 2.0, 0.99
_SUREST = 0.995
# Heads are trained on few steps, and guesses from this depth on fare alike.
_DEEP = 2
_USUAL_RATE, _RATE_MEMORY = 0.75, 0.98

Belief = tuple[int, float, tuple[int, int]]
"""A token, the head's confidence in it, and its class."""


def classed(ranked: Sequence[tuple[float, int]], depth: int, astray: bool) -> list[Belief]:
    """A first guess is classed by its depth, or by following a token that it was not made for."""
    first = _DEEP + 1 if astray else min(depth, _DEEP)
    return [
        (token, belief, (-1 - astray if rank else first, bisect.bisect(_EDGES, belief)))
        for rank, (belief, token) in enumerate(ranked)
    ]


class Calibration:
    """Each class keeps its hits and the sum of its confidences. `rate` is that of first guesses."""

    def __init__(self) -> None:
        self.rate = _USUAL_RATE
        self._counts = defaultdict[tuple[int, int], list[float]](lambda: [0.0, 0.0])

    def odds(self, beliefs: Sequence[Belief]) -> Odds:
        """The head's own order stays."""
        chances, chance = {}, 1.0
        for token, belief, kind in beliefs:
            hits, expected = self._counts[kind]
            fitted = belief * (hits + _PRIOR) / (expected + _PRIOR)
            chances[token] = chance = min(fitted, _SUREST * chance)
        total = sum(chances.values())
        rest = max(1 - total, (1 - _SUREST) * total)
        return {token: chance / rest for token, chance in chances.items()}

    def learn(self, beliefs: Sequence[Belief], truth: int) -> None:
        if beliefs[0][2][0] <= _DEEP:
            self.rate += (1 - _RATE_MEMORY) * ((beliefs[0][0] == truth) - self.rate)
        for token, belief, kind in beliefs:
            hits, expected = self._counts[kind]
            self._counts[kind] = [_MEMORY * hits + (token == truth), _MEMORY * expected + belief]
