"""Decides which requests and tokens are in each step, and when a request is finished.

The scheduler runs no model. It knows the KV cache only through `KVAllocator`.
"""

import itertools
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from localspec.backend.image_chunks import next_boundary
from localspec.backend.interface import MAX_OUTPUTS, KVAllocator, shared_length
from localspec.engine.checkpoints import next_checkpoint
from localspec.engine.outputs import StepOutput
from localspec.engine.request import Request, Status

# After so many steps a request makes way for a new one. Between two that have been preempted
# before, the time slice doubles each time, so that long replies do not change places for ever.
_TIME_SLICE = 32
# Prefilling so many tokens takes about as long as a step.
_TOKENS_PER_STEP = 8
# So many waiting requests take turns with the running ones, and later ones wait for a request to
# finish. With more, the prompt cache would drop preempted sequences, to be prefilled again.
_MAX_TAKING_TURNS = 8


@dataclass(frozen=True)
class SchedulerConfig:
    """What the scheduler needs to know of the target. `ModelContext` describes the last two."""

    max_num_seqs: int
    end_tokens: Collection[int]
    chunk: int
    can_seq_rm: bool


class PrefillChunk(NamedTuple):
    """The next tokens to prefill for a request, perhaps after saving a checkpoint."""

    request: Request
    num_tokens: int
    checkpoint: bool


class ScheduledBatch(NamedTuple):
    """One step's work. The KV cache has free cells for all of it."""

    decodes: list[Request]
    prefills: list[PrefillChunk]
    max_draft_tokens: int

    @property
    def requests(self) -> list[Request]:
        return [*self.decodes, *(chunk.request for chunk in self.prefills)]


