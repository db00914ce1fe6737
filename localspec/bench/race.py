"""Runs contenders in turn on each prompt, so that a noisy machine disturbs them alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import psutil

from localspec.api.model import Model, engine_of
from localspec.bench.prompts import BenchPrompt
from localspec.options import RequestOptions

_WARM_UP = "Name three rivers."


@dataclass(frozen=True)
class Timing:
    """One request. `seconds` is all of it; `tokens_per_second` leaves out the prompt.

    `sources` has the accepted guesses by where they came from, if that is known.
    """

    tokens: int
    tokens_per_second: float
    seconds: float
    first_token_seconds: float
    steps: int
    drafted: int
    accepted: int
    memory: int
    sources: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    prompt: BenchPrompt
    timings: dict[str, Timing]


class Contender(Protocol):
    name: str

    def run(self, prompt: str, max_tokens: int) -> Timing:
        """Answers from a cold start: nothing may be remembered of an earlier prompt's text."""


@dataclass
class InProcess:
    name: str
    model: Model
    options: RequestOptions

    def run(self, prompt: str, max_tokens: int) -> Timing:
        engine_of(self.model).forget()
        options = self.options.copy()
        options["max_tokens"] = max_tokens
        began = time.perf_counter()
        reply = self.model.chat(prompt, **options)
        reply.text()
        seconds, stats = time.perf_counter() - began, reply.stats
        sources = {
            "head": stats.from_head,
            "draft": stats.from_draft,
            "lookup": stats.from_lookup,
            "custom": stats.from_custom,
        }
        return Timing(
            tokens=stats.tokens,
            tokens_per_second=stats.tokens_per_second,
            seconds=seconds,
            first_token_seconds=stats.first_token_seconds,
            steps=stats.steps,
            drafted=stats.drafted,
            accepted=stats.accepted,
            memory=psutil.Process().memory_info().rss,
            sources={source: count for source, count in sources.items() if count},
        )


def run_race(
    contenders: Sequence[Contender],
    prompts: Sequence[BenchPrompt],
    max_tokens: int,
    done: Callable[[], object] = lambda: None,
) -> list[Trial]:
    """`done` is called after each timed request."""
    for contender in contenders:
        contender.run(_WARM_UP, 8)
    trials = []
    for number, prompt in enumerate(prompts):
        timings = {}
        # The order turns round, so that nobody always follows the same contender.
        for contender in contenders[:: -1 if number % 2 else 1]:
            timings[contender.name] = contender.run(prompt.text, max_tokens)
            done()
        trials.append(Trial(prompt, {c.name: timings[c.name] for c in contenders}))
    return trials
