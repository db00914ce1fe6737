"""Turns a head's confidence into odds, by how often similar draft tokens have been right."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from localspec.spec.tree import Odds

_EDGES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
# The head's confidence weighs as much as so many hits, and each draft token fades by this factor.
_PRIOR, _DECAY = 2.0, 0.99
_MAX_PROB = 0.995
# Heads are trained on few steps, and draft tokens from this depth on fare alike.
_DEEP = 2
_USUAL_RATE, _RATE_DECAY = 0.75, 0.98

Confidence = tuple[int, float, tuple[int, int]]
"""A token, the head's probability for it, and its class."""


def classify(probs: dict[int, float], depth: int, off_path: bool) -> list[Confidence]:
    """The best token is classed by its depth, and the others alike. Off its path, all are apart."""
    best, other = (_DEEP + 1, -2) if off_path else (min(depth, _DEEP), -1)
    return [
        (token, prob, (other if rank else best, bisect.bisect(_EDGES, prob)))
        for rank, (token, prob) in enumerate(probs.items())
    ]


class Calibration:
    """The hits and the summed probabilities of each class. `rate` is the best token's hit rate."""

    def __init__(self) -> None:
        self.rate = _USUAL_RATE
        self._counts = defaultdict[tuple[int, int], list[float]](lambda: [0.0, 0.0])

    def odds(self, confidences: Sequence[Confidence]) -> Odds:
        """The tokens keep the head's own order."""
        probs, limit = {}, 1.0
        for token, prob, kind in confidences:
            hits, expected = self._counts[kind]
            fitted = prob * (hits + _PRIOR) / (expected + _PRIOR)
            probs[token] = limit = min(fitted, _MAX_PROB * limit)
        total = sum(probs.values())
        rest = max(1 - total, (1 - _MAX_PROB) * total)
        return {token: prob / rest for token, prob in probs.items()}

    def learn(self, confidences: Sequence[Confidence], truth: int) -> None:
        best, _, (depth, _) = confidences[0]
        if depth <= _DEEP:
            self.rate += (1 - _RATE_DECAY) * ((best == truth) - self.rate)
        for token, prob, kind in confidences:
            hits, expected = self._counts[kind]
            self._counts[kind] = [_DECAY * hits + (token == truth), _DECAY * expected + prob]
