"""A target and its drafts at work, from loading to freeing."""

import contextlib
import functools
from collections.abc import Sequence

from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.model.sampling_defaults import sampling_defaults
from localspec.engine.cache import disk
from localspec.engine.growth import ContextGrowth
from localspec.engine.multimodal import MultiModalProcessor
from localspec.engine.pipeline import Pipeline
from localspec.engine.pooling_runner import PoolingRunner
from localspec.engine.request import Session
from localspec.engine.scheduler import Scheduler
from localspec.engine.thread import EngineThread
from localspec.errors import ClosedError, ContextError
from localspec.events import Notice
from localspec.loading.load_plan import LoadPlan
from localspec.loading.loader import LoadedModels
from localspec.options import LoadOptions
from localspec.spec.controller import SpecController
from localspec.spec.proposers.model_base import ModelProposerBase
from localspec.spec.proposers.ngram import NgramProposer, PredictionProposer
from localspec.spec.proposers.protocol import Drafter
from localspec.spec.proposers.user import UserProposer
from localspec.spec.stats import ProposerStats
from localspec.text.input.chat_defaults import InputProcessorWithDefaults


class EngineCore:
    """Any thread may call its methods. The contexts and all above them belong to `thread`.

    `sampling` is what the file recommends.
    `pipeline` is replaced whenever the context grows.
    """

    def __init__(
        self, models: LoadedModels, options: LoadOptions, drafters: Sequence[Drafter]
    ) -> None:
        self.tokenizer, self.notices = models.tokenizer, list(models.plan.notes)
        self.parallel = options["parallel"]
        member, target = models.plan.target, models.target.context
        self._models, self._freed = models, False
        custom = [UserProposer(each, target.vocabulary_size) for each in drafters]
        free = [
            ProposerStats(source) for source in (NgramProposer(), PredictionProposer(), *custom)
        ]
        make = functools.partial(Pipeline, models, free, options["disk_cache"] * 10**6)
        self.multimodal = MultiModalProcessor(
            member.extra_files.projector,
            member.model.name,
            lambda: self._growth.loaded_target(),
            self.review_context,
            lambda: self.plan.placement.projector_gpu,
        )
        self._growth: ContextGrowth = ContextGrowth(models, make, self.multimodal.is_loaded)
        # The drafts may have to make way for a larger context, which must fail no request.
        self.loaded_with_drafts = bool(self.drafts)
        self.scheduler = Scheduler(lambda: self.pipeline, self.parallel, self._grow)
        self.thread = EngineThread(self._step, self._shut_down)
        template, defaults = target.weights.chat_template, member.extra_files.defaults
        self.prompts = InputProcessorWithDefaults(self.tokenizer, template, target.size, defaults)
        self.sampling = sampling_defaults(target.weights.metadata) | self.prompts.options
        self.review_context()
        loaded, threads = self._growth.loaded_target, member.settings.threads
        self.pooling_runner = PoolingRunner(
            lambda: loaded().weights, self.tokenizer, self.thread, threads, target.size, True
        )
        models.resources.callback(self.pooling_runner.close)
        models.resources.callback(self.multimodal.close)
        self.prompts.images = self.multimodal.see

    @property
    def pipeline(self) -> Pipeline:
        return self._growth.pipeline

    @property
    def plan(self) -> LoadPlan:
        return self.pipeline.plan

    @property
    def target(self) -> LlamaContext:
        return self.pipeline.target

    @property
    def drafts(self) -> list[ModelProposerBase]:
        return self.pipeline.drafts

    @property
    def spec_controller(self) -> SpecController:
        return self.pipeline.spec_controller

    @property
    def kernel_share(self) -> float:
        """The share of the target's weights on the CPU that our kernels have taken."""
        return self.target.weights.kernel_share

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together, given enough memory."""
        return self._growth.planner.longest

    def review_context(self) -> int:
        """The size that memory lets the context grow to now, which later prompts are held to."""
        planner = self._growth.planner
        self.prompts.context = limit = planner.limit(self.plan)
        self.prompts.advice = planner.advice(limit)
        return limit

    def reserve(self, tokens: int) -> None:
        """Grows the context to this size, or as near to it as it can."""

        def grow() -> None:
            if (size := min(tokens, self.review_context())) > self.target.size:
                with contextlib.suppress(ContextError):
                    self._grow(size, size)

        self.thread.call(grow)

    def start(self, session: Session) -> None:
        self.thread.submit(functools.partial(self.scheduler.sessions.append, session))

    def forget(self) -> None:
        """Drops the texts that it keeps in memory, as a benchmark must between prompts."""
        self.thread.submit(functools.partial(self._discard, None))

    def discard(self, label: str) -> None:
        """Drops the kept texts with this label, in memory and on disk."""
        self.thread.submit(functools.partial(self._discard, label))

    def close(self) -> None:
        self._growth.closing.set()
        self.thread.close(self.scheduler.interrupt)

    def _step(self) -> bool:
        if self._models.gpu_has_failed and self.scheduler.sessions and not self._growth.failure:
            self._recover()
        if failure := self._growth.failure:
            self.scheduler.close(failure)
        return self.scheduler.step()

    def _grow(self, needed: int, wanted: int) -> None:
        with self.multimodal.lock:
            notice = self._growth.grow(needed, wanted, self.scheduler.preempt_all, self._unload)
        self._tell(notice)

    def _recover(self) -> None:
        try:
            with self.multimodal.lock:
                self.scheduler.preempt_all()
                self._unload()
                self._tell(self._growth.recover(self._unload))
        except Exception as error:  # No reader is left waiting.
            self.scheduler.close(error)

    def _unload(self) -> None:
        self.pooling_runner.close()
        self.multimodal.unload()

    def _tell(self, notice: str) -> None:
        """Every reply in hand is told, or else the next one is."""
        sessions = self.scheduler.sessions
        replies = [s for s in sessions if s.request.limit > s.request.prompt_length]
        if notice and not replies:
            self.notices.append(notice)
        for session in replies if notice else ():
            session.post(Notice(notice))

    def _discard(self, label: str | None) -> None:
        for cache_manager in (
            () if self._freed or self._growth.failure else self.pipeline.cache_managers
        ):
            cache_manager.discard(label)
        if label:
            disk.clear(label)

    def _shut_down(self) -> None:
        if self._freed:
            return
        self._freed = True
        with self._models.resources:
            self.scheduler.close(ClosedError())
            if self._growth.failure:
                return
            for cache_manager in self.pipeline.cache_managers:
                cache_manager.flush()
        self.pipeline.save_measurements()
