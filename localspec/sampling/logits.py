"""Work on rows of logits that stays quick at any size of vocabulary."""

import math
import operator

import numpy as np

from localspec.backend.interface import Ids, Logits, Row, TopKLogits

_LANES = 256
_LOWEST = np.finfo(np.float32).min

Score = tuple[float, list[tuple[int, float]]]
"""A token's log-probability, and the likeliest tokens with theirs."""


def top(row: Row, count: int) -> tuple[Ids, Logits]:
    """The `count` largest logits, best first. Several times quicker than `argpartition`."""
    if isinstance(row, TopKLogits) and count <= len(row.ids):
        # NumPy would give up the GIL to sort.
        values = row.logits.tolist()
        if math.isfinite(sum(values)):
            best = sorted(zip(map(operator.neg, values), row.ids.tolist(), strict=True))[:count]
            negated, ids = zip(*best, strict=True)
            return np.array(ids, np.intp), -np.array(negated, np.float32)
    logits, floor = np.asarray(row), _LOWEST
    if count <= _LANES <= len(logits):
        # Each lane's maximum is a distinct logit, so the count-th best of them is a safe bar.
        peaks = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
        peaks.sort()
        floor = max(floor, peaks[-count])
    elif count < len(logits):
        floor = max(floor, np.partition(logits, -count)[-count])
    found = (logits >= floor).nonzero()[0]
    found = found[(-logits[found]).argsort(kind="stable")[:count]]
    return found, logits[found]


def among_best(row: Row, count: int) -> tuple[Ids, Logits]:
    """Some logits, in any order, that include the `count` largest."""
    if isinstance(row, TopKLogits) and count <= len(row.ids):
        return row.ids, row.logits
    return top(row, count)


def score(row: Logits, token: int, alternatives: int) -> Score:
    ids, best = top(row, alternatives + 1)
    total = float(best[0]) + math.log(np.nansum(np.exp(row - best[0]), dtype=np.float64))
    others = zip(ids[:alternatives].tolist(), best.tolist(), strict=False)
    return float(row[token]) - total, [(other, logit - total) for other, logit in others]


def softmax(scores: list[float]) -> list[float]:
    """For a handful of scores, where NumPy's overhead would be most of the work."""
    peak = max(scores, default=0.0)
    weights = [math.exp(score - peak) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]
