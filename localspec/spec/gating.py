"""Decides in each step whether a draft model or a head is worth its time for a request."""

from localspec.spec.pricing import Prices, pass_gain
from localspec.spec.proposers.base import ProposerState
from localspec.spec.stats import USUAL_ACCEPT_GAIN

# A disabled proposer may spend this share of the time on being probed, or down to the second if it
# is often wrong.
_PROBE_SHARE, _MIN_PROBE_SHARE = 0.01, 0.003
# The fewest tokens of a sequence from which a draft model drafts usefully.
_MIN_WINDOW = 24
# A reply is taken to go on for as long again as it has so far, and at least for this long.
_USUAL_REPLY = 48
# Until a proposer has been tried so often, it gets only a part of the prefill that would pay.
_TRIES_TO_TRUST = 4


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
        trust = min(1.0, stats.tries / _TRIES_TO_TRUST)
        state.window = max(int(trust * affordable), _MIN_WINDOW)
        return False
    usual_gain = pass_gain(1.0, 0.0, USUAL_ACCEPT_GAIN, token_price, state.block_size()) - price
    if stats.accept_gain < USUAL_ACCEPT_GAIN / 2 or gain <= 0 < usual_gain:
        state.disabled_reason = f"{name} guesses wrong too often to pay here"
    elif prices.is_cautious:
        state.disabled_reason = f"{name} has not paid off in this reply so far"
    elif gain > 0:
        state.disabled_reason = f"{name} would take too long to catch up"
    else:
        state.disabled_reason = (
            f"{name} is too slow here: a pass costs {price:.0%} of a token's time, and "
            f"checking its guess {token_price:.0%}"
        )
    state.window = _MIN_WINDOW
    share = _PROBE_SHARE * min(1.0, stats.accept_gain / USUAL_ACCEPT_GAIN)
    stats.probe_budget += max(_MIN_PROBE_SHARE, share)
    return stats.probe_budget >= costs.of(max(size, needed))
