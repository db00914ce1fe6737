"""Grows the draft trees of one step, running proposers' passes for as long as they pay."""

from collections.abc import Sequence
from typing import NamedTuple

from localspec.spec import gating
from localspec.spec.draft_tree import DraftTree
from localspec.spec.pricing import Prices, pass_gain
from localspec.spec.proposers.base import DraftRequest, Proposer, ProposerState
from localspec.spec.tree import Node, best_first


class Expansion(NamedTuple):
    """A node at which a proposer's next pass is to draft."""

    tree: DraftTree
    state: ProposerState
    node: Node


class TreeBuilder:
    """The planner of one step. `seconds` is the time that proposers' passes have taken so far.

    If `others_wait` for this step, a long prefill of a draft model is spread over several.
    """

    def __init__(self, prices: Prices, others_wait: bool) -> None:
        self.prices, self._others_wait = prices, others_wait
        self.seconds = 0.0
        # The states that may run passes in this step.
        self._enabled: dict[ProposerState, gating.PassCosts] = {}

    def enable_proposers(self, tree: DraftTree, num_requests: int, always: bool) -> None:
        """Enables the request's draft models and heads that are worth their time."""
        for state in tree.model_states:
            if state.disabled_reason:
                continue
            state.token_price = self.prices.of_token()
            costs = self._enabled[state] = gating.PassCosts(state, self.prices.rate)
            if always:
                state.window = len(tree.request.token_ids)
            elif gating.review(state, costs, self.prices, num_requests):
                self._probe(tree, state)
            if state.disabled_reason:
                self._enabled.pop(state, None)

    def grow(self, trees: Sequence[DraftTree], max_branches: int) -> tuple[list[Node], int]:
        """Gives the draft nodes of all trees, the likeliest first, and how many pay to verify."""
        prices = self.prices
        proposers = dict.fromkeys(state.proposer for state in self._enabled)
        while True:
            nodes: list[Node] = []
            for tree in trees:
                tree.expand_new_nodes(prices.of_token(), prices.max_tokens)
                nodes += tree.nodes
            nodes = best_first(nodes, prices.max_tokens, max_branches)
            count = prices.best_count([node.path_prob for node in nodes])
            # In a full pass, a new draft token takes the place of the last one.
            is_full = 0 < count == prices.max_tokens
            token_price = nodes[-1].path_prob if is_full else prices.of_token(count)
            best_net, best = 0.0, list[Expansion]()
            for proposer in proposers:
                net, expansions = self._best_pass(proposer, trees, nodes, token_price)
                if net > best_net:
                    best_net, best = net, expansions
            if not best:
                return nodes, count
            self._run(best)

    def grow_chain(self, tree: DraftTree, always: bool) -> None:
        """Chooses a chain, deciding on each token before it is drawn and never taking one back.

        The rejection rule needs that. With `always`, the chain has its full length at any cost.
        """
        prices, tip = self.prices, tree.root
        while prices.max_tokens and tip.can_grow:
            tree.expand(tip)
            for state in tree.model_states:
                if self._can_draft(state, tip) and (always or self._pays_alone(state, tip)):
                    self._run([Expansion(tree, state, tip)])
            # The tokens that may follow count towards one that pays only in company.
            hoped = (tip.path_prob * tip.best_prob**k for k in range(1, prices.max_tokens + 1))
            if not tip.children or not (always or prices.best_count(hoped)):
                break
            tree.chosen.append(tip := _draw_child(tree, tip))
            prices.commit()
        tip.children.clear()

    def _pays_alone(self, state: ProposerState, node: Node) -> bool:
        gain, _, _ = self._best_node(state, [node], self.prices.of_token(), 0)
        return gain > self._enabled[state].of(state.batch_size(node.path))

    def _can_draft(self, state: ProposerState, node: Node) -> bool:
        return state in self._enabled and state not in node.proposals and state.reaches(node.path)

    def _best_pass(
        self, proposer: Proposer, trees: Sequence[DraftTree], nodes: list[Node], token_price: float
    ) -> tuple[float, list[Expansion]]:
        """A proposer's best pass, with one node of each tree that gains by it, and its net gain."""
        total, num_tokens, expansions = 0.0, 0, list[Expansion]()
        for tree in trees:
            for state in tree.model_states:
                if state.proposer is not proposer or not (costs := self._enabled.get(state)):
                    continue
                own = nodes if len(trees) == 1 else tree.own(nodes)
                gain, node, size = self._best_node(
                    state, [tree.root, *own], token_price, num_tokens
                )
                # The first token bears the cost of the pass itself, which all the requests share.
                if node and gain > costs.of(num_tokens + size + 1) - costs.of(num_tokens + 1):
                    total, num_tokens = total + gain, num_tokens + size
                    expansions.append(Expansion(tree, state, node))
        if not expansions:
            return 0.0, expansions
        return total - self._enabled[expansions[0].state].of(num_tokens), expansions

    def _best_node(
        self, state: ProposerState, nodes: Sequence[Node], token_price: float, beside: int
    ) -> tuple[float, Node | None, int]:
        """The gain, the node and the batch size of a state's best pass, `beside` other tokens."""
        tip, most = None, -1.0
        for node in nodes:
            room = node.path_prob * (1 - node.best_prob)
            if room > most and node.can_grow and self._can_draft(state, node):
                tip, most = node, room
        if not tip:
            return 0.0, None, 0
        accept_gain, costs = state.proposer.stats.accept_gain, self._enabled[state]
        gain = pass_gain(tip.path_prob, tip.best_prob, accept_gain, token_price, state.block_size())
        size = state.batch_size(tip.path)
        # A cheaper proposer's tokens join the pass where one more costs less than it will tell.
        while tip.children and (child := tip.best_child()) in nodes:
            more = pass_gain(child.path_prob, child.best_prob, accept_gain, token_price)
            pays = more > costs.of(beside + size + 1) - costs.of(beside + size)
            if not (pays and child.can_grow and self._can_draft(state, child)):
                break
            tip, size, gain = child, size + 1, gain + more
        return gain, tip, size

    def _probe(self, tree: DraftTree, state: ProposerState) -> None:
        """Runs a disabled proposer once, and subtracts the measured time from its probe budget.

        A fast proposer is therefore probed more often.
        """
        assert state.proposer.curve
        state.proposer.curve.observe_next()
        before = self.seconds + state.prefill_seconds
        self._run([Expansion(tree, state, tree.root)])
        seconds = self.seconds + state.prefill_seconds - before
        state.proposer.stats.probe_budget -= self.prices.rate * seconds

    def _run(self, expansions: Sequence[Expansion]) -> None:
        """Runs one pass of one proposer, and adds what it drafts at each node on the way."""
        proposer, count = expansions[0].state.proposer, len(expansions)
        costs = self._enabled[expansions[0].state]
        requests = [DraftRequest(state, node.path) for _, state, node in expansions]
        if proposer.shape:
            needed = max(
                state.batch_size(path) + max(0, state.num_uncomputed_tokens() - 1)
                for state, path in requests
            )
            proposer.shape.fit_draft(needed, costs.times[count - 1 :: count] or costs.times[-1:])
        num_tokens, num_cached, seconds = proposer.run(requests, self._others_wait)
        self.seconds += seconds
        extra = seconds - costs.of(max(1, num_tokens)) / self.prices.rate
        if proposer.curve and (not proposer.shape or proposer.shape.record(num_tokens, extra)):
            proposer.curve.observe(num_tokens, num_cached, count, seconds)
        for tree, state, tip in expansions:
            nodes = tip.lineage()
            if state.block_size() > 1:
                # A block also drafts at the deeper nodes. New ones are expanded in their turn.
                nodes += [node for node in tree.nodes if node.proposals]
            for node in nodes:
                if state not in node.proposals:
                    tree.expand(node)
            if state not in tip.proposals:
                del self._enabled[state]


def _draw_child(tree: DraftTree, node: Node) -> Node:
    """Leaves a node with one child: the likeliest, or under the rejection rule a drawn one."""
    best = node.best_child()
    token, source, distribution = best.token, best.source, None
    if tree.request.options["verify"] == "rejection":
        for state in reversed(tree.states):
            if distribution := state.distribution(node.path):
                token, source = tree.request.sampler.pick(distribution), state.proposer.kind
                break
    node.children.clear()
    child = tree.add(node, token, source)
    child.distribution = distribution
    child.set_prob(best.accept_prob)
    return child
