"""The parts of an engine that are bound to its models' contexts, and are replaced with those."""

import time
from collections.abc import Sequence

from localspec.engine.cache.disk import DiskPromptCache
from localspec.engine.cache.host import PromptCache
from localspec.engine.cache.manager import KVCacheManager
from localspec.engine.model_runner import ModelRunner
from localspec.interrupt import Interrupt
from localspec.loading import hardware
from localspec.loading.loader import LoadedModel, LoadedModels
from localspec.spec.controller import SpecController
from localspec.spec.proposers.draft_model import DraftModelProposer
from localspec.spec.proposers.heads.proposer import HeadProposer
from localspec.spec.proposers.model_base import ModelProposerBase
from localspec.spec.shapes import ShapeBucket
from localspec.spec.stats import ProposerStats
from localspec_registry import pairing

# The shares of main memory for texts that have left the target's context, and a draft's.
_TARGET_SHELF, _DRAFT_SHELF = 0.08, 0.02


class Pipeline:
    """`models` and `cache_managers` have the target first. `drafts` ends with a head, if any.

    `free` are the drafters that need no context.
    """

    def __init__(
        self, ensemble: LoadedModels, free: Sequence[ProposerStats], disk_bytes: int
    ) -> None:
        def cache_manager(model: LoadedModel, key: str, share: float) -> KVCacheManager:
            disk = DiskPromptCache(key, disk_bytes) if disk_bytes else None
            memory = int(share * hardware.total_memory())
            return KVCacheManager(
                model.context, PromptCache(memory, disk, model.context.can_seq_rm)
            )

        target, drafts, self._head = ensemble.target, ensemble.drafts, ensemble.head
        self.plan, self.target, self.models = ensemble.plan, target.context, [target, *drafts]
        # A kept text holds the head's cache too, so it fits only this pair.
        self.cache_managers = [cache_manager(target, (self._head or target).key, _TARGET_SHELF)]
        self.cache_managers += [cache_manager(model, model.key, _DRAFT_SHELF) for model in drafts]
        clock, size = time.perf_counter, self.target.vocabulary_size
        self.drafts: list[ModelProposerBase] = [
            DraftModelProposer(
                member.model.name, m.context, allocator, clock, size, m.context.draft_vocab
            )
            for member, m, allocator in zip(
                self.plan.drafts, drafts, self.cache_managers[1:], strict=True
            )
        ]
        costly = [
            ProposerStats(
                source,
                model.profile.curve,
                width=ShapeBucket() if model.context.static_shapes else None,
            )
            for source, model in zip(self.drafts, drafts, strict=True)
        ]
        if head := self._head:
            self.drafts.append(HeadProposer(head.name, head.context, clock))
            costly.append(ProposerStats(self.drafts[-1], head.profile.curve))
        records, ends = [*free, *costly[::-1]], ensemble.tokenizer.end_tokens
        self.spec_controller = SpecController(self.target, target.profile.curve, records, ends)
        self.decoder = ModelRunner(
            self.target, self.cache_managers[0], self.spec_controller, ends, clock
        )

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
