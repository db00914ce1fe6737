"""The parts of an engine that are bound to its models' contexts, and are replaced with those."""

import time
from collections.abc import Sequence

from localspec.engine.cache.disk import Disk
from localspec.engine.cache.host import Shelf
from localspec.engine.cache.manager import Keeper
from localspec.engine.model_runner import Decoder
from localspec.interrupt import Interrupt
from localspec.loading import hardware
from localspec.loading.loader import Ensemble, Opened
from localspec.spec.controller import Speculator
from localspec.spec.proposers.draft_model import DraftModel
from localspec.spec.proposers.heads.proposer import Head
from localspec.spec.proposers.model_base import Neural
from localspec.spec.shapes import Width
from localspec.spec.stats import Record
from localspec_registry import pairing

# The shares of main memory for texts that have left the target's context, and a draft's.
_TARGET_SHELF, _DRAFT_SHELF = 0.08, 0.02


class Pipeline:
    """`models` and `keepers` have the target and then the draft models. `drafts` ends with a head.

    `free` are the drafters that need no context.
    """

    def __init__(self, ensemble: Ensemble, free: Sequence[Record], disk_bytes: int) -> None:
        def keeper(model: Opened, key: str, share: float) -> Keeper:
            disk = Disk(key, disk_bytes) if disk_bytes else None
            memory = int(share * hardware.total_memory())
            return Keeper(model.context, Shelf(memory, disk, model.context.cuttable))

        target, drafts, self._head = ensemble.target, ensemble.drafts, ensemble.head
        self.plan, self.target, self.models = ensemble.plan, target.context, [target, *drafts]
        # A kept text holds the head's cache too, so it fits only this pair.
        self.keepers = [keeper(target, (self._head or target).key, _TARGET_SHELF)]
        self.keepers += [keeper(model, model.key, _DRAFT_SHELF) for model in drafts]
        clock, size = time.perf_counter, self.target.vocabulary_size
        self.drafts: list[Neural] = [
            DraftModel(member.model.name, m.context, lender, clock, size, m.context.shortlist)
            for member, m, lender in zip(self.plan.drafts, drafts, self.keepers[1:], strict=True)
        ]
        costly = [
            Record(source, model.profile.curve, width=Width() if model.context.steady else None)
            for source, model in zip(self.drafts, drafts, strict=True)
        ]
        if head := self._head:
            self.drafts.append(Head(head.name, head.context, clock))
            costly.append(Record(self.drafts[-1], head.profile.curve))
        records, ends = [*free, *costly[::-1]], ensemble.tokenizer.end_tokens
        self.speculator = Speculator(self.target, target.profile.curve, records, ends)
        self.decoder = Decoder(self.target, self.keepers[0], self.speculator, ends, clock)

    def watch(self, interrupt: Interrupt) -> None:
        """Names the flag that may stop the next passes."""
        for model in self.models:
            model.context.watch(interrupt)

    def save_measurements(self) -> None:
        """Stores the cost curves, and how often each draft was right."""
        for model in self.models:
            model.profile.save()
        if self._head:
            self._head.profile.save()
        files = [member.model for member in self.plan.drafts]
        files += [self.plan.head.model] if self.plan.head else []
        for file, draft in zip(files, self.drafts, strict=True):
            if draft.tries:
                pairing.record_acceptance(self.plan.target.model, file, draft.hits, draft.tries)
