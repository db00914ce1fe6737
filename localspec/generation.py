"""Runs one request on an engine, and turns the loop's steps into a reply's events."""

import dataclasses
import time
from collections.abc import Iterator

from localspec.decoding.request import Request, Verified
from localspec.decoding.sampler import Sampler
from localspec.engine import Engine
from localspec.errors import ClosedError, OptionError
from localspec.events import Event, Finish, FinishReason, Notice, Prefill, Stats, Step
from localspec.interrupt import Interrupted
from localspec.options import Options
from localspec.text.prompts import EncodedPrompt
from localspec.text.stream import TextStream


class Generation:
    """Checks all that can be checked when it is made; `advance` does the work."""

    def __init__(self, engine: Engine, prompt: EncodedPrompt, options: Options) -> None:
        target = engine.decoder.target
        chain = isinstance(options.speculation, int) and options.speculation > 0
        if chain and not engine.drafts and target.max_rows > 1:
            raise OptionError(
                f"speculation={options.speculation} needs a draft model. Load one with draft=, "
                'or use "auto" or "lookup".'
            )
        grammar = None
        if options.json_schema is not None or options.grammar is not None:
            from localspec.text.grammar import Grammar

            grammar = Grammar(options, engine.tokenizer, prompt)
        self.request = Request(
            text=list(prompt.tokens),
            limit=min(target.size, len(prompt.tokens) + (options.max_tokens or target.size)),
            options=options,
            sampler=Sampler(options, target.vocabulary_size, grammar),
            prediction=engine.prompts.tokenize((options.prediction or "")[: 8 * target.size]),
        )
        self._engine = engine
        self._notices = prompt.notices
        self._stream = TextStream(engine.tokenizer, prompt, options.stops)
        self._steps: Iterator[Prefill | Verified] = iter(())
        self._started = False
        self._decoded = 0
        self._plain_seconds = 0.0
        self.stats = Stats(prompt_tokens=len(prompt.tokens))

    def advance(self) -> list[Event]:
        """The events of the next chunk of the prompt, or of the next step."""
        turns, interrupt = self._engine.turns, self.request.interrupt
        try:
            if interrupt.is_set():
                raise Interrupted
            with turns.step(interrupt) as taken_over:
                began = time.perf_counter()
                if taken_over:
                    self._steps = self._engine.decoder.steps(self.request)
                result = next(self._steps)
                if isinstance(result, Prefill):
                    return self._read(result, began)
                events, reason = self._write(result, began)
        except Interrupted:
            if turns.closed:
                raise ClosedError from None
            events, reason = [], "cancelled"
        except BaseException:
            self._engine.finish(interrupt)
            raise
        if reason:
            self._engine.finish(interrupt)
            events += [*self._stream.flush(), Finish(reason, self.stats)]
        return events

    def _read(self, progress: Prefill, began: float) -> list[Event]:
        events: list[Event] = []
        if not self._started:
            self._started = True
            events += map(Notice, (*self._engine.notices, *self._notices))
            self._engine.notices = []
            self.stats = dataclasses.replace(self.stats, cached_tokens=progress.done)
        if self.stats.steps:
            return events
        seconds = self.stats.first_token_seconds + time.perf_counter() - began
        self.stats = dataclasses.replace(self.stats, first_token_seconds=seconds)
        return [*events, progress]

    def _write(self, step: Verified, began: float) -> tuple[list[Event], FinishReason | None]:
        tokenizer = self._engine.tokenizer
        events: list[Event] = []
        tokens, decoded, accepted = [], 0, 0
        reason: FinishReason | None = None
        for token, source in zip(step.tokens, step.sources, strict=True):
            decoded += 1
            if token not in tokenizer.end_tokens:
                tokens.append(token)
                accepted += source != "target"
                events += self._stream.feed(token, source)
            if token in tokenizer.end_tokens or self._stream.stopped:
                reason = "stop"
                break
        if not reason and not self.request.remaining:
            reason = "length"
        seconds = time.perf_counter() - began - step.draft_prompt_seconds
        self._count(step, len(tokens), decoded, accepted, seconds)
        rejected = (tokenizer.piece(token).decode(errors="replace") for token in step.rejected)
        summary = Step(
            tokens=tuple(tokens),
            drafted=step.drafted,
            accepted=accepted,
            rejected=() if reason == "stop" else tuple(rejected),
            seconds=seconds,
            asleep=step.asleep,
            stats=self.stats,
        )
        return [*events, summary], reason

    def _count(self, step: Verified, tokens: int, decoded: int, accepted: int, took: float) -> None:
        """`decoded` includes an end token, which costs time like any other."""
        stats = self.stats
        first = not stats.steps
        if not first:
            self._decoded += decoded
            self._plain_seconds += decoded * step.plain_seconds
        seconds = 0.0 if first else stats.decode_seconds + took
        speculated = stats.drafted + step.drafted > 0
        self.stats = Stats(
            prompt_tokens=stats.prompt_tokens,
            cached_tokens=stats.cached_tokens,
            tokens=stats.tokens + tokens,
            steps=stats.steps + 1,
            drafted=stats.drafted + step.drafted,
            accepted=stats.accepted + accepted,
            tokens_per_second=self._decoded / seconds if seconds else 0.0,
            first_token_seconds=stats.first_token_seconds + first * took,
            decode_seconds=seconds,
            draft_prompt_seconds=stats.draft_prompt_seconds + step.draft_prompt_seconds,
            estimated_speedup=self._plain_seconds / seconds if speculated else 1.0,
        )
