"""The planner's arithmetic.

Everything is counted in tokens. A guess is worth its value, the chance that it is kept; time is
priced at the recent rate, since that is what the same time would yield in a later step.
"""

from collections.abc import Sequence
from itertools import accumulate, repeat
from operator import sub, truediv

# The weight that a running mean keeps at each step: it spans about a paragraph.
MEMORY = 0.97


def best_count(values: Sequence[float], prices: Sequence[float]) -> int:
    """How many guesses to verify. `values` descend, and `prices[k]` is of a pass with k guesses."""
    nets = list(map(sub, accumulate(values, initial=0.0), prices))
    return nets.index(max(nets))


def row_price(prices: Sequence[float], count: int = 0) -> float:
    """What one more guess adds to the price of a pass that has `count`.

    Curves are jagged or flatten out, so it is the least that rows cost when taken together.
    """
    extras = map(sub, prices[count + 1 :], repeat(prices[count]))
    return min(map(truediv, extras, range(1, len(prices))), default=1.0)


def pass_gain(value: float, chance: float, lift: float, row: float) -> float:
    """What a drafter's pass at a node is expected to add to the step, before its own price.

    The node's best guess has `chance` now, and the pass will close `lift` of the gap to certainty.
    About half of the wrong guesses look so unlikely that no row is spent on them.
    """
    before, after = (value * c - row * (1 + c) / 2 for c in (chance, chance + (1 - chance) * lift))
    return max(0.0, after) - max(0.0, before)


class SpeedupEMA:
    """The recent speed as a multiple of plain decoding's."""

    def __init__(self) -> None:
        self._tokens, self._passes = 7.0, 4.0

    @property
    def speedup(self) -> float:
        return max(1.0, self._tokens / self._passes)

    def record(self, tokens: float, plain_passes: float) -> None:
        """A step gave each text `tokens`, in the time of so many passes without guesses."""
        self._tokens = MEMORY * self._tokens + tokens
        self._passes = MEMORY * self._passes + plain_passes
