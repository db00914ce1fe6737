"""A target and its drafts at work, from loading to freeing."""

import functools
import time
from collections.abc import Sequence

from localspec.decoding.loop import Decoder
from localspec.drafters.custom import Custom
from localspec.drafters.heads.source import Head
from localspec.drafters.lookup import Lookup, Prediction
from localspec.drafters.model import DraftModel
from localspec.drafters.neural import Neural
from localspec.drafters.protocol import Drafter
from localspec.engine import disk
from localspec.engine.embedder import Embedder
from localspec.engine.keeper import Keeper
from localspec.engine.scheduler import Scheduler
from localspec.engine.session import Session
from localspec.engine.shelf import Shelf
from localspec.engine.vision import Vision
from localspec.engine.worker import Worker
from localspec.errors import ClosedError
from localspec.interrupt import Interrupt
from localspec.loading import hardware
from localspec.loading.opening import Ensemble, Opened
from localspec.options import LoadOptions
from localspec.planning.record import Record
from localspec.planning.shape import Width
from localspec.planning.speculator import Speculator
from localspec.text.prompts import Prompts
from localspec_registry import pairing

# The shares of main memory for texts that have left the target's context, and a draft's.
_TARGET_SHELF, _DRAFT_SHELF = 0.08, 0.02


class Engine:
    """Any thread may call its methods. The contexts and all above them belong to `worker`.

    The texts of later requests are kept under `label`. `sampling` is what the file recommends.
    """

    def __init__(self, models: Ensemble, options: LoadOptions, drafters: Sequence[Drafter]) -> None:
        self.plan, self.tokenizer = models.plan, models.tokenizer
        self.notices = list(models.plan.notes)
        self.label: str | None = ""
        self.parallel = options["parallel"]
        self.target = target = models.target.context
        self.served, self.links = models.target.weights.served, models.target.weights.links
        self.sampling = models.target.weights.sampling()
        self.prompts = Prompts(self.tokenizer, models.target.weights.chat_template, target.size)
        self._models, self._freed = models, False

        def keeper(model: Opened, key: str, share: float) -> Keeper:
            limit = options["disk_cache"] * 10**6
            files = disk.Disk(key, limit) if limit else None
            memory = int(share * hardware.total_memory())
            return Keeper(model.context, Shelf(memory, files, model.context.cuttable))

        clock, size, ends = time.perf_counter, target.vocabulary_size, self.tokenizer.end_tokens
        # A kept text holds the head's cache too, so it fits only this pair.
        self.keepers = [keeper(models.target, (models.head or models.target).key, _TARGET_SHELF)]
        self.keepers += [keeper(model, model.key, _DRAFT_SHELF) for model in models.drafts]
        self.drafts: list[Neural] = [
            DraftModel(member.model.name, m.context, lender, clock, size, m.context.shortlist)
            for member, m, lender in zip(
                self.plan.drafts, models.drafts, self.keepers[1:], strict=True
            )
        ]
        free = [Lookup(), Prediction(), *(Custom(each, size) for each in drafters)]
        costly = [
            Record(source, model.profile.curve, width=Width() if model.context.steady else None)
            for source, model in zip(self.drafts, models.drafts, strict=True)
        ]
        if head := models.head:
            self.drafts.append(Head(head.name, head.context, clock))
            costly.append(Record(self.drafts[-1], head.profile.curve))
        records = [*map(Record, free), *costly[::-1]]
        self.speculator = Speculator(target, models.target.profile.curve, records, ends)
        decoder = Decoder(target, self.keepers[0], self.speculator, ends, clock)
        self.scheduler = Scheduler(decoder, self.keepers[0], self.parallel, self._watch)
        self.worker = Worker(self.scheduler.step, self._shut_down)
        weights, threads = models.target.weights, self.plan.target.settings.threads
        self.embedder = Embedder(weights, self.tokenizer, self.worker, threads, target.size, True)
        models.resources.callback(self.embedder.close)
        self.vision = Vision(
            self.plan.target.additions.projector, self.plan.target.model.name, target
        )
        models.resources.callback(self.vision.close)
        self.prompts.images = self.vision.see

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self.target.size

    def start(self, session: Session) -> None:
        self.worker.submit(functools.partial(self.scheduler.sessions.append, session))

    def forget(self) -> None:
        """Drops the texts that it keeps in memory, as a benchmark must between prompts."""
        self.worker.submit(functools.partial(self._discard, None))

    def discard(self, label: str) -> None:
        """Drops the kept texts with this label, in memory and on disk."""
        self.worker.submit(functools.partial(self._discard, label))

    def close(self) -> None:
        self.worker.close(self.scheduler.interrupt)

    def _watch(self, interrupt: Interrupt) -> None:
        for model in (self._models.target, *self._models.drafts):
            model.context.watch(interrupt)

    def _discard(self, label: str | None) -> None:
        for keeper in () if self._freed else self.keepers:
            keeper.discard(label)
        if label:
            disk.clear(label)

    def _shut_down(self) -> None:
        if self._freed:
            return
        self._freed = True
        with self._models.resources:
            self.scheduler.close(ClosedError())
            for keeper in self.keepers:
                keeper.flush()
        for model in (self._models.target, *self._models.drafts):
            model.profile.save()
        if head := self._models.head:
            head.profile.save()
        files = [member.model for member in self.plan.drafts]
        files += [self.plan.head.model] if self.plan.head else []
        for file, draft in zip(files, self.drafts, strict=True):
            if draft.tries:
                pairing.record_acceptance(self.plan.target.model, file, draft.hits, draft.tries)
