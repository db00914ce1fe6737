"""Grows each text's tree from all its drafters, as far as is worthwhile."""

import heapq
from collections.abc import Collection, Sequence

from localspec.sampling.request import Request
from localspec.spec import pricing
from localspec.spec.proposers.base import DraftRequest
from localspec.spec.stats import ProposerStats, Voice
from localspec.spec.tree import Node, best_first

# A guess below this value never pays for its row, and children of one below its root neither.
_LEAST_VALUE = 0.02
# Learning a time takes time, so of passes under so many seconds only a step's first is timed.
_QUICK = 0.002


class DraftTree:
    """One request's drafters, the cheapest first, and its tree in this step."""

    def __init__(self, request: Request, voices: Sequence[Voice], ends: Collection[int]) -> None:
        self.request, self.voices, self._ends = request, voices, ends
        self.root, self.depth, self.trunk = Node(0), 0, 0

    def can_grow(self, node: Node) -> bool:
        return len(node.path) < self.depth and not (node.parent and node.token in self._ends)

    def ask(self, node: Node) -> None:
        """Gives the node a child for each token that the drafters now expect after it."""
        for voice in self.voices:
            if voice.record in node.said or (said := voice.follower.guess(node.path)) is None:
                continue
            if voice.record.curve:
                node.before[voice.record] = max(self._weigh(node)[0].values(), default=0.0)
            node.said[voice.record] = said
        if not any(node.said.values()):
            return
        node.chances, sources = self._weigh(node)
        node.best_chance = max(node.chances.values(), default=0.0)
        for token, chance in node.chances.items():
            if chance > _LEAST_VALUE or chance == node.best_chance or token in node.children:
                node.add(token, sources[token], chance)

    def spread(self, floor: float, budget: int) -> None:
        """Asks at each new node whose value is above `floor`, the best first."""
        floor = min(1.0, max(floor, _LEAST_VALUE**0.5))
        nodes = [self.root]
        for node in nodes:
            nodes += [child for child in node.children.values() if child.value >= floor]
        waiting = sorted([(-node.value, node.path, node) for node in nodes if not node.said])
        while waiting and budget:
            if self.can_grow(node := heapq.heappop(waiting)[2]):
                self.ask(node)
                budget -= 1
                for child in node.children.values():
                    if child.value >= floor:
                        heapq.heappush(waiting, (-child.value, child.path, child))

    def _weigh(self, node: Node) -> tuple[dict[int, float], dict[int, str]]:
        """Each guess's chance, and the kind of the costliest drafter to have put it first."""
        odds: dict[int, float] = {}
        sources: dict[int, str] = {}
        for voice in self.voices:
            if said := node.said.get(voice.record):
                trust, kind = voice.record.trust, voice.record.source.kind
                sources[next(iter(said))] = kind
                for token, weight in said.items():
                    odds[token] = odds.get(token, 0.0) + weight * trust
                    sources.setdefault(token, kind)
        total = 1 + sum(odds.values())
        return {token: weight / total for token, weight in odds.items()}, sources


Wish = tuple[DraftTree, Voice, Node]


