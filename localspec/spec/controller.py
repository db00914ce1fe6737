"""What one loaded model has learned about speculating, and the plan for each of its steps."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from localspec.backend.interface import KVSequence, ModelContext
from localspec.sampling.request import Request
from localspec.spec import pricing, shapes
from localspec.spec.cost_curve import CostCurve
from localspec.spec.proposers.base import DraftRequest, VerifyResult
from localspec.spec.stats import ProposerStats, Voice
from localspec.spec.tree import Node
from localspec.spec.tree_builder import DraftTree, TreeBuilder


class SpecController:
    """`records` go from the cheapest drafter to the costliest.

    `curve` has all the time of a step outside drafters' passes, Python's own included.
    """

    def __init__(
        self,
        target: ModelContext,
        curve: CostCurve,
        records: Sequence[ProposerStats],
        ends: Collection[int],
    ) -> None:
        self.curve, self.records = curve, records
        self.branches = target.branches
        self._target, self._ends = target, ends
        self._paces = defaultdict[int, pricing.SpeedupEMA](pricing.SpeedupEMA)
        self._widths = defaultdict[int, shapes.ShapeBucket](shapes.ShapeBucket)

    def begin(self, request: Request, slot: KVSequence) -> DraftTree:
        mode = request.options["speculation"]
        records = [r for r in self.records if mode == "auto" or (mode == "lookup" and not r.curve)]
        if isinstance(mode, int) and mode:
            records = [record for record in self.records if record.curve][-1:]
        followers = [
            (record, record.source.follow(request.without_images, slot)) for record in records
        ]
        return DraftTree(request, [Voice(record, f) for record, f in followers if f], self._ends)

    def prepare(self, plan: DraftTree) -> None:
        """Starts the text's tree for this step."""
        request, mode = plan.request, plan.request.options["speculation"]
        plan.root, plan.trunk = Node(request.text[-1]), 0
        longest = mode if isinstance(mode, int) else request.remaining
        plan.depth = min(self._target.max_rows - 1, request.remaining - 1, longest)
        for voice in plan.voices:
            voice.asleep, voice.window = voice.follower.advance(), len(request.text)
            if curve := voice.record.curve:
                voice.times = curve.times(len(request.text))

    def catch_up(self, plan: DraftTree) -> None:
        """Has the drafters read all of a text that nobody is waiting for."""
        for voice in plan.voices:
            if voice.record.curve and not voice.follower.advance():
                voice.record.source.run(
                    [DraftRequest(voice.follower, (), len(plan.request.text))], False
                )

    def draft(
        self, plans: Sequence[DraftTree], beside: int, most: int
    ) -> tuple[list[list[Node]], float]:
        """Each text's rows, root and parents first, and the seconds of the drafters' passes.

        The pass has so many rows of prompts `beside` them, and room for `most` guesses.
        """
        rows, texts = {plan.root: [plan.root] for plan in plans}, len(plans)
        plans = [plan for plan in plans if plan.voices and plan.depth]
        if not (plans and most):
            return list(rows.values()), 0.0
        times = self.curve.lower_bound_times(_held(plans), len(plans), texts + beside + most)
        rate = self._paces[texts].speedup * texts / times[texts - 1]
        prices = [rate * time for time in times[texts + beside - 1 :][: most + 1]]
        drafting, trees = TreeBuilder(prices, rate, shared=texts > 1 or beside > 0), []
        for plan in plans:
            request, options = plan.request, plan.request.options
            fixed, written = (
                isinstance(options["speculation"], int),
                len(request.text) - request.prompt_length,
            )
            terms = drafting.row_price(), rate, len(plans), written, request.remaining
            for voice in () if fixed else plan.voices:
                if voice.record.curve and not voice.asleep and voice.review(*terms):
                    drafting.try_out(plan, voice)
            if fixed or options["verify"] == "rejection":
                rows[plan.root] += drafting.chain(plan, fixed)
            else:
                trees.append(plan)
        guesses, count = drafting.trees(trees, self.branches)
        if self._target.static_shapes and trees and not beside:
            rows |= self._static_shapes(trees, guesses, drafting.prices)
        else:
            for node in list(guesses)[:count]:
                rows[guesses[node]].append(node)
        return list(rows.values()), drafting.seconds

    def _static_shapes(
        self, plans: Sequence[DraftTree], guesses: dict[Node, Node], prices: list[float]
    ) -> dict[Node, list[Node]]:
        """Trees of one size, which is most often that of the last step."""
        target, texts = self._target, len(plans)
        room = min(target.max_rows - 1, *(target.size - len(plan.request.text) for plan in plans))
        trees = [[node for node, root in guesses.items() if root is plan.root] for plan in plans]
        values = [[node.value for node in tree] for tree in trees]
        rows = self._widths[texts].for_trees(values, prices[: texts * room + 1])
        # Each branch costs a walk over the cache, and the best guesses are a chain anyway.
        trunk = rows - min(self.branches // texts, rows // 2)
        for plan in plans:
            plan.trunk = trunk
        return {
            p.root: shapes.fill(p.root, tree, rows, trunk)
            for p, tree in zip(plans, trees, strict=True)
        }

    def learn(self, plan: DraftTree, outcome: VerifyResult) -> None:
        for voice in plan.voices:
            voice.follower.learn(outcome)
            for row, token in zip(outcome.kept, outcome.tokens, strict=True):
                voice.record.learn(outcome.rows[row], token, bool(voice.asleep))

    def record(
        self, plans: Sequence[DraftTree], rows: Sequence[Node], seconds: float, drafting: float
    ) -> float:
        """Takes in a step's timings, and gives what it would have taken without guesses."""
        held, texts = _held(plans), len(plans)
        if not self._target.static_shapes or self._widths[texts].tells(len(rows)):
            self.curve.observe(len(rows), held, texts, seconds - drafting)
        times = self.curve.times(held, texts, len(rows))
        plain, full = times[texts - 1], times[len(rows) - 1]
        if any(plan.voices for plan in plans):
            expected = sum(node.value for node in rows) / texts
            self._paces[texts].record(expected, (full + drafting) / plain)
        # Only the curve's shape is used, since its level may date from a busier moment.
        return (seconds - drafting) * min(1.0, plain / full)


def _held(plans: Sequence[DraftTree]) -> int:
    return sum(len(plan.request.text) for plan in plans)
