"""The one decode loop. Plain decoding is the case of an empty draft, and one text of a batch."""

import contextlib
from collections.abc import Callable, Collection, Sequence

from localspec.backend.image_chunks import whole
from localspec.backend.interface import MAX_ROWS, KVAllocator, ModelContext, Outputs, SeqBatch
from localspec.engine.lane import DecodeOutput, Lane, PrefillOutput, Result
from localspec.errors import DecodeError
from localspec.spec.controller import SpecController
from localspec.spec.tree import Node
from localspec.spec.tree_builder import DraftTree
from localspec.spec.verify import verify

# A model that cannot be cut gets a checkpoint so often along a prompt, and two so far from its end.
# Templates rewrite the last few tokens once the reply is history, and a question may be changed.
_CHECKPOINT_SPACING, _CHECKPOINT_MARGINS = 512, (12, 96)


class ModelRunner:
    def __init__(
        self,
        target: ModelContext,
        allocator: KVAllocator,
        spec_controller: SpecController,
        ends: Collection[int],
        clock: Callable[[], float],
    ) -> None:
        self.target, self.spec_controller, self.ends = target, spec_controller, ends
        self._allocator, self._clock = allocator, clock

    def step(self, lanes: Sequence[Lane], spare_cells: int) -> dict[Lane, Result]:
        """One pass: a tree for each text that is being written, and slices of the prompts.

        Guesses take at most `spare_cells`. What fails for one text is that text's result alone.
        """
        began, read_before = self._clock(), {lane: lane.reading_seconds for lane in lanes}
        results: dict[Lane, Result] = {}
        plans = self._plans(lanes, results)
        slices = self._slices([lane for lane in lanes if not lane.writing], bool(plans))
        beside = sum(len(part.tokens) for part in slices.values())
        most = max(0, min(MAX_ROWS - len(lanes), spare_cells))
        if self.target.recurrent and len(plans) + len(slices) > 1:
            # llama.cpp runs texts of unequal lengths in separate passes, and between those it moves
            # recurrent states without the copies that would undo a guess.
            most = 0
        # A head that attends to the target's cache runs only if that has a cell free.
        self._allocator.ensure_free(len(plans))
        try:
            drafted, drafting = self.spec_controller.draft(list(plans.values()), beside, most)
        except DecodeError as error:
            served = [lane for lane in plans if any(v.record.curve for v in plans[lane].voices)]
            return results | dict.fromkeys(served or lanes, error)
        trees = dict(zip(plans, drafted, strict=True))

        parts = {lane: _rows_of(lane, tree) for lane, tree in trees.items()} | slices
        self._allocator.ensure_free(beside + sum(map(len, drafted)))
        passed = self.target.run(list(parts.values())) if parts else []
        kept: dict[Lane, Sequence[int]] = {}
        for lane, logits in zip(parts, passed, strict=True):
            try:
                if len(logits):
                    results[lane], kept[lane] = self._verify(lane, trees.get(lane), logits)
                else:
                    results[lane] = PrefillOutput(len(lane.slot.tokens), len(parts[lane].tokens))
            except Exception as error:
                results[lane] = error
        # Only now, since going back may take a pass, which would overwrite the others' logits.
        for lane in trees:
            if lane in kept:
                lane.slot.keep(kept[lane])
            else:
                lane.slot.truncate(0)
        # A prompt that is only read ahead is read by the drafters too.
        for lane in (lane for lane in slices if not lane.unread):
            lane.plan = self.spec_controller.begin(lane.request, lane.slot)
            with contextlib.suppress(DecodeError):  # The reply that needs them will meet it.
                self.spec_controller.catch_up(lane.plan)

        reading = {lane: lane.reading_seconds - read_before[lane] for lane in lanes}
        plain = seconds = self._clock() - began - sum(reading.values())
        if plans and not slices:
            rows = [node for tree in drafted for node in tree]
            plain = self.spec_controller.record(list(plans.values()), rows, seconds, drafting)
        for lane, result in results.items():
            if isinstance(result, PrefillOutput | DecodeOutput):
                result.seconds = seconds + sum(reading.values()) - reading[lane]
            if isinstance(result, DecodeOutput):
                result.plain_seconds, result.draft_prompt_seconds = plain, reading[lane]
        return results

    def _plans(self, lanes: Sequence[Lane], results: dict[Lane, Result]) -> dict[Lane, DraftTree]:
        plans = {}
        for lane in (lane for lane in lanes if lane.writing):
            try:
                lane.plan = lane.plan or self.spec_controller.begin(lane.request, lane.slot)
                self.spec_controller.prepare(lane.plan)
                plans[lane] = lane.plan
            except BaseException as error:  # A user's drafter may raise anything.
                results[lane] = error
        return plans

    def _slices(self, lanes: Sequence[Lane], others_wait: bool) -> dict[Lane, SeqBatch]:
        """The next tokens of the prompts, those that are nearest their end first."""
        slices, budget = {}, self.target.chunk // 4 if others_wait else self.target.chunk
        for lane in sorted(lanes, key=lambda lane: lane.unread):
            text, start = lane.request.text, len(lane.slot.tokens)
            end = whole(text, min(len(text), start + max(0, budget)))
            if not self.target.can_seq_rm:
                marks = {lane.request.prompt_length - margin for margin in _CHECKPOINT_MARGINS}
                marks.update(range(0, len(text) + _CHECKPOINT_SPACING, _CHECKPOINT_SPACING))
                marks = {whole(text, max(0, mark)) for mark in marks}
                if start in marks:
                    lane.slot.checkpoint(lasting=True)
                end = min([end, *(mark for mark in marks if mark > start)])
            if end > start:
                wanted = end == len(text) and lane.request.remaining > 0
                slices[lane] = SeqBatch(lane.slot, text[start:end], int(wanted))
                budget -= end - start
        return slices

    def _verify(
        self, lane: Lane, tree: list[Node] | None, logits: Outputs
    ) -> tuple[DecodeOutput, Sequence[int]]:
        """Adds the step's tokens to the text, and gives the rows that they came of."""
        request = lane.request
        rows = tree or [Node(request.text[-1])]
        outcome = verify(request, rows, logits, self.ends)
        if lane.plan:
            self.spec_controller.learn(lane.plan, outcome)
        request.extend(outcome.tokens)
        lane.writing, last = True, rows[outcome.kept[-1]]
        guessed = last.children.get(outcome.tokens[-1])
        sources = [rows[row].source for row in outcome.kept[1:]]
        sources.append(guessed.source if guessed and guessed in rows else "target")
        guesses = [node for node in rows[1:] if node.path]
        rejected = [node.token for node in guesses if node.parent is last and node is not guessed]
        step = DecodeOutput(list(outcome.tokens), sources, len(guesses), rejected, lane.asleep)
        return step, outcome.kept


def _rows_of(lane: Lane, tree: Sequence[Node]) -> SeqBatch:
    row_of: dict[Node | None, int] = {None: -1} | {node: row for row, node in enumerate(tree)}
    parents = [row_of[node.parent] for node in tree]
    trunk = lane.plan.trunk if lane.plan else 0
    return SeqBatch(lane.slot, [node.token for node in tree], len(tree), parents, trunk)
