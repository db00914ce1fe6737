"""The engine of one loaded model, which turns requests into steps on a thread of its own."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.model.sampling_defaults import sampling_defaults
from localspec.engine.cache import disk
from localspec.engine.cache.manager import KVCacheManager
from localspec.engine.growth import ContextGrowth
from localspec.engine.multimodal import MultiModalProcessor
from localspec.engine.outputs import StepOutput
from localspec.engine.pipeline import Pipeline
from localspec.engine.pooling_runner import PoolingRunner
from localspec.engine.request import Request
from localspec.engine.scheduler import ScheduledBatch, Scheduler, SchedulerConfig
from localspec.engine.thread import EngineThread
from localspec.errors import ClosedError, ContextError
from localspec.events import Notice
from localspec.interrupt import Interrupt, Interrupted
from localspec.loading.load_plan import LoadPlan
from localspec.loading.loader import LoadedModels
from localspec.options import LoadOptions
from localspec.spec.controller import SpecController
from localspec.spec.proposers.model_base import ModelProposerBase
from localspec.spec.proposers.ngram import NgramProposer, PredictionProposer
from localspec.spec.proposers.protocol import Drafter
from localspec.spec.proposers.user import UserProposer
from localspec.text.input.chat_defaults import InputProcessorWithDefaults

# A context that grows for a prompt gets room for so much of its reply too.
_REPLY_ROOM = 256
_NO_MEMORY = "The reply ends here, as memory does not let the context grow beyond {:,} tokens."
_TAKING_TURNS = "Replies take turns, as memory holds the recurrent states of only {} at a time."


class EngineCore:
    """A target with its drafts, a scheduler, and the thread that runs their steps.

    Any thread may call its methods, but only `thread` touches the contexts and the scheduler.
    `pipeline` is replaced whenever the context grows. `sampling` is what the file recommends.
    """

    def __init__(
        self, models: LoadedModels, options: LoadOptions, drafters: Sequence[Drafter]
    ) -> None:
        self.tokenizer, self.notices = models.tokenizer, list(models.plan.notes)
        self.parallel = options["parallel"]
        member, target = models.plan.target, models.target.context
        self._models, self._freed = models, False
        users = [UserProposer(each, target.vocabulary_size) for each in drafters]
        free = [NgramProposer(), PredictionProposer(), *users]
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
        self.scheduler = Scheduler(*self._scheduler_parts())
        # The length of the sequence that ran last, and the flag that may stop the present pass.
        self.length, self._interrupt = 0, Interrupt()
        # The latest request for which more sequences were refused, and whether that has been told.
        self._refused_arrival, self._told_of_turns = -1, False
        self.thread = EngineThread(self._step, self._shut_down)
        template, defaults = target.weights.chat_template, member.extra_files.defaults
        self.prompts = InputProcessorWithDefaults(self.tokenizer, template, target.size, defaults)
        self.prompts.needs_checkpoints = not all(
            model.context.can_seq_rm for model in self.pipeline.models
        )
        self.sampling = sampling_defaults(target.weights.metadata) | self.prompts.options
        self.review_context()
        loaded, threads = self._growth.loaded_target, member.settings.threads
        self.pooling_runner = PoolingRunner(
            lambda: loaded().weights, self.tokenizer, self.thread, threads, target.size, True
        )
        models.resources.callback(self.pooling_runner.close)
        models.resources.callback(self.multimodal.close)
        self.prompts.images = self.multimodal.encode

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

    def configure_pipelines(self, configure: Callable[[Pipeline], None]) -> None:
        """Applies a change to the present pipeline, and to each that replaces it."""
        self._growth.configure = configure
        configure(self.pipeline)

    def start(self, request: Request) -> None:
        self.thread.submit(functools.partial(self.scheduler.add, request))

    def forget(self) -> None:
        """Empties the prompt cache in memory, as a benchmark must between prompts."""
        self.thread.submit(functools.partial(self._discard, None))

    def discard(self, label: str) -> None:
        """Drops the cached prompts with this label, in memory and on disk."""
        self.thread.submit(functools.partial(self._discard, label))

    def close(self) -> None:
        self._growth.closing.set()
        self.thread.close(lambda: self._interrupt.set())

    def _step(self) -> bool:
        """Runs one step, and says whether there was any work."""
        try:
            self._prepare_contexts()
            batch = self.scheduler.schedule()
            if not (batch.decodes or batch.prefills):
                return False
            if outputs := self._execute(batch):
                self.scheduler.finish(batch, outputs)
                self.length = outputs[-1].num_computed_tokens
            return True
        except Exception as error:  # Whatever goes wrong, no reader is left waiting.
            self.scheduler.fail_all(error)
            return False

    def _execute(self, batch: ScheduledBatch) -> list[StepOutput]:
        """Gives no outputs if the step was interrupted."""
        requests = batch.requests
        # A pass is stopped midway only where that harms no other request.
        self._interrupt = requests[0].outputs.interrupt if len(requests) == 1 else Interrupt()
        self.pipeline.watch(self._interrupt)
        try:
            return self.pipeline.runner.execute(batch)
        except Interrupted:
            return []
        except Exception as error:
            return [StepOutput(error=error) for _ in requests]

    def _prepare_contexts(self) -> None:
        """Makes the contexts anew if a failure spoilt one, and grows them as the requests need."""
        requests = self.scheduler.requests
        if requests and self._models.needs_new_contexts and not self._growth.failure:
            with self._replacing_contexts():
                self.scheduler.preempt_all()
                self._unload()
                self._tell(self._growth.recover(self._unload))
        size = self.target.size
        for request in [each for each in requests if len(each.token_ids) >= size]:
            if not (request.outputs.aborted or self._growth.failure):
                self._grow_for(request)
        if self._growth.failure:
            raise self._growth.failure
        if self.target.settings.parallel < min(self.parallel, len(requests)):
            self._add_sequences(requests)

    def _add_sequences(self, requests: Sequence[Request]) -> None:
        """Gives a recurrent target states for the replies that could now decode together.

        Where memory is short they take turns, and it is looked at again for the next request.
        """
        if (latest := requests[-1].arrival) <= self._refused_arrival:
            return
        lengths = sorted(
            len(request.token_ids)
            for request in requests
            if request.num_remaining and request.outputs.has_capacity
            if not request.outputs.aborted
        )
        overlapping = sum(total < self.target.size for total in itertools.accumulate(lengths))
        if (needed := min(self.parallel, overlapping)) <= self.target.settings.parallel:
            return
        # The number doubles, since each change is a pause for all replies.
        count = min(self.parallel, 1 << (needed - 1).bit_length())
        with self._replacing_contexts():
            notice = self._growth.add_sequences(count, self.scheduler.preempt_all, self._unload)
        self._tell(notice)
        if (held := self.target.settings.parallel) < needed:
            self._tell("" if self._told_of_turns else _TAKING_TURNS.format(held))
            self._refused_arrival, self._told_of_turns = latest, True

    def _grow_for(self, request: Request) -> None:
        """Grows the context if it has no room for the request's next token, or ends the request."""
        needed = min(len(request.token_ids) + 1, request.max_length)
        try:
            if needed > self.target.size:
                self._grow(needed, min(request.max_length, needed + _REPLY_ROOM))
        except ContextError as error:
            if len(request.token_ids) == request.num_prompt_tokens:
                self.scheduler.end(request, StepOutput(error=error))
            else:
                request.outputs.put(Notice(_NO_MEMORY.format(error.context)))
                self.scheduler.end(request, StepOutput(finish_reason="length"))

    def _grow(self, needed: int, wanted: int) -> None:
        with self._replacing_contexts():
            notice = self._growth.grow(needed, wanted, self.scheduler.preempt_all, self._unload)
        self._tell(notice)

    @contextlib.contextmanager
    def _replacing_contexts(self) -> Iterator[None]:
        try:
            with self.multimodal.lock:
                yield
        finally:
            self.scheduler.config, self.scheduler.allocator = self._scheduler_parts()

    def _scheduler_parts(self) -> tuple[SchedulerConfig, KVCacheManager]:
        target, ends = self.target, self.tokenizer.end_tokens
        config = SchedulerConfig(target.settings.parallel, ends, target.chunk, target.can_seq_rm)
        return config, self.pipeline.cache_managers[0]

    def _unload(self) -> None:
        self.pooling_runner.close()
        self.multimodal.unload()

    def _tell(self, notice: str) -> None:
        """Gives a notice to every unfinished reply, or else to the next one."""
        if not notice:
            return
        replies = [r for r in self.scheduler.requests if r.max_length > r.num_prompt_tokens]
        if not replies:
            self.notices.append(notice)
        for request in replies:
            request.outputs.put(Notice(notice))

    def _discard(self, label: str | None) -> None:
        if not (self._freed or self._growth.failure):
            for cache_manager in self.pipeline.cache_managers:
                cache_manager.discard(label)
        if label:
            disk.clear(label)

    def _shut_down(self) -> None:
        if self._freed:
            return
        self._freed = True
        with self._models.resources:
            self.scheduler.fail_all(ClosedError())
            if self._growth.failure:
                return
            for cache_manager in self.pipeline.cache_managers:
                cache_manager.flush()
        self.pipeline.save_measurements()
