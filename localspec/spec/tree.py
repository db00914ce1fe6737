"""The nodes of a tree of draft tokens. A chain is a tree without branches."""

from collections.abc import Iterable
from operator import attrgetter

Path = tuple[int, ...]
"""The draft tokens from the root down to a node. The root's path is empty."""
Odds = dict[int, float]
"""Draft tokens, the best first, each with its odds against all of them being wrong."""


class Node:
    """A draft token, or at the root the last token of the sequence."""

    __slots__ = (
        "accept_prob",
        "best_prob",
        "can_grow",
        "children",
        "distribution",
        "odds",
        "parent",
        "path",
        "path_prob",
        "prob_before",
        "proposals",
        "source",
        "token",
    )

    def __init__(self, token: int, parent: "Node | None" = None, path: Path = ()) -> None:
        self.token, self.parent, self.path = token, parent, path
        self.children: dict[int, Node] = {}
        self.can_grow = True
        # The kind of proposer that it came from.
        self.source = "target"
        # The probability that it is accepted if its parent is, and the product along its path.
        self.accept_prob = self.path_prob = 1.0
        # Under the rejection rule, the distribution that the token was drawn from.
        self.distribution: dict[int, float] | None = None
        # What each proposer expects next, the scaled sum of that, and the best token's probability.
        self.proposals: dict[object, Odds] = {}
        self.odds: Odds = {}
        self.best_prob = 0.0
        # For each proposer that runs passes, what `best_prob` was before it spoke.
        self.prob_before: dict[object, float] = {}

    def set_prob(self, accept_prob: float) -> None:
        assert self.parent
        self.accept_prob, self.path_prob = accept_prob, self.parent.path_prob * accept_prob
        for child in self.children.values():
            child.set_prob(child.accept_prob)

    def best_child(self) -> "Node":
        return max(self.children.values(), key=attrgetter("accept_prob"))

    def lineage(self) -> list["Node"]:
        """The nodes from the root to this one."""
        return [*self.parent.lineage(), self] if self.parent else [self]


def best_first(nodes: Iterable[Node], count: int, max_branches: int) -> list[Node]:
    """Chooses the likeliest draft nodes, which may be of several trees. Parents must come first.

    However many are taken from the front of the result, they form trees with at most
    `max_branches` leaves beyond each tree's first.
    """
    has_child: dict[Node | None, bool] = {}
    chosen: list[Node] = []
    for node in sorted(nodes, key=attrgetter("path_prob"), reverse=True):
        if len(node.path) > 1 and node.parent not in has_child:
            continue
        if has_child.get(node.parent):
            if not max_branches:
                continue
            max_branches -= 1
        has_child[node.parent], has_child[node] = True, False
        chosen.append(node)
    return chosen[:count]
