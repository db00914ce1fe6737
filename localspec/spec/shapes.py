"""Holds the shape of a GPU's passes steady, since llama.cpp then reuses their graph."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, zip_longest

from localspec.spec.proposers.base import MOST_PIECES
from localspec.spec.tree import Node

# A GPU's kernels change at multiples of eight rows, and each size that is tried costs two passes.
_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# The first pass of a shape builds its graph, and CUDA records the second.
SETTLING = 2
# After the first few passes of a width, one in so many is timed: learning costs time too.
_SAMPLED = 6


class ShapeBucket:
    """The rows of each text in a pass, and what each other number has lately gained over it."""

    def __init__(self) -> None:
        self.rows = 1
        self._leads: dict[int, float] = {}
        self._last = self._run = self._seen = 0

    def tells(self, rows: int) -> bool:
        """Notes a pass of so many rows in all, and says whether its time is worth learning.

        It must have run at its full speed, and a width that is held soon has little more to tell.
        """
        self._last, self._run = rows, self._run + 1 if rows == self._last else 1
        self._seen += self._run > SETTLING
        return self._run > SETTLING and (self._seen < _SAMPLED or self._seen % _SAMPLED == 0)

    def for_trees(self, trees: Sequence[Sequence[float]], prices: Sequence[float]) -> int:
        """Each tree's values descend, and `prices[k]` is that of a pass with k guesses in all."""
        texts, values = len(trees), map(sum, zip_longest(*trees, fillvalue=0.0))
        gains = list(accumulate(values, initial=0.0))
        gains += gains[-1:] * _WIDTHS[-1]
        widths = _WIDTHS[: bisect.bisect(_WIDTHS, (len(prices) - 1) // texts + 1)]
        nets = {rows: gains[rows - 1] - prices[texts * (rows - 1)] for rows in widths}
        return self._choose(nets, prices[0])

    def for_draft(self, needed: int, times: Sequence[float]) -> int:
        """`times[k]` is that of a pass with k + 1 rows."""
        widths = (rows for rows in _WIDTHS[:6] if rows <= len(times))
        nets = {rows: -min(-(-needed // rows), MOST_PIECES) * times[rows - 1] for rows in widths}
        return self._choose(nets, MOST_PIECES * times[0])

    def _choose(self, nets: Mapping[int, float], change: float) -> int:
        """Another width is taken up once it has gained more than `change`."""
        if (held := nets.get(self.rows)) is None:
            return max(nets, key=nets.__getitem__)
        leads = {
            rows: max(0.0, self._leads.get(rows, 0.0) + net - held) for rows, net in nets.items()
        }
        best = max(leads, key=leads.__getitem__)
        self._leads = leads
        if leads[best] > change:
            self.rows, self._leads, self._seen = best, {}, 0
        return self.rows


def fill(root: Node, guesses: Iterable[Node], rows: int, trunk: int) -> list[Node]:
    """Exactly so many rows, of which the first `trunk` are a chain. The best guesses come first.

    Where guesses run out, rows are padding: no parent knows of them, and they have no value.
    """
    chosen = [root]
    while len(chosen) < trunk:
        tip = chosen[-1]
        chosen.append(tip.best_child() if tip.children else Node(root.token, tip, value=0.0))
    chosen = list(dict.fromkeys([*chosen, *guesses]))[:rows]
    return chosen + [Node(root.token, root, value=0.0) for _ in range(rows - len(chosen))]
