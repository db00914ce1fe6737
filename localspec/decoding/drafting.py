"""Grows each step's tree from all the drafters, as far as the planner finds worthwhile."""

import heapq
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from localspec.decoding import planner
from localspec.decoding.chances import Chances
from localspec.decoding.level import Level
from localspec.decoding.sampler import Sampler
from localspec.decoding.tree import Node, best_first
from localspec.drafters.base import Evidence, FreeDrafter

_NEGLIGIBLE_CHANCE = 0.02
_LEAST_VALUE_TO_OPEN = 0.12
_MOST_PASSES = 48


@dataclass(frozen=True)
class Bounds:
    """One step's terms: `prices[k]` for k guesses, `rate` in tokens a second, and its shape."""

    prices: Sequence[float]
    rate: float
    depth: int
    leaves: int


class Drafting:
    """The drafters of one request. Each method gives the guesses to verify, parents first."""

    def __init__(
        self,
        free: Sequence[FreeDrafter],
        levels: Sequence[Level],
        chances: Chances,
        sampler: Sampler,
        end_tokens: Collection[int],
        draws: bool,
    ) -> None:
        """With `draws`, a draft model's token is drawn from its distribution, for `rejection`."""
        self.free = free
        self.levels = levels
        self._chances = chances
        self._sampler = sampler
        self._end_tokens = end_tokens
        self._draws = draws

    def tree(self, root: Node, bounds: Bounds) -> list[Node]:
        """Spends draft passes while one is expected to pay, then keeps the rows that do."""
        self._spread(root, bounds)
        for level in self.levels:
            if level.on_trial:
                self._run(level, root)
        for passes in itertools.count():
            guesses = best_first(root, len(bounds.prices) - 1, bounds.leaves)
            values = [node.value for node in guesses]
            nodes = [node for node in (root, *guesses) if self._can_grow(node, bounds.depth)]
            offers = [
                level.offer(nodes, values, bounds.prices, bounds.rate) for level in self.levels
            ]
            best = max(filter(None, offers), key=lambda offer: offer.net, default=None)
            # At the very end of its context a model offers passes that tell nothing.
            if best is None or passes == _MOST_PASSES:
                break
            self._run(best.level, best.node)
            self._spread(root, bounds)
        return guesses[: planner.best_count(values, bounds.prices)[0]]

    def committed_chain(self, root: Node, bounds: Bounds) -> list[Node]:
        """For `rejection`: decides on each guess before drawing it, and never takes one back."""
        chain, tip = list[Node](), root
        while len(chain) < len(bounds.prices) - 1 and self._can_grow(tip, bounds.depth):
            prices = bounds.prices[len(chain) :]
            self._ask(tip)
            for level in self.levels:
                values = [tip.value * tip.best_chance]
                if level.on_trial or level.offer([tip], values, prices, bounds.rate):
                    self._run(level, tip)
            chance = tip.best_chance
            # The guesses that may follow count towards a row that pays only in company.
            hoped = [tip.value * chance**k for k in range(1, len(prices))]
            if not tip.children or not planner.best_count(hoped, prices)[0]:
                break
            tip = self._commit(tip)
            chain.append(tip)
        tip.children.clear()
        return chain

    def fixed_chain(self, root: Node, length: int) -> list[Node]:
        """The classic method: `length` tokens of the largest draft model, whatever they cost."""
        level, chain, tip = self.levels[-1], list[Node](), root
        while self._can_grow(tip, length) and level.model.has_room():
            level.model.run(tip.path)
            self._ask(tip)
            if not tip.children:
                break
            tip = self._commit(tip, level.model.best(tip.path))
            chain.append(tip)
        tip.children.clear()
        return chain

    def _commit(self, node: Node, choice: int | None = None) -> Node:
        """Leaves the node with one child: a drawn token, the given one, or the likeliest."""
        best = max(node.children.values(), key=lambda child: child.chance)
        proposal, source = None, "draft" if choice is not None else best.source
        if self._draws and node.level:
            model = self.levels[node.level - 1].model
            proposal, source = self._sampler.proposal(*model.top(node.path)), "draft"
            choice = self._sampler.pick(proposal)
        node.children.clear()
        child = node.add(best.token if choice is None else choice, source, best.chance)
        child.proposal = proposal
        return child

    def _run(self, level: Level, tip: Node) -> None:
        """One pass of a draft model, which also shows its view of the nodes on the way."""
        level.run(tip.path)
        for node in tip.lineage():
            if node.level < level.number and level.model.knows(node.path):
                outlook, before = level.outlook(node), node.best_chance
                self._ask(node)
                outlook.record(before, node.best_chance)

    def _spread(self, root: Node, bounds: Bounds) -> None:
        """Asks the free drafters at each node that is valuable enough to have a useful child."""
        floor = max(_LEAST_VALUE_TO_OPEN, planner.cheapest_row(bounds.prices))
        waiting = [(-n.value, n.path, n) for n in (root, *root.descendants()) if not n.evidence]
        heapq.heapify(waiting)
        budget = len(bounds.prices)
        while waiting and budget:
            node = heapq.heappop(waiting)[2]
            if node.parent and node.value < floor:
                break
            if self._can_grow(node, bounds.depth):
                self._ask(node)
                budget -= 1
                for child in node.children.values():
                    heapq.heappush(waiting, (-child.value, child.path, child))

    def _ask(self, node: Node) -> None:
        """Gives the node a child for each token that the drafters now expect after it."""
        if node.evidence:
            guesses = dict(node.evidence[-1].guesses)
        else:
            guesses = {d.name: said for d in self.free if (said := d.guess(node.path))}
        for level in self.levels:
            if level.number > node.level and level.model.knows(node.path):
                node.level = level.number
                ids, logits = level.model.top(node.path)
                beliefs = self._sampler.foresee(ids, logits, len(node.path))
                if said := level.model.guesses(ids, beliefs):
                    guesses[level.name] = said
        evidence = Evidence(node.level, guesses)
        chances = evidence.chances = self._chances.predict(evidence)
        node.evidence.append(evidence)
        node.best_chance = max(chances.values(), default=0.0)
        for token, chance in chances.items():
            if chance > _NEGLIGIBLE_CHANCE or chance == node.best_chance or token in node.children:
                node.add(token, evidence.source_of(token), chance)

    def _can_grow(self, node: Node, depth: int) -> bool:
        return len(node.path) < depth and not (node.parent and node.token in self._end_tokens)
