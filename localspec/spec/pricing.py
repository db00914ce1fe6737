"""The planner's arithmetic, in which everything is counted in tokens.

A draft token is worth the probability that it is accepted. Time is priced at the recent rate of
tokens a second, since that is what the same time would yield in a later step.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, repeat
from operator import sub, truediv

# The speed-up that is expected at first, and the weight of each step in its running mean.
_USUAL_SPEEDUP, _STEP_WEIGHT = 1.75, 0.1
# For each token by which a request has fallen further than this behind plain decoding, time costs
# it so much more. It then takes only the safer bets, until they have made up for the loss.
_TOLERATED_LOSS, _RISK_PREMIUM = 0.3, 1.5
# A draft may add the time of so many plain passes, and of this share of the request's lead.
_MAX_STAKE, _STAKED_LEAD = 3.0, 0.1


class Prices:
    """One step's prices: `rate` is that of a second, and `passes[k]` that of k draft tokens.

    `times` has the seconds of the target's pass with 0, 1, 2, ... draft tokens. `lead` is the
    number of tokens by which the requests are ahead of plain decoding.
    """

    def __init__(self, times: Sequence[float], rate: float, lead: float = 0.0) -> None:
        self.is_cautious = lead < -_TOLERATED_LOSS
        self.rate = rate * (1 + _RISK_PREMIUM * max(0.0, -lead - _TOLERATED_LOSS))
        self.passes = [self.rate * time for time in times]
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


def within_stake(times: list[float], lead: float) -> list[float]:
    """The `times` of the passes whose draft could be all wrong without a great loss.

    Where tokens cost so much, the rest of a long draft is verified almost as quickly in the next
    step, and is then known to follow right tokens.
    """
    limit = times[0] * (1 + _MAX_STAKE + _STAKED_LEAD * max(0.0, lead))
    count = len(times)
    while count > 2 and times[count - 1] > limit:
        count -= 1
    return times[:count]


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
    """The speed of a typical recent step, as a multiple of plain decoding's.

    It is a mean over steps and not over tokens. One step that copies a long passage would otherwise
    make time seem dear for all the ordinary steps after it.
    """

    def __init__(self) -> None:
        self._passes_per_token = 1 / _USUAL_SPEEDUP

    @property
    def speedup(self) -> float:
        return max(1.0, 1 / self._passes_per_token)

    def record(self, tokens: float, plain_passes: float) -> None:
        """A step gave each request `tokens`, in the time of so many passes without a draft."""
        self._passes_per_token += _STEP_WEIGHT * (plain_passes / tokens - self._passes_per_token)
