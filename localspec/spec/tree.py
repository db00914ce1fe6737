"""The tree of guesses below the last token. A chain is a tree without branches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

Path = tuple[int, ...]
Odds = dict[int, float]
"""Guessed tokens, the best first, each with its odds against all of them being wrong."""


@dataclass(eq=False, slots=True)
class Node:
    """A guessed token.

    `path` leads from the root to this node, `chance` is that of being right if the parent is, and
    `value` the product of the chances along the path. `said` has each drafter's guesses at the next
    token, `chances` what they come to, and `before` the best of those until a drafter's pass came
    here. Under the rejection rule, `proposal` is what the token was drawn from.
    """

    token: int
    parent: "Node | None" = None
    path: Path = ()
    source: str = "target"
    chance: float = 1.0
    value: float = 1.0
    children: dict[int, "Node"] = field(default_factory=dict)
    said: dict[object, Odds] = field(default_factory=dict)
    before: dict[object, float] = field(default_factory=dict)
    chances: dict[int, float] = field(default_factory=dict)
    best_chance: float = 0.0
    proposal: dict[int, float] | None = None

    def add(self, token: int, source: str, chance: float) -> "Node":
        """The child with this token. Drafters that agree share one node."""
        child = self.children.get(token)
        if child is None:
            child = self.children[token] = Node(token, self, (*self.path, token))
        child.source, child.chance = source, chance
        child._revalue(self.value)
        return child

    def best_child(self) -> "Node":
        return max(self.children.values(), key=attrgetter("chance"))

    def descendants(self) -> list["Node"]:
        """Parents first."""
        nodes = list(self.children.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def lineage(self) -> list["Node"]:
        """The nodes from the root to this one."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def _revalue(self, above: float) -> None:
        self.value = above * self.chance
        for child in self.children.values():
            child._revalue(self.value)


def best_first(roots: Sequence[Node], count: int, branches: int) -> dict[Node, Node]:
    """The most valuable guesses of all the trees, each with its root.

    However many are taken from the front, they make trees with at most `branches` in all.
    """
    root_of: dict[Node | None, Node] = {root: root for root in roots}
    chosen: dict[Node, Node] = {}
    inner = set[Node | None]()
    guesses = [node for root in roots for node in root.descendants()]
    for node in sorted(guesses, key=attrgetter("value"), reverse=True):
        if len(chosen) == count:
            break
        if node.parent in root_of and (branches or node.parent not in inner):
            branches -= node.parent in inner
            inner.add(node.parent)
            chosen[node] = root_of[node] = root_of[node.parent]
    return chosen