class TreeBuilder:
    """One step's terms: `prices[k]` is that of the pass with k guesses, and `rate` of a second.

    `shared` is set where other texts wait for this step. `seconds` is spent in drafters' passes.
    """

    def __init__(self, prices: list[float], rate: float, shared: bool) -> None:
        self.prices, self.rate, self._shared = prices, rate, shared
        self.seconds = 0.0
        self._spent: set[Voice] = set()
        self._row_prices: dict[int, float] = {}

    def row_price(self, count: int = 0) -> float:
        if count not in self._row_prices:
            self._row_prices[count] = pricing.row_price(self.prices, count)
        return self._row_prices[count]

    def trees(self, plans: Sequence[DraftTree], branches: int) -> tuple[dict[Node, Node], int]:
        """Spends drafters' passes while one is expected to pay.

        Gives the guesses, the best first and each with its root, and how many are worth a row.
        """
        roots, most = {plan.root: plan for plan in plans}, len(self.prices) - 1
        awake = (voice for plan in plans for voice in plan.voices if not voice.asleep)
        records = dict.fromkeys(voice.record for voice in awake if voice.record.curve)
        while True:
            for plan in plans:
                plan.spread(self.row_price(), most)
            guesses = best_first(list(roots), most, branches)
            values = [node.value for node in guesses]
            count = pricing.best_count(values, self.prices)
            if not records:
                return guesses, count
            row = values[-1] if values and count == most else self.row_price(count)
            nodes = {plan: [root] for root, plan in roots.items()}
            for node, root in guesses.items():
                nodes[roots[root]].append(node)
            offers = [self._offer(record, nodes, row) for record in records]
            net, wishes = max(offers, key=lambda offer: offer[0])
            if net <= 0:
                return guesses, count
            self._run(wishes)

    def chain(self, plan: DraftTree, fixed: bool) -> list[Node]:
        """Decides on each guess before it is known, and never takes one back.

        The rejection rule needs that. A `fixed` chain is the classic method, whatever it costs.
        """
        chain, tip = list[Node](), plan.root
        while len(self.prices) > 1 and plan.can_grow(tip):
            plan.ask(tip)
            for voice in plan.voices:
                row = self.row_price()
                wanted = voice.record.curve and not voice.asleep and voice.record not in tip.said
                wanted = wanted and voice.follower.reaches(tip.path)
                if wanted and (fixed or self._offer(voice.record, {plan: [tip]}, row)[0] > 0):
                    self._run([(plan, voice, tip)])
            # The guesses that may follow count towards a row that pays only in company.
            hoped = [tip.value * tip.best_chance**k for k in range(1, len(self.prices))]
            if not tip.children or not (fixed or pricing.best_count(hoped, self.prices)):
                break
            chain.append(tip := _commit(plan, tip))
            del self.prices[0]
            self._row_prices.clear()
        tip.children.clear()
        return chain

    def try_out(self, plan: DraftTree, voice: Voice) -> None:
        """A sleeper pays for what its pass truly took, so a quick one earns the next."""
        before = self.seconds + voice.follower.reading_seconds
        self._run([(plan, voice, plan.root)])
        voice.record.credit -= self.rate * (self.seconds + voice.follower.reading_seconds - before)

    def _run(self, wishes: Sequence[Wish]) -> None:
        """One pass of one drafter, which also shows its view of the nodes on the way."""
        record = wishes[0][1].record
        rows = 0
        if record.width:
            needs = (
                v.follower.rows(tip.path) + max(0, v.follower.lag() - 1) for _, v, tip in wishes
            )
            times, texts = wishes[0][1].times, len(wishes)
            rows = record.width.for_draft(max(needs), times[texts - 1 :: texts] or times[-1:])
        asks = [
            DraftRequest(voice.follower, tip.path, voice.window, rows) for _, voice, tip in wishes
        ]
        work = record.source.run(asks, self._shared)
        self.seconds += work.seconds
        timed = work.seconds > _QUICK or any(not ask.path for ask in asks)
        if record.curve and (record.width.tells(work.rows) if record.width else timed):
            record.curve.observe(work.rows, work.held, len(asks), work.seconds)
        for plan, voice, tip in wishes:
            # New nodes are asked in their turn, but a block also speaks of those that have been.
            below = tip.descendants() if voice.follower.span() > 1 else ()
            for node in (*tip.lineage(), *(node for node in below if node.said)):
                if record not in node.said:
                    plan.ask(node)
            if record not in tip.said:
                self._spent.add(voice)

    def _offer(
        self, record: ProposerStats, nodes: dict[DraftTree, list[Node]], row: float
    ) -> tuple[float, list[Wish]]:
        """What the drafter's best pass would net, with one node from each text that gains by it."""
        net, rows, wishes = 0.0, 0, list[Wish]()
        for plan, known in nodes.items():
            voice = next((v for v in plan.voices if v.record is record), None)
            if not voice or voice.asleep or voice in self._spent:
                continue
            unseen = [node for node in known if record not in node.said and plan.can_grow(node)]
            if not (unseen := [node for node in unseen if voice.follower.reaches(node.path)]):
                continue
            tip = max(unseen, key=lambda node: node.value * (1 - node.best_chance))
            gain = voice.gain(tip.value, tip.best_chance, record.lift, row)
            own = voice.follower.rows(tip.path)
            # A cheaper drafter's guesses ride along where a row costs less than it will tell.
            while tip.children and (child := tip.best_child()) in unseen:
                more = pricing.pass_gain(child.value, child.best_chance, record.lift, row)
                if more <= self.rate * (voice.time(rows + own + 1) - voice.time(rows + own)):
                    break
                tip, own, gain = child, own + 1, gain + more
            # The first row bears the pass's own cost, which all the texts share.
            if gain > self.rate * (voice.time(rows + own + 1) - voice.time(rows + 1)):
                rows, net = rows + own, net + gain
                wishes.append((plan, voice, tip))
        return (net - self.rate * wishes[0][1].time(rows) if wishes else 0.0), wishes


def _commit(plan: DraftTree, node: Node) -> Node:
    """Leaves the node with one child: the likeliest, or for the rejection rule a drawn one."""
    best = node.best_child()
    token, source, proposal = best.token, best.source, None
    for voice in plan.voices[::-1] if plan.request.options["verify"] == "rejection" else ():
        if proposal := voice.follower.proposal(node.path):
            token, source = plan.request.sampler.pick(proposal), voice.record.source.kind
            break
    node.children.clear()
    child = node.add(token, source, best.chance)
    child.proposal = proposal
    return child
