"""The chance that each guess is the target's next token, learned as the reply is written."""

import json
import math
from operator import mul
from pathlib import Path

from localspec.drafters.base import FEATURES, Evidence

PRIORS = Path(__file__).with_name("priors.json")
_CERTAIN = 0.99
_RECENT = 0.15
# A draft model may fall short of its chances by this much on average, and by this much in a run.
_FORGIVEN, _TOLERATED = 0.12, 3.0


class Chances:
    """A softmax over the guessed tokens and "none of them", linear in the drafters' features.

    What a lookup is worth depends on whether a draft model has spoken too, so each level has its
    own weights. They start from `priors.json`. The last feature of a drafter's first guess is how
    often such guesses were right of late.
    """

    def __init__(self, rate: float = 0.03) -> None:
        self._priors: dict[str, list[float]] = json.loads(PRIORS.read_text())
        self._weights: dict[tuple[int, str], list[float]] = {}
        self._recent: dict[str, float] = {}
        self._shortfall: dict[str, float] = {}
        self._rate = rate

    def trust(self, drafter: str) -> float:
        """1, but for a run of confident misses, which the weights would be slow to learn from."""
        return math.exp(min(0.0, _TOLERATED - self._shortfall.get(drafter, 0.0)))

    def predict(self, evidence: Evidence) -> dict[int, float]:
        scores: dict[int, float] = {}
        for drafter, guesses in evidence.guesses.items():
            weights = self._weights_for(evidence.level, drafter)
            lately = weights[FEATURES] * (self._recent.get(drafter, 0.5) - 0.5)
            doubt = 2 * math.log(self.trust(drafter))
            for token, features in guesses:
                score = sum(map(mul, weights, features)) + lately + doubt
                scores[token] = scores.get(token, 0.0) + score
                lately = 0.0
        odds = {token: math.exp(min(score, 30.0)) for token, score in scores.items()}
        total = (1.0 + sum(odds.values())) / _CERTAIN
        return {token: weight / total for token, weight in odds.items()}

    def learn(self, asked: list[Evidence], actual: int) -> None:
        """One step of gradient descent for each time that the drafters were asked of a token."""
        for evidence in asked:
            for drafter, guesses in evidence.guesses.items():
                weights = self._weights_for(evidence.level, drafter)
                lately = self._recent.get(drafter, 0.5) - 0.5
                for token, features in guesses:
                    step = self._rate * ((token == actual) - evidence.chances[token])
                    for index, feature in enumerate((*features, lately)):
                        weights[index] += step * feature
                    lately = 0.0
        for drafter, guesses in asked[-1].guesses.items() if asked else ():
            first, recent = guesses[0][0], self._recent.get(drafter, 0.5)
            self._recent[drafter] = recent + _RECENT * ((first == actual) - recent)
            if drafter == f"draft:{asked[-1].level}":
                miss = asked[-1].chances[first] - (first == actual) - _FORGIVEN
                self._shortfall[drafter] = max(0.0, self._shortfall.get(drafter, 0.0) + miss)

    def as_priors(self) -> dict[str, list[float]]:
        """The weights in the form of `priors.json`."""
        learned = {_prior_name(*key): weights for key, weights in self._weights.items()}
        return {k: [round(w, 3) for w in v] for k, v in (self._priors | learned).items()}

    def _weights_for(self, level: int, drafter: str) -> list[float]:
        weights = self._weights.get((level, drafter))
        if weights is None:
            weights = list(self._priors[_prior_name(level, drafter)])
            self._weights[level, drafter] = weights
        return weights


def _prior_name(level: int, drafter: str) -> str:
    kind, _, number = drafter.partition(":")
    if kind == "draft":
        return "draft" if int(number) == level else "smaller draft"
    return f"{kind} beside a draft" if level else kind
