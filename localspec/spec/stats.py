"""What the planner has learned about how often one proposer is right."""

import math

from localspec.spec.pricing import DECAY
from localspec.spec.tree import Node

# The `accept_gain` of a well-matched draft model.
USUAL_ACCEPT_GAIN = 0.7
# That belief weighs as much as so many draft tokens, so a useless draft model is soon found out.
_PRIOR = 6
# A confident miss costs this much in log-odds, so that a run of them silences a proposer. The
# correction is bounded, so that it can come back.
_BIAS_STEP, _MAX_BIAS = 0.1, 7.0


class ProposerStats:
    def __init__(self) -> None:
        # The factor that corrects the proposer's odds.
        self.odds_scale = 1.0
        # The share of the gap between the best draft token and certainty that its passes close.
        self.accept_gain = USUAL_ACCEPT_GAIN
        # What it may spend on a probe while it is disabled, in tokens.
        self.probe_budget = 0.0
        self.tries = 0

    def learn(self, state: object, node: Node, token: int, disabled: bool) -> None:
        """Compares what the proposer's `state` expected after a node with the target's token."""
        if proposal := node.proposals[state]:
            # The gradient of the log-likelihood: its share of the true token's probability, less
            # its share of all the probabilities.
            right = proposal[token] / node.odds[token] if proposal.get(token) else 0.0
            expected = sum(proposal.values()) / (1 + sum(node.odds.values()))
            bias = math.log(self.odds_scale) + _BIAS_STEP * self.odds_scale * (right - expected)
            self.odds_scale = math.exp(max(-_MAX_BIAS, min(bias, _MAX_BIAS / 2)))
        if (before := node.prob_before.get(state)) is not None:
            hit = token == max(node.odds, key=node.odds.__getitem__, default=None)
            self.tries += 1
            weight = max(1 - DECAY, 1 / (_PRIOR + self.tries))
            surprise = hit - before - (1 - before) * self.accept_gain
            self.accept_gain = max(0.0, min(self.accept_gain + weight * surprise, 1.0))
            # A probe that goes better than expected earns the next one.
            self.probe_budget = max(0.0, self.probe_budget + surprise) if disabled else 0.0
