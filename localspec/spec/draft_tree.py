"""One request's proposers, and the tree that their draft tokens form in each step."""

import heapq
from collections.abc import Collection, Sequence

from localspec.backend.interface import KVSequence, SeqBatch
from localspec.spec.proposers.base import Proposer, ProposerInput, ProposerState
from localspec.spec.tree import Node

# A draft token that is less likely than this never pays for its place in the target's pass.
_MIN_PATH_PROB = 0.02


class DraftTree:
    """A request's speculation. It lasts for as long as the request keeps its sequence.

    In each step `start` clears the tree, `expand` adds `nodes` below the `root`, and the tree
    builder puts those that the target is to verify into `chosen`, with parents first.
    """

    def __init__(
        self,
        request: ProposerInput,
        kv: KVSequence,
        proposers: Sequence[Proposer],
        end_tokens: Collection[int],
    ) -> None:
        self.request, self.kv, self.end_tokens = request, kv, end_tokens
        self.error: BaseException | None = None
        self.states: list[ProposerState] = []
        try:
            for proposer in proposers:
                if state := proposer.begin(request, kv):
                    self.states.append(state)
        except Exception as error:
            self.error = error
        self.model_states = [state for state in self.states if state.proposer.curve]
        # The tokens by which the request is ahead of plain decoding, or behind it if negative.
        self.lead, self.num_sampled = 0.0, 0
        self.root = Node(0)
        self.nodes: list[Node] = []
        self.chosen: list[Node] = []
        self.max_depth = self.main_chain_len = 0
        # The earlier tokens that the target runs again in this step's pass.
        self.num_recomputed = 0

    @property
    def disabled_reason(self) -> str | None:
        """Why no draft model or head is at work in this step, if there is one and none is."""
        reasons = [state.disabled_reason for state in self.model_states]
        return reasons[0] if reasons and all(reasons) else None

    @property
    def prefill_seconds(self) -> float:
        """The time that its proposers have spent on the prompt in this step."""
        return sum([state.prefill_seconds for state in self.model_states])

    def start(self, max_depth: int) -> None:
        """Clears the tree for a step, and has the proposers catch up with the sequence."""
        # Without its cycles, the old tree is freed at once and not by the garbage collector.
        for node in (self.root, *self.nodes):
            node.children.clear()
        self.root = Node(self.request.token_ids[-1])
        self.nodes, self.chosen = [], [self.root]
        self.max_depth, self.main_chain_len = max_depth, 0
        self.num_recomputed = self.kv.num_to_recompute
        self.root.can_grow = max_depth > 0
        for state in self.model_states:
            state.prefill_seconds = 0.0
        for state in self.states:
            state.disabled_reason = state.sync()

    def expand(self, node: Node) -> None:
        """Gives a node a child for each token that the proposers now expect after it."""
        odds, sources = node.odds, dict[int, str]()
        for state in self.states:
            if state in node.proposals or (proposal := state.draft(node.path)) is None:
                continue
            proposer, node.proposals[state] = state.proposer, proposal
            if proposer.curve:
                node.prob_before[state] = node.best_prob
            if proposal:
                scale = proposer.stats.odds_scale
                for token, weight in proposal.items():
                    odds[token] = odds.get(token, 0.0) + scale * weight
                # A token is credited to the last proposer that put it first.
                sources[next(iter(proposal))] = proposer.kind
                node.best_prob = max(odds.values()) / (1 + sum(odds.values()))
        if not sources:
            return
        total = 1 + sum(odds.values())
        for token, weight in odds.items():
            child, prob = node.children.get(token), weight / total
            if child or prob * node.path_prob > _MIN_PATH_PROB or prob == node.best_prob:
                child = child or self.add(node, token, self._first_source(node, token))
                child.source = sources.get(token, child.source)
                child.set_prob(prob)

    def expand_new_nodes(self, min_prob: float, budget: int) -> None:
        """Expands up to `budget` new nodes and their descendants, the likeliest first."""
        min_prob = min(1.0, max(min_prob, _MIN_PATH_PROB**0.5))
        waiting = [
            (-node.path_prob, node.path, node)
            for node in self.nodes or (self.root,)
            if not node.proposals and node.path_prob >= min_prob and node.can_grow
        ]
        heapq.heapify(waiting)
        while waiting and budget:
            self.expand(node := heapq.heappop(waiting)[2])
            budget -= 1
            for child in node.children.values():
                if child.path_prob >= min_prob and child.can_grow:
                    heapq.heappush(waiting, (-child.path_prob, child.path, child))

    def add(self, parent: Node, token: int, source: str) -> Node:
        child = parent.children[token] = Node(token, parent, (*parent.path, token))
        child.source = source
        child.can_grow = len(child.path) < self.max_depth and token not in self.end_tokens
        self.nodes.append(child)
        return child

    def own(self, nodes: Sequence[Node]) -> list[Node]:
        """Those of the nodes that belong to this tree."""
        mine = set(self.nodes)
        return [node for node in nodes if node in mine]

    def pad(self, size: int, main_chain_len: int) -> None:
        """Makes `chosen` exactly `size` nodes, which start with a chain of `main_chain_len`.

        Where draft tokens run out, it adds padding: nodes that have no path and are nobody's child.
        """
        root, chain = self.root, [self.root]
        while len(chain) < main_chain_len:
            tip = chain[-1]
            chain.append(tip.best_child() if tip.children else _padding(tip))
        chosen = list(dict.fromkeys([*chain, *self.chosen]))[:size]
        self.chosen = chosen + [_padding(root) for _ in range(size - len(chosen))]
        self.main_chain_len = main_chain_len

    def batch(self) -> SeqBatch:
        """The chosen nodes, as the target's pass takes them."""
        index: dict[Node | None, int] = {None: -1}
        tokens, parents = list[int](), list[int]()
        for node in self.chosen:
            index[node] = len(tokens)
            tokens.append(node.token)
            parents.append(index[node.parent])
        return SeqBatch(self.kv, tokens, len(tokens), parents, self.main_chain_len)

    def _first_source(self, node: Node, token: int) -> str:
        for state in self.states:
            if token in node.proposals.get(state, ()):
                break
        return state.proposer.kind

    def close(self) -> None:
        for state in self.states:
            state.close()


def _padding(parent: Node) -> Node:
    node = Node(parent.token, parent)
    node.path_prob = 0.0
    return node
