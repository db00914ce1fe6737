"""Keeps the size of a GPU's batches the same, since llama.cpp then reuses their graph."""

import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate, zip_longest

from localspec.spec.pricing import Prices

# A GPU's kernels change at multiples of eight tokens, and each size that is tried costs two passes.
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# The first pass of a shape builds its graph, and CUDA records the second.
WARM_UP_PASSES = 2
# Up to so many passes of one shape are quicker than one of another shape, and the change back.
MAX_PIECES = 4


class ShapeBucket:
    """The number of tokens that each sequence has in a batch, like a CUDA graph size in vLLM."""

    def __init__(self) -> None:
        self.size = 1
        # What each other size would lately have gained over this one.
        self._leads: dict[int, float] = {}
        self._last_tokens = self._repeats = 0

    def is_warm(self, num_tokens: int) -> bool:
        """Notes a pass of so many tokens in all, and says whether it ran at its full speed."""
        self._repeats = self._repeats + 1 if num_tokens == self._last_tokens else 1
        self._last_tokens = num_tokens
        return self._repeats > WARM_UP_PASSES

    def fit_trees(self, trees: Sequence[Sequence[float]], prices: Prices, max_size: int) -> int:
        """Chooses the target's size, given each tree's path probabilities in descending order."""
        gains = list(accumulate(map(sum, zip_longest(*trees, fillvalue=0.0)), initial=0.0))
        gains += gains[-1:] * _SIZES[-1]
        sizes = _SIZES[: bisect.bisect(_SIZES, min(max_size, prices.max_tokens // len(trees) + 1))]
        nets = {size: gains[size - 1] - prices.passes[len(trees) * (size - 1)] for size in sizes}
        return self._choose(nets, prices.passes[0])

    def fit_draft(self, needed: int, times: Sequence[float]) -> None:
        """Chooses a draft model's size. `times[k]` is that of a pass with k + 1 tokens."""
        nets = {
            size: -min((needed + size - 1) // size, MAX_PIECES) * times[size - 1]
            for size in _SIZES[:6]
            if size <= len(times)
        }
        self._choose(nets, MAX_PIECES * times[0])

    def _choose(self, nets: Mapping[int, float], change: float) -> int:
        """Takes up another size once that has gained more than a `change` costs."""
        if (held := nets.get(self.size)) is None:
            return max(nets, key=nets.__getitem__)
        earlier = self._leads
        self._leads = {
            size: lead
            for size, net in nets.items()
            if (lead := earlier.get(size, 0) + net - held) > 0
        }
        if self._leads and max(self._leads.values()) > change:
            self.size, self._leads = max(self._leads, key=self._leads.__getitem__), {}
        return self.size
