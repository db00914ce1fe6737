"""The tree of guesses below the last token. A chain is a tree without branches."""

from dataclasses import dataclass, field

from localspec.drafters.base import Evidence


@dataclass(eq=False, slots=True)
class Node:
    """A guessed token.

    `path` leads from the root to this node, `chance` is that of being right if the parent is, and
    `value` the product of the chances along the path. `evidence` is what the drafters said of the
    next token, each time that they were asked, and `level` counts the draft models up to the
    largest that has spoken. Under the rejection rule, `proposal` is what the token was drawn from.
    """

    token: int
    parent: "Node | None" = None
    path: tuple[int, ...] = ()
    source: str = "target"
    chance: float = 1.0
    value: float = 1.0
    children: dict[int, "Node"] = field(default_factory=dict)
    evidence: list[Evidence] = field(default_factory=list)
    level: int = 0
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


def best_first(root: Node, count: int, max_leaves: int) -> list[Node]:
    """The most valuable guesses. Any prefix of the list is a tree of at most `max_leaves`."""
    chosen: list[Node] = []
    childless, inner = {root}, set[Node | None]()
    for node in sorted(root.descendants(), key=lambda node: -node.value):
        if len(chosen) == count:
            break
        if node.parent in childless:
            childless.remove(node.parent)
            inner.add(node.parent)
        elif node.parent not in inner or len(childless) == max_leaves:
            continue
        childless.add(node)
        chosen.append(node)
    return chosen
