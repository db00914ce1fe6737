"""The planner's arithmetic, in which everything is counted in tokens.

A draft token is worth the probability that it is accepted. Time is priced at the recent rate of
tokens a second, since that is what the same time would yield in a later step.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, repeat
from operator import sub, truediv

# The weight that a running mean keeps at each step, so that it spans about a paragraph.
DECAY = 0.97


class Prices:
    """One step's prices: `rate` is that of a second, and `passes[k]` that of k draft tokens.

    `times` has the seconds of the target's pass with 0, 1, 2, ... draft tokens.
    """

    def __init__(self, times: Sequence[float], rate: float) -> None:
        self.rate, self.passes = rate, [rate * time for time in times]
        self.max_tokens = len(times) - 1
        self._token_prices: dict[int, float] = {}

    def best_count(self, path_probs: Iterable[float]) -> int:
        """How many draft tokens to verify, given their probabilities in descending order."""
        nets = list(map(sub, accumulate(path_probs, initial=0.0), self.passes))
        return nets.index(max(nets))

    def of_token(self, count: int = 0) -> float:
        """What one more draft token adds to the price of a pass that has `count`.

        Curves are jagged or flatten out, so this is the least that tokens cost when taken together.
        """
        if count not in self._token_prices:
            extras = map(sub, self.passes[count + 1 :], repeat(self.passes[count]))
            each = map(truediv, extras, range(1, len(self.passes)))
            self._token_prices[count] = min(each, default=1.0)
        return self._token_prices[count]

    def commit(self) -> None:
        """Counts one draft token as being in the pass for certain."""
        del self.passes[0]
        self.max_tokens -= 1
        self._token_prices.clear()


def pass_gain(
    path_prob: float, best_prob: float, accept_gain: float, token_price: float, block_size: int = 1
) -> float:
    """What a proposer's pass at a node is expected to add to the step, before its own price.

    The best token after the node has `best_prob` now, and the pass will close `accept_gain` of the
    gap to certainty, for each of `block_size` tokens in turn. About half of the wrong draft tokens
    look so unlikely that the target is not given them.
    """
    total, better_prob = 0.0, best_prob + (1 - best_prob) * accept_gain
    for _ in range(block_size):
        after = path_prob * better_prob - token_price * (1 + better_prob) / 2
        if after <= 0:
            break
        total += after - max(0.0, path_prob * best_prob - token_price * (1 + best_prob) / 2)
        path_prob *= better_prob
    return total


class SpeedupEMA:
    """A running mean of the speed, as a multiple of plain decoding's."""

    def __init__(self) -> None:
        self._tokens, self._passes = 7.0, 4.0

    @property
    def speedup(self) -> float:
        return max(1.0, self._tokens / self._passes)

    def record(self, tokens: float, plain_passes: float) -> None:
        """A step gave each request `tokens`, in the time of so many passes without a draft."""
        self._tokens = DECAY * self._tokens + tokens
        self._passes = DECAY * self._passes + plain_passes
