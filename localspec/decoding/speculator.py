"""What one loaded model has learned about speculating, and the plan for each of its steps."""

from collections.abc import Collection, Sequence

from localspec.decoding.chances import Chances
from localspec.decoding.context import Context, Logits
from localspec.decoding.curve import CostCurve
from localspec.decoding.drafting import Bounds, Drafting
from localspec.decoding.level import Level
from localspec.decoding.planner import Pace
from localspec.decoding.request import Request
from localspec.decoding.tree import Node
from localspec.drafters.base import FreeDrafter
from localspec.drafters.lookup import Lookup, Prediction
from localspec.drafters.model import DraftModel
from localspec.drafters.successors import Successors


class Speculator:
    def __init__(
        self,
        target: Context,
        curve: CostCurve,
        drafts: Sequence[DraftModel],
        end_tokens: Collection[int],
        custom: Sequence[FreeDrafter] = (),
    ) -> None:
        """`drafts` go from the largest to the smallest."""
        self.curve = curve
        self.levels = [Level(model, n) for n, model in enumerate(reversed(drafts), start=1)]
        self.chances = Chances()
        self.successors = Successors()
        self.free: list[FreeDrafter] = [Lookup(), self.successors, *custom]
        self.max_leaves = target.max_leaves
        self._target = target
        self._end_tokens = end_tokens
        self._pace = Pace()

    @property
    def asleep(self) -> str | None:
        """Why no draft model is at work, if there is one and none is."""
        reasons = [level.asleep for level in self._drafting.levels]
        return reasons[0] if reasons and all(reasons) else None

    @property
    def draft_seconds(self) -> float:
        return sum(level.model.context.seconds for level in self.levels)

    @property
    def draft_prompt_seconds(self) -> float:
        return sum(level.model.prompt_seconds for level in self.levels)

    def begin(self, request: Request) -> None:
        """Turns to a request, whose `text` the drafters then follow as it grows."""
        mode = request.options.speculation
        free = list(self.free) if mode in ("auto", "lookup") else []
        if free and request.prediction:
            free.append(Prediction(request.text[: request.prompt_length], request.prediction))
        levels = [] if mode in ("off", "lookup", 0) else self.levels
        for drafter in free:
            drafter.begin(request.text)
        for level in levels:
            level.model.begin(request.text, request.prompt_length, request.interrupt)
            level.asleep = None if mode != "auto" else level.asleep
        draws = request.options.verify == "rejection"
        self._request = request
        self._drafting = Drafting(
            free, levels, self.chances, request.sampler, self._end_tokens, draws
        )

    def draft(self, root: Node) -> list[Node]:
        """The guesses that this step should verify, parents first."""
        request, drafting = self._request, self._drafting
        length, mode = len(request.text), request.options.speculation
        rows = min(self._target.max_rows, self._target.size - length + 1)
        depth = min(rows, request.remaining) - 1
        if depth < 1 or not (drafting.free or drafting.levels):
            return []
        for drafter in drafting.free:
            drafter.advance()
        for level in drafting.levels:
            level.model.advance()
        if isinstance(mode, int):
            return drafting.fixed_chain(root, min(mode, depth))
        times = self.curve.hopeful_times(length)[:rows]
        if len(times) < 2:
            return []
        for level in drafting.levels:
            trust = self.chances.trust(level.name)
            level.review(times, length - request.prompt_length, request.remaining, trust)
        rate = self._pace.speedup / times[0]
        bounds = Bounds([rate * time for time in times], rate, depth, self.max_leaves)
        if request.options.verify == "rejection":
            return drafting.committed_chain(root, bounds)
        return drafting.tree(root, bounds)

    def learn(self, rows: Sequence[Node], logits: Logits, tokens: Sequence[int]) -> None:
        """Takes in a verified tree and the `tokens` that came of it, before they join the text."""
        text, node, free = self._request.text, rows[0], self._drafting.free
        for row, verified in enumerate(rows if self.successors in free else ()):
            self.successors.remember((*text[-2:], *verified.path)[-2:], logits[row])
        for token in tokens:
            if not isinstance(self._request.options.speculation, int):
                self.chances.learn(node.evidence, token)
            for level in self._drafting.levels:
                level.model.learn(node.path, token, logits[rows.index(node)])
            node = node.children.get(token, node)

    def record(self, rows: Sequence[Node], target_seconds: float, draft_seconds: float) -> float:
        """Takes in a step's timings, and gives the time of a one-row pass at this point."""
        length = len(self._request.text)
        self.curve.observe(len(rows), length, target_seconds)
        times = self.curve.times(length)
        if self._drafting.free and len(rows) <= len(times):
            expected = sum(node.value for node in rows)
            self._pace.record(expected, (times[len(rows) - 1] + draft_seconds) / times[0])
        return times[0]

    def forget_text(self) -> None:
        """Empties all that remembers text, as a benchmark must between prompts."""
        self.successors.clear()
        self._pace = Pace()
        for level in self.levels:
            level.model.context.truncate(0)
