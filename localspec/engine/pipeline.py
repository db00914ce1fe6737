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
from localspec.spec.proposers.base import Proposer
from localspec.spec.proposers.draft_model import DraftModelProposer
from localspec.spec.proposers.heads.proposer import HeadProposer
from localspec.spec.proposers.model_base import ModelProposerBase
from localspec.spec.shapes import ShapeBucket
from localspec_registry import pairing

# The shares of main memory for the target's prompt cache, and for a draft model's.
_TARGET_CACHE_SHARE, _DRAFT_CACHE_SHARE = 0.08, 0.02


class Pipeline:
    """The contexts of a target and its drafts, with their cache managers and the model runner.

    `models` and `cache_managers` have the target first, and `drafts` ends with any head. `free` are
    the proposers that need no context.
    """

    def __init__(self, loaded: LoadedModels, free: Sequence[Proposer], disk_bytes: int) -> None:
        def cache_manager(model: LoadedModel, key: str, share: float) -> KVCacheManager:
            disk = DiskPromptCache(key, disk_bytes) if disk_bytes else None
            memory = int(share * hardware.total_memory())
            return KVCacheManager(
                model.context, PromptCache(memory, disk, model.context.can_seq_rm)
            )

        target, drafts, self._head = loaded.target, loaded.drafts, loaded.head
        self.plan, self.target, self.models = loaded.plan, target.context, [target, *drafts]
        # A kept text holds the head's cache too, so it fits only this pair.
        self.cache_managers = [
            cache_manager(target, (self._head or target).key, _TARGET_CACHE_SHARE)
        ]
        self.cache_managers += [
            cache_manager(model, model.key, _DRAFT_CACHE_SHARE) for model in drafts
        ]
        clock, size = time.perf_counter, self.target.vocabulary_size
        self.drafts: list[ModelProposerBase] = [
            DraftModelProposer(
                plan.model.name, m.context, allocator, clock, size, m.context.draft_vocab
            )
            for plan, m, allocator in zip(
                self.plan.drafts, drafts, self.cache_managers[1:], strict=True
            )
        ]
        for proposer, model in zip(self.drafts, drafts, strict=True):
            proposer.curve = model.profile.curve
            proposer.shape = ShapeBucket() if model.context.static_shapes else None
        if head := self._head:
            self.drafts.append(HeadProposer(head.name, head.context, clock))
            self.drafts[-1].curve = head.profile.curve
        proposers, ends = [*free, *self.drafts[::-1]], loaded.tokenizer.end_tokens
        self.spec_controller = SpecController(self.target, target.profile.curve, proposers, ends)
        self.runner = ModelRunner(self.target, self.spec_controller, clock)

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
        files = [plan.model for plan in self.plan.drafts]
        files += [self.plan.head.model] if self.plan.head else []
        for file, draft in zip(files, self.drafts, strict=True):
            if draft.tries:
                pairing.record_acceptance(self.plan.target.model, file, draft.hits, draft.tries)