class Scheduler:
    """`requests` are all unfinished ones in order of arrival, and `running` have a sequence."""

    def __init__(self, config: SchedulerConfig, allocator: KVAllocator) -> None:
        self.config, self.allocator = config, allocator
        self.requests: list[Request] = []
        self.running: list[Request] = []
        self._arrivals = itertools.count()

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        self.requests.append(request)

    def schedule(self) -> ScheduledBatch:
        """Admits and preempts requests, splits prompts into chunks, and frees cells for it all."""
        ready = self._ready()
        waiting = [request for request in ready if request.status is Status.WAITING]
        for request in sorted(waiting, key=lambda request: -request.steps_waited):
            if not self._awaits_prefix(request, ready):
                self._try_to_admit(request, ready)
        while (spare := self.allocator.num_free_cells - _reserved(self.running, ready)) < 0:
            # A request that nobody is reading goes first, and then the latest to have come.
            self._preempt(max(self.running, key=lambda r: (r not in ready, r.arrival)), ready)
        for request in ready:
            request.steps_waited += 1

        active = [request for request in self.running if request in ready]
        decodes = [request for request in active if request.status is Status.DECODE]
        prefills = self._chunks([r for r in active if r.status is Status.PREFILL], bool(decodes))
        max_draft_tokens = 0
        if any(request.options["speculation"] not in ("off", 0) for request in decodes):
            max_draft_tokens = max(0, min(MAX_OUTPUTS - len(active), spare))
        num_prefill_tokens = sum([chunk.num_tokens for chunk in prefills])
        self.allocator.ensure_free(len(decodes) + num_prefill_tokens + max_draft_tokens)
        return ScheduledBatch(decodes, prefills, max_draft_tokens)

    def finish(self, batch: ScheduledBatch, outputs: Sequence[StepOutput]) -> None:
        """Appends each request's new tokens, ends those that are done, and tells their readers."""
        for request in batch.decodes:
            request.steps_run += 1
        for chunk in batch.prefills:
            chunk.request.steps_run += max(1, chunk.num_tokens / _TOKENS_PER_STEP)
        for request, output in zip(batch.requests, outputs, strict=True):
            computed = output.num_computed_tokens = request.num_computed_tokens
            if output.token_ids:
                request.token_ids += output.token_ids
                request.status = Status.DECODE
            if output.token_ids and output.token_ids[-1] in self.config.end_tokens:
                output.finish_reason = "stop"
            elif not request.num_remaining and (output.token_ids or computed == request.max_length):
                output.finish_reason = "length"
            # A prefill that is repeated after a preemption is no news to the reader.
            before = request.max_computed_tokens or 0
            request.max_computed_tokens = max(before, computed)
            if output.finish_reason or output.error:
                self.end(request, output)
            elif output.token_ids or computed > before:
                request.outputs.put(output)

    def end(self, request: Request, output: StepOutput | None = None) -> None:
        """Frees a request's sequence, and gives its reader a last output."""
        self.requests.remove(request)
        try:
            self._release(request, finished=True)
        finally:
            request.status = Status.FINISHED
            if output:
                request.outputs.put(output)

    def fail_all(self, error: BaseException) -> None:
        # The readers are told first, in case freeing a sequence fails too.
        for request in self.requests:
            request.outputs.put(StepOutput(error=error))
        for request in list(self.requests):
            self.end(request)

    def preempt_all(self) -> None:
        """Their sequences stay in the prompt cache, and the next step admits them again."""
        for request in list(self.running):
            self._release(request)

    def _ready(self) -> list[Request]:
        """Drops aborted requests, and gives those that may run and whose readers keep up.

        Readers go on meanwhile, so this is settled once for the step.
        """
        ready, aborted = list[Request](), list[Request]()
        unseen, limit = len(self.running), self.config.max_num_seqs + _MAX_TAKING_TURNS
        for request in self.requests:
            if request.status is not Status.WAITING:
                unseen -= 1
            elif len(ready) >= limit:
                if not unseen:
                    break
                continue
            if request.outputs.aborted:
                aborted.append(request)
            elif request.outputs.has_capacity:
                ready.append(request)
        for request in aborted:
            self.end(request)
        return ready

    def _awaits_prefix(self, request: Request, ready: Sequence[Request]) -> bool:
        """Whether another request is still prefilling a long prefix that this one can share."""
        return self.config.can_seq_rm and any(
            shared_length(other.token_ids, request.token_ids) - other.num_computed_tokens
            > _TIME_SLICE
            for other in ready
            if other.status is Status.PREFILL and other.cache_salt == request.cache_salt
        )

    def _try_to_admit(self, request: Request, ready: Sequence[Request]) -> None:
        """Admits a request if there is room, once as few others as possible are preempted."""
        paused = [other for other in self.running if other not in ready]
        expired = [other for other in self.running if other in ready and _yields(other, request)]
        victims = paused + sorted(expired, key=lambda other: -other.steps_run)
        for count in range(len(victims) + 1):
            staying = [other for other in self.running if other not in victims[:count]]
            if len(staying) >= self.config.max_num_seqs:
                continue
            reserved = _reserved(staying, ready)
            more = reserved + min(_TIME_SLICE, request.num_remaining)
            beside = [other.kv for other in staying if other.kv]
            if not staying or self.allocator.fits(
                request.token_ids, request.cache_salt, more, beside
            ):
                for victim in victims[:count]:
                    self._preempt(victim, ready)
                self._admit(request, reserved)
                return

    def _admit(self, request: Request, reserved: int) -> None:
        began = time.perf_counter()
        # The last token is always computed, for its logits.
        prefix = request.token_ids[:-1]
        request.kv = self.allocator.allocate(prefix, request.label, request.cache_salt, reserved)
        request.status, cached = Status.PREFILL, request.num_computed_tokens
        self.running.append(request)
        if request.max_computed_tokens is None:
            request.max_computed_tokens = cached
            request.outputs.put(StepOutput(cached, seconds=time.perf_counter() - began))
        # A repeated prefill does not count towards the time slice, or it might never get further.
        request.steps_run = -2 * max(0, request.max_computed_tokens - cached) / _TOKENS_PER_STEP

    def _preempt(self, request: Request, ready: Sequence[Request]) -> None:
        if request in ready:
            request.num_preemptions += 1
        self._release(request)

    def _release(self, request: Request, finished: bool = False) -> None:
        kv, spec = request.kv, request.spec
        request.status, request.kv, request.spec, request.steps_waited = (
            Status.WAITING,
            None,
            None,
            0,
        )
        if kv:
            self.running.remove(request)
            if spec:
                spec.close()
            self.allocator.free(kv, finished)

    def _chunks(self, requests: Sequence[Request], others_wait: bool) -> list[PrefillChunk]:
        """Shares the step's prefill budget out, first to the prompts that are nearest their end."""
        chunks, budget = [], self.config.chunk // 4 if others_wait else self.config.chunk
        for request in sorted(requests, key=lambda request: request.num_uncomputed_tokens):
            tokens, start = request.token_ids, request.num_computed_tokens
            checkpoint, end = False, len(tokens)
            if not self.config.can_seq_rm:
                checkpoint, end = next_checkpoint(request)
            end = next_boundary(tokens, min(end, start + max(0, budget)))
            if end > start:
                chunks.append(PrefillChunk(request, end - start, checkpoint))
                budget -= end - start
        return chunks


def _reserved(running: Sequence[Request], ready: Sequence[Request]) -> int:
    """The cells that the running requests still need for the tokens that they already have."""
    return sum([request.num_uncomputed_tokens for request in running if request in ready])


def _yields(running: Request, waiting: Request) -> bool:
    """Whether a running request is preempted for a waiting one.

    It is once its time slice is used up, or if it came later than one that has waited that long.
    """
    time_slice = _TIME_SLICE << min(running.num_preemptions, waiting.num_preemptions)
    overtook = running.arrival > waiting.arrival and waiting.steps_waited >= time_slice
    return running.steps_run >= time_slice or overtook
