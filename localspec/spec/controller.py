"""Proposes the draft tokens of each step, and learns from what the target accepts.

Nothing in this package reads a clock by itself, so recordings can replay it.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from operator import attrgetter

from localspec.backend.interface import MAX_RECOMPUTED, KVSequence, ModelContext
from localspec.errors import DecodeError
from localspec.interrupt import Interrupted
from localspec.spec.cost_curve import CostCurve
from localspec.spec.draft_tree import DraftTree
from localspec.spec.pricing import Prices, SpeedupEMA, within_stake
from localspec.spec.proposers.base import DraftRequest, Proposer, ProposerInput, VerifyResult
from localspec.spec.shapes import ShapeBucket, best_common_size
from localspec.spec.tree_builder import TreeBuilder

# Each step adds so many tokens to a request's lead, so that bad luck does not end its speculation.
_CREDIT = 0.01
# With a draft model or head that may be good, a loss is more likely to be bad luck, and each step
# also forgives this share of it.
_FORGIVEN = 0.15
# Only a request that is so far ahead of plain decoding tries sizes whose cost is still in doubt.
_LEAD_TO_EXPLORE = 1.0
# About so many drafts have a wrong token, after which a model may have to recompute.
_MISS_RATE = 0.7
_PATH_PROB = attrgetter("path_prob")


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
        for proposer in proposers:
            proposer.stats.begin_request()
        return DraftTree(request, kv, proposers, self._end_tokens)

    def propose(self, trees: Sequence[DraftTree], num_prefill_tokens: int, budget: int) -> None:
        """Chooses up to `budget` draft tokens in all. A failure becomes its tree's `error`."""
        self._draft_seconds = 0.0
        target, max_size = self._target, self._max_tree_size(trees, budget)
        for tree in trees:
            mode, remaining = tree.request.options["speculation"], tree.request.num_remaining
            longest = mode if isinstance(mode, int) else remaining
            try:
                tree.start(min(max_size - 1, remaining - 1, longest))
            except BaseException as error:  # A user's drafter may raise anything.
                tree.error = error
        if num_prefill_tokens:
            for shape in self._shapes.values():
                shape.forget_last_pass()
        drafting = [tree for tree in trees if tree.states and tree.max_depth and not tree.error]
        if not (drafting and budget):
            return
        others_wait = len(trees) + num_prefill_tokens > 1
        # A recurrent model prefills in passes of their own.
        beside = trees[0].num_recomputed if target.recurrent else num_prefill_tokens
        builder = TreeBuilder(self._prices(trees, len(trees) + beside, budget), others_wait)
        try:
            static_shapes = target.static_shapes and not num_prefill_tokens
            self._build(builder, trees, drafting, static_shapes, max_size)
        except Interrupted:
            raise
        except Exception as error:
            # A `DecodeError` comes from a forward pass, so it spares the requests that ran none.
            for tree in drafting:
                if tree.model_states or not isinstance(error, DecodeError):
                    tree.error = error
        self._draft_seconds = builder.seconds
        if target.recurrent and len(trees) > 1:
            self._pad_to_largest([tree for tree in trees if not tree.error])

    def accept(self, tree: DraftTree, result: VerifyResult) -> None:
        """Tells the proposers which tokens the target has chosen."""
        sampled = list(zip(map(result.nodes.__getitem__, result.path), result.tokens, strict=True))
        for state in tree.states:
            state.accept(result)
            state.proposer.stats.learn(state, sampled, bool(state.disabled_reason))
        tree.num_sampled = len(result.tokens)
        tree.request.token_ids += result.tokens
        tree.request.num_remaining -= len(result.tokens)

    def record_step(self, trees: Sequence[DraftTree], seconds: float) -> float:
        """Learns from the time of a step, and gives what it would have taken without a draft."""
        count, num_cached, size, expected = len(trees), 0, 0, 0.0
        for tree in trees:
            num_cached += len(tree.kv.tokens)
            size += tree.num_recomputed + len(tree.chosen)
            expected += sum(map(_PATH_PROB, tree.chosen))
        seconds -= self._draft_seconds
        times = self.curve.times(num_cached, count, size)
        plain, full = times[count - 1], times[size - 1]
        shape = self._shapes[count] if self._target.static_shapes else None
        if not shape or shape.record(size, seconds - full):
            self.curve.observe(size, num_cached, count, seconds)
        if any(tree.states for tree in trees):
            self._speedups[count].record(expected / count, (full + self._draft_seconds) / plain)
            # The curve and not the clock is used, so that a busy machine does not look like a loss.
            cost = full + self._draft_seconds + (shape.last_change_seconds if shape else 0.0)
            for tree in trees:
                if tree.lead < 0 and any(s.proposer.stats.may_be_good for s in tree.model_states):
                    tree.lead *= 1 - _FORGIVEN
                tree.lead += tree.num_sampled - cost / plain + _CREDIT
        # Only the curve's shape is used, since its level may date from a busier moment.
        return seconds * min(1.0, plain / full)

    def prefill(self, tree: DraftTree) -> None:
        """Has the draft models and heads prefill all of a prompt that nobody is waiting for."""
        for state in tree.model_states:
            if not state.sync():
                state.proposer.run([DraftRequest(state, ())], others_wait=False)

    def _max_tree_size(self, trees: Sequence[DraftTree], budget: int) -> int:
        target = self._target
        if not (target.recurrent and trees):
            return target.max_tree_size
        if target.recomputes and (len(trees) > 1 or trees[0].kv.num_to_recompute >= MAX_RECOMPUTED):
            return 1
        return min(target.max_tree_size, 1 + budget // len(trees))

    def _prices(self, trees: Sequence[DraftTree], base: int, budget: int) -> Prices:
        """The prices of a pass that has `base` tokens without its drafts."""
        count, num_cached, lead, is_fixed = len(trees), 0, 0.0, False
        for tree in trees:
            mode = tree.request.options["speculation"]
            is_fixed |= isinstance(mode, int) and mode > 0
            num_cached, lead = num_cached + len(tree.kv.tokens), lead + tree.lead / count
        estimate = self.curve.lower_bound_times if lead > _LEAD_TO_EXPLORE else self.curve.times
        times = estimate(num_cached, count, base + budget)
        rate = self._speedups[count].speedup * count / times[count - 1]
        times = times[base - 1 : base + budget]
        if self._target.recomputes:
            times = _with_recomputing(times, base)
        # Recurrent sequences are padded to one size, so a limit would only starve the later ones.
        if not (is_fixed or (self._target.recurrent and count > 1)):
            times = within_stake(times, lead)
        return Prices(times, rate, lead)

    def _build(
        self,
        builder: TreeBuilder,
        batch: Sequence[DraftTree],
        drafting: list[DraftTree],
        static_shapes: bool,
        max_size: int,
    ) -> None:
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
        one_size = target.recurrent and len(batch) > 1
        largest_chain = max([len(tree.chosen) for tree in batch])
        nodes = nodes if static_shapes or one_size else nodes[:count]
        for tree in trees:
            tree.chosen += nodes if len(trees) == 1 else tree.own(nodes)
        if static_shapes:
            self._pad(trees, builder.prices, max_size)
        elif one_size:
            size = best_common_size(_draft_probs(trees), builder.prices, len(batch))
            for tree in trees:
                del tree.chosen[min(max_size, max(size, largest_chain)) :]

    def _pad_to_largest(self, trees: Sequence[DraftTree]) -> None:
        size = max([len(tree.chosen) for tree in trees], default=0)
        for tree in trees:
            if len(tree.chosen) < size:
                tree.pad(size, 1 if self._target.branches else size)

    def _pad(self, trees: Sequence[DraftTree], prices: Prices, max_size: int) -> None:
        """Gives all trees one size, which is most often that of the last step."""
        target, count = self._target, len(trees)
        max_size = min(max_size, target.size - max([len(tree.kv.tokens) for tree in trees]))
        remaining = min([tree.request.num_remaining for tree in trees])
        size = self._shapes[count].fit_trees(_draft_probs(trees), prices, max_size, remaining)
        # Each branch costs a walk over the KV cache, and the best draft tokens are a chain anyway.
        main_chain_len = size - min(target.branches // count, size // 2)
        for tree in trees:
            tree.pad(size, main_chain_len)


def _draft_probs(trees: Sequence[DraftTree]) -> list[list[float]]:
    return [[node.path_prob for node in tree.chosen[1:]] for tree in trees]


def _with_recomputing(times: Sequence[float], base: int) -> list[float]:
    """Adds to a draft's time that of running its pass's `base` tokens, and half of it, again."""
    per_token = (times[-1] - times[0]) / (len(times) - 1)
    return [
        time + _MISS_RATE * per_token * (base + count / 2) if count else time
        for count, time in enumerate(times)
    ]
