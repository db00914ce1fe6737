"""The reader's side of a request, which turns the outputs of its steps into events."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable

from localspec.backend.sampling.chain import TokenHistory
from localspec.engine.core import EngineCore
from localspec.engine.outputs import OutputQueue, StepOutput
from localspec.engine.request import Request, Status
from localspec.errors import ClosedError, OptionError
from localspec.events import Event, Finish, FinishReason, Logprob, Notice, Prefill, Stats, Step
from localspec.options import RequestOptions
from localspec.sampling.constraint import constraint_for
from localspec.sampling.sampler import Sampler
from localspec.sampling.thinking_budget import with_thinking_budget
from localspec.text.output.detokenizer import IncrementalDetokenizer
from localspec.text.output.encoded import EncodedPrompt

# Fewer steps than this say too little about the speed-up.
_STEPS_TO_ESTIMATE = 4


class OutputProcessor:
    """Makes a request, and then detokenizes its tokens, finds stop strings, and keeps its figures.

    It checks all that it can when it is made, and nothing runs until the first `poll`. With
    `writes` off the request only prefills its prompt, for a later one to find. The prompt cache
    files the request under `label`, and with None never writes it to disk.
    """

    def __init__(
        self,
        engine: EngineCore,
        prompt: EncodedPrompt,
        options: RequestOptions,
        writes: bool = True,
        label: str | None = "",
    ) -> None:
        target, mode, length = engine.target, options["speculation"], len(prompt.tokens)
        if (
            isinstance(mode, int)
            and mode
            and not engine.loaded_with_drafts
            and target.max_tree_size > 1
        ):
            raise OptionError(
                f"speculation={mode} needs a draft model or a head. Name one as the draft, "
                'or set speculation to "auto" or "lookup".'
            )
        tokenizer = engine.tokenizer
        constraint = constraint_for(options, tokenizer, prompt) if writes else None
        constraint = with_thinking_budget(constraint, options["thinking_budget"], tokenizer, prompt)
        context = engine.context
        max_tokens = min(context - length, options["max_tokens"] or context) if writes else 0
        history = TokenHistory(prompt.tokens, length + max_tokens, tokenizer)
        self.outputs = OutputQueue(reader=self)
        self.request = Request(
            token_ids=list(prompt.tokens),
            max_length=length + max_tokens,
            options=options,
            sampler=Sampler(
                options, target.vocabulary_size, constraint, tokenizer.suppressed, history
            ),
            outputs=self.outputs,
            prediction=engine.prompts.tokenize((options["prediction"] or "")[: 8 * context]),
            label=label,
            resume_points=prompt.resume_points,
        )
        self.cancelled, self.dropped = False, prompt.dropped
        self.stats = Stats(prompt_tokens=length)
        self._engine = engine
        self._notices = prompt.notices
        self._stream = IncrementalDetokenizer(
            tokenizer,
            prompt,
            options["stop"] or (),
            options["skip_special_tokens"],
            track_parts=options["logprobs"] is not None,
        )
        self._logprobs_given = 0
        self._started = self._admitted = False
        self._decoded = 0
        self._plain_seconds = 0.0

    def cancel(self) -> None:
        self.cancelled = True
        self._abort()

    def call_on_change(self, callback: Callable[[], object]) -> None:
        self.outputs.call_on_change(callback)

    def poll(self) -> list[Event]:
        """The events of the next step, or none if it is not ready."""
        engine = self._engine
        if not (self._started or self.cancelled or engine.thread.closed):
            self._started = True
            engine.start(self.request)
        # After the start, since a request that comes too late for the closing is never told of it.
        if engine.thread.closed:
            raise ClosedError
        if self.cancelled:
            return self._finish("cancelled")
        if not (output := self.outputs.get()):
            return []
        engine.thread.wake()
        if isinstance(output, Notice):
            return [output]
        if output.error:
            raise output.error
        if output.token_ids:
            return self._decode_events(output)
        events = [] if self.stats.steps else self._prefill_events(output)
        return events + (self._finish(output.finish_reason) if output.finish_reason else [])

    def _abort(self) -> None:
        self.outputs.abort()
        # The engine may be idle, waiting for this reader, and has to free the request's sequence.
        is_held = self._started and self.request.status is not Status.FINISHED
        if is_held and not self._engine.thread.closed:
            with contextlib.suppress(RuntimeError):  # No thread can be started at exit.
                self._engine.thread.wake()

    def _prefill_events(self, output: StepOutput) -> list[Event]:
        events: list[Event] = []
        stats, request = self.stats, self.request
        if not self._admitted:
            self._admitted = True
            if request.max_length > request.num_prompt_tokens:
                events += map(Notice, (*self._engine.notices, *self._notices))
                self._engine.notices = []
            stats = dataclasses.replace(stats, cached_tokens=output.num_computed_tokens)
        seconds = stats.first_token_seconds + output.seconds
        self.stats = dataclasses.replace(stats, first_token_seconds=seconds)
        return [*events, Prefill(output.num_computed_tokens, stats.prompt_tokens)]

    def _decode_events(self, output: StepOutput) -> list[Event]:
        tokenizer, reason = self._engine.tokenizer, output.finish_reason
        events: list[Event] = []
        tokens, decoded, accepted = [], 0, collections.Counter[str]()
        for token, source in zip(output.token_ids, output.sources, strict=True):
            decoded += 1
            if token not in tokenizer.end_tokens:
                tokens.append(token)
                accepted[source] += source != "target"
                events += self._stream.feed(token, source)
            if self._stream.stopped:
                # Only the reader sees the text, so it reports a stop string by aborting.
                reason = "stop"
                self._abort()
                break
        self._count(output, len(tokens), decoded, accepted)
        if reason:
            events += self._stream.flush(whole=reason == "stop")
        rejected = (tokenizer.piece(token).decode(errors="replace") for token in output.rejected)
        summary = Step(
            tokens=tuple(tokens),
            drafted=output.num_drafted,
            accepted=accepted.total(),
            rejected=() if reason == "stop" else tuple(rejected),
            seconds=output.seconds,
            asleep=output.disabled_reason,
            stats=self.stats,
            logprobs=self._logprobs(ended=bool(reason)),
        )
        return [*events, summary, *([self._end(reason)] if reason else ())]

    def _logprobs(self, ended: bool) -> tuple[Logprob, ...]:
        """The next entries, as far as it is known which part of the reply their tokens are in."""
        if not self._stream.parts:
            return ()
        request, piece = self.request, self._engine.tokenizer.piece
        entries = []
        for part, shown in self._stream.parts.take(ended):
            token = request.token_ids[request.num_prompt_tokens + self._logprobs_given]
            own, best = request.sampler.logprobs[self._logprobs_given]
            top = tuple(Logprob(other, piece(other), p, part=part) for other, p in best)
            entries.append(Logprob(token, shown, own, top, part))
            self._logprobs_given += 1
        return tuple(entries)

    def _finish(self, reason: FinishReason) -> list[Event]:
        """Ends the reply between steps. Entries that were held back get a step of no tokens."""
        self._abort()
        events: list[Event] = [*self._stream.flush(whole=False)]
        if logprobs := self._logprobs(ended=True):
            events.append(
                Step(
                    tokens=(),
                    drafted=0,
                    accepted=0,
                    rejected=(),
                    seconds=0.0,
                    asleep=None,
                    stats=self.stats,
                    logprobs=logprobs,
                )
            )
        return [*events, self._end(reason)]

    def _end(self, reason: FinishReason) -> Finish:
        stream = self._stream
        if stream.stop and reason == "length":  # It was in text that the parser held back.
            reason = "stop"
        elif reason == "stop" and stream.called and not stream.stop:
            reason = "tool_calls"
        return Finish(reason, self.stats, stream.stop)

    def _count(
        self, step: StepOutput, tokens: int, decoded: int, accepted: collections.Counter[str]
    ) -> None:
        """`decoded` includes an end token, which costs time like any other."""
        before = self.stats
        first = not before.steps
        if not first:
            self._decoded += decoded
            self._plain_seconds += decoded * step.plain_seconds
        seconds = 0.0 if first else before.decode_seconds + step.seconds
        self.stats = stats = Stats(
            prompt_tokens=before.prompt_tokens,
            cached_tokens=before.cached_tokens,
            tokens=before.tokens + tokens,
            steps=before.steps + 1,
            drafted=before.drafted + step.num_drafted,
            accepted=before.accepted + accepted.total(),
            tokens_per_second=self._decoded / seconds if seconds else 0.0,
            first_token_seconds=before.first_token_seconds + (step.seconds if first else 0.0),
            decode_seconds=seconds,
            draft_prompt_seconds=before.draft_prompt_seconds + step.draft_prompt_seconds,
            from_head=before.from_head + accepted["head"],
            from_draft=before.from_draft + accepted["draft"],
            from_lookup=before.from_lookup + accepted["lookup"],
            from_custom=before.from_custom + accepted["custom"],
        )
        if stats.drafted and stats.steps > _STEPS_TO_ESTIMATE:
            speedup = min(self._plain_seconds / seconds, stats.tokens_per_step)
            self.stats = dataclasses.replace(stats, estimated_speedup=speedup)
