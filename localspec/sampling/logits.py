"""Work on rows of logits that stays quick at any size of vocabulary."""

import math

import numpy as np

from localspec.passes.context import Ids, Leaders, Logits, Row

_LANES = 256
_LOWEST = np.finfo(np.float32).min


def top(row: Row, count: int) -> tuple[Ids, Logits]:
    """The `count` largest logits, best first. Several times quicker than `argpartition`."""
    if isinstance(row, Leaders) and count <= len(row.ids):
        order = np.lexsort((row.ids, -row.logits))[:count]
        if row.logits[order[-1]] >= _LOWEST:
            return row.ids[order].astype(np.intp), row.logits[order]
    logits, floor = np.asarray(row), _LOWEST
    if count <= _LANES <= len(logits):
        # Each lane's maximum is a distinct logit, so the count-th best of them is a safe bar.
        peaks = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
        peaks.sort()
        floor = max(floor, peaks[-count])
    ids = (logits >= floor).nonzero()[0]
    ids = ids[(-logits[ids]).argsort(kind="stable")[:count]]
    return ids, logits[ids]


def softmax(scores: list[float]) -> list[float]:
    """For a handful of scores, where NumPy's overhead would be most of the work."""
    peak = max(scores, default=0.0)
    weights = [math.exp(score - peak) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]
