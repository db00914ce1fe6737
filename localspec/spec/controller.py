"""Proposes the draft tokens of each step, and learns from what the target accepts.

Nothing in this package reads a clock by itself, so recordings can replay it.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from localspec.backend.interface import KVSequence, ModelContext
from localspec.errors import DecodeError
from localspec.spec.cost_curve import CostCurve
from localspec.spec.draft_tree import DraftTree
from localspec.spec.pricing import Prices, SpeedupEMA
from localspec.spec.proposers.base import DraftRequest, Proposer, ProposerInput, VerifyResult
from localspec.spec.shapes import ShapeBucket
from localspec.spec.tree_builder import TreeBuilder


class SpecController:
    """One loaded model's speculation. `proposers` go from the cheapest to the costliest.

    `curve` covers all the time of a step outside the proposers' passes, including Python's own.
    """

    def __init__(
        self,
        target: ModelContext,
        curve: CostCurve,
        proposers: Sequence[Proposer],
        end_tokens: Collection[int],
    ) -> None:
        self.curve, self.proposers = curve, proposers
        self._target, self._end_tokens = target, end_tokens
        # Both are kept for each number of requests in a batch.
        self._speedups = defaultdict[int, SpeedupEMA](SpeedupEMA)
        self._shapes = defaultdict[int, ShapeBucket](ShapeBucket)
        self._draft_seconds = 0.0

    def begin(self, request: ProposerInput, kv: KVSequence) -> DraftTree:
        """Starts the proposers that the request's `speculation` option allows."""
        mode, proposers = request.options["speculation"], list[Proposer]()
        if mode == "auto":
            proposers = list(self.proposers)
        elif mode == "lookup":
            proposers = [each for each in self.proposers if not each.curve]
        elif isinstance(mode, int) and mode:
            proposers = [each for each in self.proposers if each.curve][-1:]
        return DraftTree(request, kv, proposers, self._end_tokens)

    def propose(self, trees: Sequence[DraftTree], num_prefill_tokens: int, budget: int) -> None:
        """Chooses up to `budget` draft tokens in all. A failure becomes its tree's `error`."""
        self._draft_seconds = 0.0
        for tree in trees:
            mode, remaining = tree.request.options["speculation"], tree.request.num_remaining
            longest = mode if isinstance(mode, int) else remaining
            try:
                tree.start(min(self._target.max_rows - 1, remaining - 1, longest))
            except BaseException as error:  # A user's drafter may raise anything.
                tree.error = error
        drafting = [tree for tree in trees if tree.states and tree.max_depth and not tree.error]
        if not (drafting and budget):
            return
        base = len(trees) + num_prefill_tokens
        times = self.curve.lower_bound_times(_num_cached(trees), len(trees), base + budget)
        rate = self._speedups[len(trees)].speedup * len(trees) / times[len(trees) - 1]
        builder = TreeBuilder(Prices(times[base - 1 : base + budget], rate), others_wait=base > 1)
        try:
            self._build(builder, drafting, self._target.static_shapes and not num_prefill_tokens)
        except DecodeError as error:
            for tree in drafting:
                tree.error = error if tree.model_states else None
        self._draft_seconds = builder.seconds

    def accept(self, tree: DraftTree, result: VerifyResult) -> None:
        """Tells the proposers which tokens the target has chosen."""
        for state in tree.states:
            state.accept(result)
            for index, token in zip(result.path, result.tokens, strict=True):
                if state in (node := result.nodes[index]).proposals:
                    state.proposer.stats.learn(state, node, token, bool(state.disabled_reason))
        tree.request.token_ids += result.tokens
        tree.request.num_remaining -= len(result.tokens)

    def record_step(self, trees: Sequence[DraftTree], seconds: float) -> float:
        """Learns from the time of a step, and gives what it would have taken without a draft."""
        nodes = [node for tree in trees for node in tree.chosen]
        count, num_cached = len(trees), _num_cached(trees)
        seconds -= self._draft_seconds
        if not self._target.static_shapes or self._shapes[count].is_warm(len(nodes)):
            self.curve.observe(len(nodes), num_cached, count, seconds)
        times = self.curve.times(num_cached, count, len(nodes))
        plain, full = times[count - 1], times[len(nodes) - 1]
        if any(tree.states for tree in trees):
            expected = sum([node.path_prob for node in nodes]) / count
            self._speedups[count].record(expected, (full + self._draft_seconds) / plain)
        # Only the curve's shape is used, since its level may date from a busier moment.
        return seconds * min(1.0, plain / full)

    def prefill(self, tree: DraftTree) -> None:
        """Has the draft models and heads prefill all of a prompt that nobody is waiting for."""
        for state in tree.model_states:
            if not state.sync():
                state.proposer.run([DraftRequest(state, ())], others_wait=False)

    def _build(self, builder: TreeBuilder, drafting: list[DraftTree], static_shapes: bool) -> None:
        target, trees = self._target, list[DraftTree]()
        for tree in drafting:
            options = tree.request.options
            is_fixed = isinstance(options["speculation"], int)
            builder.enable_proposers(tree, len(drafting), is_fixed)
            if is_fixed or options["verify"] == "rejection":
                builder.grow_chain(tree, is_fixed)
            else:
                trees.append(tree)
        if not trees:
            return
        nodes, count = builder.grow(trees, target.branches)
        nodes = nodes if static_shapes else nodes[:count]
        for tree in trees:
            tree.chosen += nodes if len(trees) == 1 else tree.own(nodes)
        if static_shapes:
            self._pad(trees, builder.prices)

    def _pad(self, trees: Sequence[DraftTree], prices: Prices) -> None:
        """Gives all trees one size, which is most often that of the last step."""
        target, count = self._target, len(trees)
        max_size = min(target.max_rows, target.size - max([len(tree.kv.tokens) for tree in trees]))
        probs = [[node.path_prob for node in tree.chosen[1:]] for tree in trees]
        size = self._shapes[count].fit_trees(probs, prices, max_size)
        # Each branch costs a walk over the KV cache, and the best draft tokens are a chain anyway.
        main_chain_len = size - min(target.branches // count, size // 2)
        for tree in trees:
            tree.pad(size, main_chain_len)


def _num_cached(trees: Sequence[DraftTree]) -> int:
    return sum([len(tree.kv.tokens) for tree in trees])
