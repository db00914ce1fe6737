"""What the planner has learned about one drafter, and whether that lets it work on a text."""

import math
from dataclasses import dataclass, field

from localspec.spec.cost_curve import CostCurve
from localspec.spec.pricing import MEMORY, pass_gain
from localspec.spec.proposers.base import Proposer, ProposerState
from localspec.spec.shapes import ShapeBucket
from localspec.spec.tree import Node

# What a well-matched draft model's pass gives.
_USUAL_LIFT = 0.7
# That belief weighs as much as so many guesses, so a useless draft is soon found out.
_PRIOR = 6
# A confident miss costs this much in log-odds, so that a run of them silences a drafter. The bias
# is bounded, so that it can come back.
_BIAS_STEP, _MOST_BIAS = 0.1, 7.0
# A drafter that sleeps may spend this share of the time on being tried again.
_TRIAL_SHARE = 0.01
# The least of a text from which a draft model guesses usefully.
_LEAST_WINDOW = 24
# A reply is taken to go on for as long again as it has so far, and at least for this long.
_USUAL_REPLY = 48


@dataclass(eq=False)
class ProposerStats:
    """`curve` is what the drafter's passes cost, if it needs any.

    `bias` corrects its log-odds. `lift` is the share of the gap between the best guess and
    certainty that its passes close. `credit` is what it may spend on a trial, in tokens. `width`
    holds the shape of its passes, where that matters.
    """

    source: Proposer
    curve: CostCurve | None = None
    bias: float = 0.0
    lift: float = _USUAL_LIFT
    credit: float = 0.0
    tries: int = 0
    width: ShapeBucket | None = None

    def learn(self, node: Node, token: int, asleep: bool) -> None:
        """`token` is what truly followed the node."""
        if said := node.said.get(self):
            # Its share of the true token's chance, less its share of all the chances.
            scale = self.trust * (1 - sum(node.chances.values()))
            right = said[token] / node.chances[token] if said.get(token) else 0.0
            miss = scale * (right - sum(said.values()))
            self.bias = max(-_MOST_BIAS, min(self.bias + _BIAS_STEP * miss, _MOST_BIAS / 2))
        if (before := node.before.get(self)) is not None:
            hit = token == max(node.chances, key=node.chances.__getitem__, default=None)
            self.tries += 1
            weight = max(1 - MEMORY, 1 / (_PRIOR + self.tries))
            surprise = hit - before - (1 - before) * self.lift
            self.lift = max(0.0, min(self.lift + weight * surprise, 1.0))
            # A trial that goes better than expected earns the next one.
            self.credit = max(0.0, self.credit + surprise) if asleep else 0.0

    @property
    def trust(self) -> float:
        return math.exp(self.bias)


@dataclass(eq=False)
class Voice:
    """One drafter on one text, in this step.

    `times` are those of its passes, `window` is how much of the text it may read to catch up, and
    `asleep` says why it is not worth asking.
    """

    record: ProposerStats
    follower: ProposerState
    times: list[float] = field(default_factory=list)
    window: int = 0
    asleep: str | None = None

    def review(self, row: float, rate: float, texts: int, written: int, remaining: int) -> bool:
        """The one rule for sleeping and waking. True if a sleeper is due for a trial."""
        record, name = self.record, self.record.source.name
        rows, per_token = self.follower.rows(()), rate * self.times[-1] / len(self.times)
        price = rate * self.time(texts * rows) / texts
        gain = self.gain(1.0, 0.0, record.lift, row) - price
        # Catching up is repaid over the rest of the reply.
        self.window = int(gain * min(remaining, max(_USUAL_REPLY, written)) / per_token)
        lag = min(self.follower.lag(), _LEAST_WINDOW)
        if gain > 0 and self.window >= lag - 1:
            self.window = max(self.window, _LEAST_WINDOW)
            return False
        if gain > 0 and record.lift > _USUAL_LIFT / 2:
            self.asleep = f"{name} would take too long to catch up"
        elif self.gain(1.0, 0.0, _USUAL_LIFT, row) > price:
            self.asleep = f"{name} guesses wrong too often to pay here"
        else:
            self.asleep = (
                f"{name} is too slow here: a pass costs {price:.0%} of a token's time, and "
                f"checking its guess {row:.0%}"
            )
        self.window = _LEAST_WINDOW
        record.credit += _TRIAL_SHARE
        return record.credit >= rate * self.time(max(rows, lag))

    def gain(self, value: float, chance: float, lift: float, row: float) -> float:
        """As `pass_gain`, over all the guesses in a row that one pass gives."""
        total = 0.0
        for _ in range(self.follower.span()):
            if not (more := pass_gain(value, chance, lift, row)):
                break
            total, value = total + more, value * (chance + (1 - chance) * lift)
        return total

    def time(self, rows: int) -> float:
        rows = max(rows, self.record.width.rows if self.record.width else 0)
        known = min(rows, len(self.times))
        return self.times[known - 1] * rows / known
