"""Decides in each step whether a draft model or a head is worth its time for a request."""

from localspec.spec.pricing import Prices, pass_gain
from localspec.spec.proposers.base import ProposerState
from localspec.spec.stats import USUAL_ACCEPT_GAIN

# A disabled proposer may spend this share of the time on being probed.
_PROBE_SHARE = 0.01
# The fewest tokens of a sequence from which a draft model drafts usefully.
_MIN_WINDOW = 24
# A reply is taken to go on for as long again as it has so far, and at least for this long.
_USUAL_REPLY = 48


class PassCosts:
    """The prices of one proposer's passes in this step."""

    def __init__(self, state: ProposerState, rate: float) -> None:
        assert state.proposer.curve
        self.times = state.proposer.curve.times(len(state.request.token_ids))
        self._shape, self._rate = state.proposer.shape, rate

    def of(self, num_tokens: int) -> float:
        if self._shape:
            num_tokens = max(num_tokens, self._shape.size)
        known = min(num_tokens, len(self.times))
        return self._rate * self.times[known - 1] * num_tokens / known


def review(state: ProposerState, costs: PassCosts, prices: Prices, num_requests: int) -> bool:
    """Sets a state's window, or its `disabled_reason`. Gives True if it is due for a probe."""
    stats, name, request = state.proposer.stats, state.proposer.name, state.request
    size, token_price = state.batch_size(()), prices.of_token()
    price = costs.of(num_requests * size) / num_requests
    gain = pass_gain(1.0, 0.0, stats.accept_gain, token_price, state.block_size()) - price
    # A prefill is repaid over the rest of the reply.
    num_output_tokens = len(request.token_ids) - request.num_prompt_tokens
    horizon = min(request.num_remaining, max(_USUAL_REPLY, num_output_tokens))
    affordable = int(gain * horizon * len(costs.times) / costs.of(len(costs.times)))
    needed = min(state.num_uncomputed_tokens(), _MIN_WINDOW)
    if gain > 0 and affordable >= needed - 1:
        state.window = max(affordable, _MIN_WINDOW)
        return False
    if gain > 0 and stats.accept_gain > USUAL_ACCEPT_GAIN / 2:
        state.disabled_reason = f"{name} would take too long to catch up"
    elif pass_gain(1.0, 0.0, USUAL_ACCEPT_GAIN, token_price, state.block_size()) > price:
        state.disabled_reason = f"{name} guesses wrong too often to pay here"
    else:
        state.disabled_reason = (
            f"{name} is too slow here: a pass costs {price:.0%} of a token's time, and "
            f"checking its guess {token_price:.0%}"
        )
    state.window = _MIN_WINDOW
    stats.probe_budget += _PROBE_SHARE
    return stats.probe_budget >= costs.of(max(size, needed))
