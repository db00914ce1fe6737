"""The reader's side of a request: starts its session, and turns the results into events."""

import collections
import dataclasses

from localspec.backend.sampling.chain import TokenHistory
from localspec.engine.core import EngineCore
from localspec.engine.lane import ContextFull, DecodeOutput, PrefillOutput
from localspec.engine.request import Session
from localspec.errors import ClosedError, OptionError
from localspec.events import Event, Finish, FinishReason, Logprob, Notice, Prefill, Stats, Step
from localspec.options import RequestOptions
from localspec.sampling.constraint import constraint_for
from localspec.sampling.request import Request
from localspec.sampling.sampler import Sampler
from localspec.sampling.thinking_budget import with_thinking_budget
from localspec.text.output.detokenizer import IncrementalDetokenizer
from localspec.text.output.encoded import EncodedPrompt

# Fewer steps than this say too little about the speed-up.
_STEPS_TO_ESTIMATE = 4


class OutputProcessor:
    """Checks all that can be checked when it is made. Nothing runs until the first `poll`.

    With `writes` off it only reads the prompt, for a later request to find. The prompt cache files
    the request under `label`, and with None never writes it to disk.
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
        if isinstance(mode, int) and mode and not engine.loaded_with_drafts and target.max_rows > 1:
            raise OptionError(
                f"speculation={mode} needs a draft model or a head. Name one as the draft, "
                'or set speculation to "auto" or "lookup".'
            )
        tokenizer = engine.tokenizer
        constraint = constraint_for(options, tokenizer, prompt) if writes else None
        constraint = with_thinking_budget(constraint, options["thinking_budget"], tokenizer, prompt)
        context = engine.context
        self._most = min(context - length, options["max_tokens"] or context) * writes
        history = TokenHistory(prompt.tokens, length + self._most, tokenizer)
        request = Request(
            text=list(prompt.tokens),
            limit=length + self._most,
            options=options,
            sampler=Sampler(
                options, target.vocabulary_size, constraint, tokenizer.suppressed, history
            ),
            prediction=engine.prompts.tokenize((options["prediction"] or "")[: 8 * context]),
            label=label,
        )
        self.session = Session(request, self)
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
        self._started = self._seated = False
        self._decoded = 0
        self._plain_seconds = 0.0

    def cancel(self) -> None:
        self.cancelled = True
        self.session.interrupt.set()
        self.session.ring()

    def poll(self) -> list[Event]:
        """The events of the next slice of the prompt or the next step; none if it is not ready."""
        engine, results = self._engine, self.session.results
        if not (self._started or self.cancelled or engine.thread.closed):
            self._started = True
            engine.start(self.session)
        # After the start, since a session that comes too late for the closing is never told of it.
        if engine.thread.closed:
            raise ClosedError
        if self.cancelled:
            return self._finish("cancelled")
        if not results:
            return []
        result = results.popleft()
        engine.thread.submit()
        if isinstance(result, BaseException):
            raise result
        if isinstance(result, Notice):
            return [result]
        if isinstance(result, ContextFull):
            return self._finish("length")
        return self._read(result) if isinstance(result, PrefillOutput) else self._write(result)

    def _read(self, progress: PrefillOutput) -> list[Event]:
        events: list[Event] = []
        stats = self.stats
        if not self._seated:
            self._seated = True
            if self._most:
                events += map(Notice, (*self._engine.notices, *self._notices))
                self._engine.notices = []
            stats = dataclasses.replace(stats, cached_tokens=progress.done)
        seconds = stats.first_token_seconds + progress.seconds
        self.stats = dataclasses.replace(stats, first_token_seconds=seconds)
        events.append(Prefill(progress.done, stats.prompt_tokens))
        return events + (self._finish("length") if progress.done == stats.prompt_tokens else [])

    def _write(self, step: DecodeOutput) -> list[Event]:
        tokenizer = self._engine.tokenizer
        events: list[Event] = []
        tokens, decoded, guesses = [], 0, collections.Counter[str]()
        reason: FinishReason | None = None
        for token, source in zip(step.tokens, step.sources, strict=True):
            decoded += 1
            if token not in tokenizer.end_tokens:
                tokens.append(token)
                guesses[source] += source != "target"
                events += self._stream.feed(token, source)
            if token in tokenizer.end_tokens or self._stream.stopped:
                reason = "stop"
                break
        self._count(step, len(tokens), decoded, guesses)
        if not reason and self.stats.tokens == self._most:
            reason = "length"
        if reason:
            self.session.interrupt.set()
            events += self._stream.flush(whole=reason == "stop")
        rejected = (tokenizer.piece(token).decode(errors="replace") for token in step.rejected)
        summary = Step(
            tokens=tuple(tokens),
            drafted=step.drafted,
            accepted=guesses.total(),
            rejected=() if reason == "stop" else tuple(rejected),
            seconds=step.seconds,
            asleep=step.asleep,
            stats=self.stats,
            logprobs=self._logprobs(ended=bool(reason)),
        )
        return [*events, summary, *([self._end(reason)] if reason else ())]

    def _logprobs(self, ended: bool) -> tuple[Logprob, ...]:
        """The next entries, as far as it is known which part of the reply their tokens are in."""
        if not self._stream.parts:
            return ()
        request, piece = self.session.request, self._engine.tokenizer.piece
        entries = []
        for part, shown in self._stream.parts.take(ended):
            token = request.text[request.prompt_length + self._logprobs_given]
            own, best = request.sampler.scores[self._logprobs_given]
            top = tuple(Logprob(other, piece(other), p, part=part) for other, p in best)
            entries.append(Logprob(token, shown, own, top, part))
            self._logprobs_given += 1
        return tuple(entries)

    def _finish(self, reason: FinishReason) -> list[Event]:
        """Ends the reply between steps. Entries that were held back get a step of no tokens."""
        self.session.interrupt.set()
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
        self, step: DecodeOutput, tokens: int, decoded: int, guesses: collections.Counter[str]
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
            drafted=before.drafted + step.drafted,
            accepted=before.accepted + guesses.total(),
            tokens_per_second=self._decoded / seconds if seconds else 0.0,
            first_token_seconds=before.first_token_seconds + first * step.seconds,
            decode_seconds=seconds,
            draft_prompt_seconds=before.draft_prompt_seconds + step.draft_prompt_seconds,
            from_head=before.from_head + guesses["head"],
            from_draft=before.from_draft + guesses["draft"],
            from_lookup=before.from_lookup + guesses["lookup"],
            from_custom=before.from_custom + guesses["custom"],
        )
        if stats.drafted and stats.steps > _STEPS_TO_ESTIMATE:
            speedup = min(self._plain_seconds / seconds, stats.tokens_per_step)
            self.stats = dataclasses.replace(stats, estimated_speedup=speedup)
