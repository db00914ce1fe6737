"""One draft model in the cascade: whether it is awake, and what its next pass would bring."""

from collections.abc import Sequence
from dataclasses import dataclass

from localspec.decoding.planner import Outlook, pass_gain
from localspec.decoding.tree import Node
from localspec.drafters.model import DraftModel

_USUAL_LIFTS = (0.4, 0.75, 0.95)
_LIFTS_OVER_A_GOOD_GUESS = (0.0, 0.6, 0.9)
_LIFTS_OVER_A_SMALLER_MODEL = (-0.3, 0.2, 0.7)
_SLACK, _PATIENT_STEPS = 0.05, 16
# An idle draft may spend this share of the decoding time on being tried again.
_TRIAL_SHARE = 0.01
_TRIAL_STEPS, _TRIAL_WINDOW = 4, 24
_SMALL_LAG, _SMALLEST_WINDOW, _USUAL_REPLY = 8, 32, 48


@dataclass(frozen=True)
class Offer:
    """A pass down to `node`, and the tokens that it is expected to net."""

    level: "Level"
    node: Node
    net: float


class Level:
    """`number` is 1 for the smallest draft model."""

    def __init__(self, model: DraftModel, number: int) -> None:
        self.model = model
        self.number = number
        self.name = f"draft:{number}"
        self.asleep: str | None = None
        self._outlooks = {
            "open": Outlook(_USUAL_LIFTS),
            "guessed": Outlook(_LIFTS_OVER_A_GOOD_GUESS),
            "drafted": Outlook(_LIFTS_OVER_A_SMALLER_MODEL),
        }
        self._times: list[float] = []
        self._credit, self._trust = 0.0, 1.0
        self._trial_steps = self._idle_steps = 0

    @property
    def on_trial(self) -> bool:
        return self._trial_steps > 0

    def outlook(self, node: Node) -> Outlook:
        kind = "drafted" if node.level else "guessed" if node.best_chance > 0.5 else "open"
        return self._outlooks[kind]

    def review(
        self, target_times: Sequence[float], written: int, remaining: int, trust: float
    ) -> None:
        """Decides before each step whether the model sleeps, and how far it may catch up."""
        model, plain = self.model, target_times[0]
        times = self._times = model.curve.times(len(model.context.tokens))
        self._trust = trust
        per_token = times[-1] / len(times)
        self._trial_steps = max(0, self._trial_steps - 1)
        if not model.has_room():
            self.asleep = f"the text has outgrown the context of {model.name}"
            self._trial_steps = 0
            return
        self._credit += _TRIAL_SHARE * plain
        self._idle_steps += 1
        # A draft near break-even stays awake while it is used: each pass is judged on its merits.
        slack = _SLACK if self._idle_steps < _PATIENT_STEPS else 0.0
        gain = self._gain_over_plain(self._lifts(self._outlooks["open"]), target_times) + slack
        if gain > 0:
            # Catching up is repaid over the rest of the reply, whose length is unknown. Taking it
            # to be as long again as it is so far bounds what a wrong bet can lose.
            horizon = min(remaining, max(_USUAL_REPLY, written))
            model.allowance = max(_SMALL_LAG, int(0.5 * gain * plain * horizon / per_token))
            affordable = model.allowance >= min(model.lag(), _SMALLEST_WINDOW)
            self.asleep = None if affordable else f"{model.name} would take too long to catch up"
        elif self._gain_over_plain(_USUAL_LIFTS, target_times) > 0:
            self.asleep = f"{model.name} guesses wrong too often to pay here"
        else:
            self.asleep = (
                f"{model.name} is too slow here: a pass costs {times[0] / plain:.0%} of the "
                f"target's, and checking its guess {target_times[1] / plain - 1:.0%}"
            )
            if self._credit >= times[0]:
                self._credit = 0.0
                model.retime()
            return
        if self._credit >= _TRIAL_STEPS * times[0] + _TRIAL_WINDOW * per_token:
            self._trial_steps = _TRIAL_STEPS
        if self.on_trial:
            model.allowance = max(_TRIAL_WINDOW, 0 if self.asleep else model.allowance)

    def run(self, path: tuple[int, ...]) -> None:
        self._credit = 0.0
        if not self.on_trial:
            self._idle_steps = 0
        self.model.run(path)

    def offer(
        self, nodes: Sequence[Node], values: Sequence[float], prices: Sequence[float], rate: float
    ) -> Offer | None:
        """The best pass at one of `nodes`, if any pays. `rate` is in tokens a second."""
        if self.asleep:
            return None
        single = rate * self._times[0]
        unseen = [
            (doubt, node)
            for node in nodes
            if node.level < self.number
            and (doubt := node.value * (1 - node.best_chance)) > single / 2
        ]
        unseen.sort(key=lambda pair: -pair[0])
        best = None
        for _, node in unseen[:2]:
            lifts = self._lifts(self.outlook(node))
            gain = pass_gain(values, prices, node.value, node.best_chance, lifts, single)
            rows = self.model.rows_for(node.path)
            tip, bonus = self._ride_along(node, rows, nodes, rate)
            net = gain + bonus - rate * self._time(rows)
            if net > (best.net if best else 0.0):
                best = Offer(self, tip, net)
        return best

    def _ride_along(
        self, node: Node, rows: int, nodes: Sequence[Node], rate: float
    ) -> tuple[Node, float]:
        """The vertical cascade: a cheaper drafter's likely guesses join the pass as extra rows.

        A row is worth it where it costs less than the pass that it will probably save.
        """
        tip, bonus = node, 0.0
        while tip.children:
            child = max(tip.children.values(), key=lambda child: child.chance)
            extra = self._time(rows + 1) - self._time(rows)
            lifts = self._lifts(self.outlook(child))
            worth = child.value * (1 - child.best_chance) * sum(lifts) / len(lifts)
            saved = min(worth / rate, child.value / node.value * self._times[0])
            if saved <= extra or rows >= len(self._times) or child not in nodes:
                break
            tip, rows, bonus = child, rows + 1, bonus + 0.5 * rate * (saved - extra)
        return tip, bonus

    def _lifts(self, outlook: Outlook) -> list[float]:
        """An outlook has a long memory, so a loss of trust has to override it."""
        return [lift * self._trust for lift in outlook.lifts]

    def _time(self, rows: int) -> float:
        known = min(rows, len(self._times))
        return self._times[known - 1] * rows / known

    def _gain_over_plain(self, lifts: Sequence[float], target_times: Sequence[float]) -> float:
        prices = [time / target_times[0] for time in target_times[:5]]
        price = self._times[0] / target_times[0]
        return pass_gain((), prices, 1.0, 0.0, lifts, price) - price
