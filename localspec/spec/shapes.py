"""Chooses one size for all the trees of a step.

A recurrent model's pass needs that. On a GPU the size also stays from step to step, since llama.cpp
then reuses the graph.
"""

import bisect
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from operator import sub

from localspec.spec.pricing import Prices

# A GPU's kernels change at multiples of eight tokens, and each size that is tried costs two passes.
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_DRAFT_SIZES = _SIZES[:6]
# The first pass of a shape builds its graph, and CUDA records the second.
WARM_UP_PASSES = 2
# Up to so many passes of one shape are quicker than one of another shape, and the change back.
MAX_PIECES = 4
# A change of shape is measured, starting from so many seconds. It is taken to cost at least this
# share of a pass.
_USUAL_CHANGE_SECONDS, _MIN_CHANGE_SHARE = 0.004, 0.2
# The passes for which the recent past is taken to go on, of a target and of a draft model.
_HORIZON, _DRAFT_HORIZON = 4, 24
# The weight of the newest value in a running mean.
_WEIGHT = 0.2


def best_common_size(trees: Sequence[Sequence[float]], prices: Prices, num_seqs: int) -> int:
    """The size that gains most in this pass, in which each of `num_seqs` sequences will have it."""
    nets = list(map(sub, _gains(trees, 0.0), prices.passes[::num_seqs]))
    return 1 + nets.index(max(nets))


def _gains(trees: Sequence[Sequence[float]], initial: float) -> list[float]:
    """What all the trees are expected to yield with 0, 1, 2, ... draft tokens each."""
    probs = trees[0] if len(trees) == 1 else map(sum, zip_longest(*trees, fillvalue=0.0))
    return list(accumulate(probs, initial=initial))


class ShapeBucket:
    """The number of tokens that each sequence has in a batch, like a CUDA graph size in vLLM.

    A change of size is an investment. It is made when the gain in this pass, and that expected in
    the next few, is more than the change costs.
    """

    def __init__(self) -> None:
        self.size = 1
        # The running mean of what each size would have gained, and for how many passes another
        # size than this has had the best.
        self._means = [0.0] * len(_SIZES)
        self._passes_behind = 0
        self._last_tokens = self._repeats = 0
        # What a change of size costs, and what the last pass paid for one.
        self._change_seconds, self.last_change_seconds = _USUAL_CHANGE_SECONDS, 0.0

    def record(self, num_tokens: int, extra_seconds: float) -> bool:
        """Notes a pass and its time over the cost curve's, and says if it ran at its full speed."""
        changed = num_tokens != self._last_tokens
        self._repeats = 1 if changed else self._repeats + 1
        self.last_change_seconds = 0.0
        if changed and self._last_tokens:
            self.last_change_seconds = self._change_seconds
            # One slow pass may be another program's doing.
            extra_seconds = min(extra_seconds, 2 * self._change_seconds + _USUAL_CHANGE_SECONDS)
            self._change_seconds += _WEIGHT * (max(0.0, extra_seconds) - self._change_seconds)
        self._last_tokens = num_tokens
        return self._repeats > WARM_UP_PASSES

    def forget_last_pass(self) -> None:
        """After a prefill the next pass builds a new graph anyway, so its size is a free choice."""
        self._last_tokens = 0

    def fit_trees(
        self, trees: Sequence[Sequence[float]], prices: Prices, max_size: int, remaining: int
    ) -> int:
        """Chooses the target's size, given each tree's path probabilities in descending order."""
        count, passes = len(trees), prices.passes
        gains = _gains(trees, passes[0])
        gains += gains[-1:] * _SIZES[-1]
        sizes = _SIZES[: bisect.bisect(_SIZES, min(max_size, prices.max_tokens // count + 1))]
        nets = [gains[size - 1] - passes[count * (size - 1)] for size in sizes]
        change = max(prices.rate * self._change_seconds, _MIN_CHANGE_SHARE * passes[0])
        return self._choose(nets, change, min(_HORIZON + self._passes_behind, remaining))

    def fit_draft(self, needed: int, times: Sequence[float]) -> None:
        """Chooses a draft model's size. `times[k]` is that of a pass with k + 1 tokens."""
        nets = [
            -min((needed + size - 1) // size, MAX_PIECES) * times[size - 1]
            for size in _DRAFT_SIZES[: bisect.bisect(_DRAFT_SIZES, len(times))]
        ]
        change = max(self._change_seconds, times[0])
        self._choose(nets, change, _DRAFT_HORIZON + self._passes_behind)

    def _choose(self, nets: Sequence[float], change: float, horizon: int) -> int:
        """`nets` has what each of the first sizes would gain in this pass."""
        means = [
            m + _WEIGHT * (net - nets[0] - m) for m, net in zip(self._means, nets, strict=False)
        ]
        self._means[: len(means)] = means
        # After this pass, any size can be left for the best in the long run, for one more change.
        best = max(means)
        leaving = horizon * best - change
        values = [net + max(horizon * m, leaving) for net, m in zip(nets, means, strict=True)]
        held = _SIZES.index(self.size)
        if self._last_tokens and held < len(values):
            values[held] += change
        chosen = values.index(max(values))
        self._passes_behind = self._passes_behind + 1 if means[chosen] < best else 0
        self.size = _SIZES[chosen]
        return self.size
