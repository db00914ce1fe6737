"""What is worth its time. Pure arithmetic on values and prices: no clock and no tensor.

Everything is counted in tokens. A guess is worth its value, the chance that it is kept; time is
priced at the recent rate, since that is what the same time would yield in a later step.
"""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from operator import sub

_LOOKAHEAD = 4


def best_count(values: Sequence[float], prices: Sequence[float]) -> tuple[int, float]:
    """How many of the guesses to verify, and what the step then nets.

    `values` descend, and `prices[k]` is that of a pass with k guesses. Curves are jagged, so every
    count is tried.
    """
    nets = list(map(sub, accumulate(values, initial=1.0), prices))
    best = max(nets)
    return nets.index(best), best


def cheapest_row(prices: Sequence[float]) -> float:
    """The least that a guess can add to the price of a pass, on average."""
    return min(((price - prices[0]) / k for k, price in enumerate(prices) if k), default=1.0)


def pass_gain(
    values: Sequence[float],
    prices: Sequence[float],
    node_value: float,
    best_chance: float,
    lifts: Sequence[float],
    follow_up_price: float,
) -> float:
    """What a draft pass at a node is expected to add to the step, before its own price.

    The pass will close the gap between the node's best child and certainty by one of `lifts`. A
    guess may pay only with a few more behind it, so further passes are considered, at a price.
    """
    now = best_count(values, prices)[1]
    others = list(values)
    if (replaced := node_value * best_chance) in others:
        others.remove(replaced)
    typical = sum(lifts) / len(lifts)
    total = 0.0
    for lift in lifts:
        value = node_value * max(0.0, best_chance + (1 - best_chance) * lift)
        grown, best = list(others), now if lift >= 0 else -float("inf")
        for passes in range(_LOOKAHEAD):
            grown.append(value)
            grown.sort(reverse=True)
            best = max(best, best_count(grown, prices)[1] - passes * follow_up_price)
            # Sure guesses come in runs, and a later pass is run only if this one turns out well.
            value *= min(0.98, typical + 0.3 * (lift - typical) + 0.07)
            if value < follow_up_price:
                break
        total += best
    return total / len(lifts) - now


class Outlook:
    """What a draft model's recent passes did to the best chance at their nodes."""

    def __init__(self, expected: Sequence[float]) -> None:
        self._recent = deque([*expected] * 3, maxlen=300)
        self.lifts = list(expected)

    def record(self, before: float, after: float) -> None:
        self._recent.append(max(-1.0, (after - before) / (1 - before)))
        ordered, count = sorted(self._recent), len(self._recent)
        thirds = [ordered[count * part // 3 : count * (part + 1) // 3] for part in range(3)]
        self.lifts = [sum(third) / len(third) for third in thirds]


class Pace:
    """The recent speed as a multiple of plain decoding's."""

    def __init__(self) -> None:
        self._tokens, self._passes = 7.0, 4.0

    @property
    def speedup(self) -> float:
        return max(1.0, self._tokens / self._passes)

    def record(self, tokens: float, plain_passes: float) -> None:
        """A step gave `tokens` in the time of `plain_passes` one-row passes."""
        self._tokens = 0.97 * self._tokens + tokens
        self._passes = 0.97 * self._passes + plain_passes
