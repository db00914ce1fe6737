"""What the planner has learned about how often one proposer is right."""

import math
from collections.abc import Iterable

from localspec.spec.tree import Node

# The `accept_gain` of a well-matched draft model.
USUAL_ACCEPT_GAIN = 0.7
# That belief weighs as much as so many draft tokens, so a useless draft model is soon found out.
_PRIOR = 6
# After so many misses and no hit, a proposer is no longer taken to be unlucky.
_TRIES_TO_TELL = 3
# The least weight of a draft token in its two running means, which span a paragraph and some pages.
_MIN_WEIGHT, _MIN_LONG_RUN_WEIGHT = 0.03, 0.002
# The correction of a proposer's log-odds is bounded, so that a silenced one can come back.
_MAX_BIAS = 7.0
# Its variance is the size of a step of learning. That starts high for a model that has never been
# tried, and falls with the evidence, but never so far that it could not follow a change.
_UNTRIED_VARIANCE, _MIN_VARIANCE = 3.0, 0.1


class ProposerStats:
    def __init__(self, runs_passes: bool) -> None:
        # The factor that corrects the proposer's odds.
        self.odds_scale = 1.0
        self._variance = _UNTRIED_VARIANCE if runs_passes else _MIN_VARIANCE
        # The share of the gap between the best draft token and certainty that its passes close.
        self.accept_gain = self._long_run_gain = USUAL_ACCEPT_GAIN
        # What it may spend on a probe while it is disabled, in tokens.
        self.probe_budget = 0.0
        self.tries = self.hits = 0

    @property
    def may_be_good(self) -> bool:
        """Whether it has ever been right, or has been tried too little to tell."""
        return self.hits > 0 or self.tries < _TRIES_TO_TELL

    def begin_request(self) -> None:
        """A hard passage in the last reply says little about the next, so it is forgiven."""
        self.accept_gain = max(self.accept_gain, self._long_run_gain)

    def learn(self, state: object, result: Iterable[tuple[Node, int]], disabled: bool) -> None:
        """Compares what the proposer's `state` expected after each node with the target's token."""
        scale = self.odds_scale
        for node, token in result:
            if proposal := node.proposals.get(state):
                # Its share of the true token's probability, and of all the probabilities.
                right = scale * proposal[token] / node.odds[token] if proposal.get(token) else 0.0
                expected = scale * sum(proposal.values()) / (1 + sum(node.odds.values()))
                self._correct_odds(right, expected)
            if (before := node.prob_before.get(state)) is not None:
                hit = token == max(node.odds, key=node.odds.__getitem__, default=None)
                self._correct_gain(hit, before, disabled)

    def _correct_odds(self, right: float, expected: float) -> None:
        """Takes one Newton step on the log-likelihood, as in online logistic regression."""
        information = max(0.05, expected * (1 - expected))
        self._variance = max(_MIN_VARIANCE, 1 / (1 / self._variance + information))
        bias = math.log(self.odds_scale) + self._variance * (right - expected)
        self.odds_scale = math.exp(max(-_MAX_BIAS, min(bias, _MAX_BIAS / 2)))

    def _correct_gain(self, hit: bool, prob_before: float, disabled: bool) -> None:
        self.tries, self.hits = self.tries + 1, self.hits + hit
        surprise = hit - prob_before - (1 - prob_before) * self.accept_gain
        self.accept_gain = self._updated(self.accept_gain, hit, prob_before, _MIN_WEIGHT)
        self._long_run_gain = self._updated(
            self._long_run_gain, hit, prob_before, _MIN_LONG_RUN_WEIGHT
        )
        # A probe that goes better than expected earns the next one.
        self.probe_budget = max(0.0, self.probe_budget + surprise) if disabled else 0.0

    def _updated(self, gain: float, hit: bool, prob_before: float, min_weight: float) -> float:
        weight = max(min_weight, 1 / (_PRIOR + self.tries))
        return max(0.0, min(gain + weight * (hit - prob_before - (1 - prob_before) * gain), 1.0))
