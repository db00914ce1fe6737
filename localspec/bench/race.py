"""A race times several contenders in turn on each prompt, so that noise affects them alike."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

import psutil

from localspec.api.model import Model, engine_of
from localspec.bench.prompts import BenchPrompt
from localspec.options import RequestOptions

_WARM_UP = "Name three rivers."


@dataclass(frozen=True)
class Timing:
    """A Timing holds the measurements of one request. `bench --json` prints its fields.

    `seconds` covers the whole request, and `tokens_per_second` leaves out the prefill. `sources`
    counts the accepted draft tokens by the kind of proposer, if that is known.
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
    """A Trial holds every contender's timing on one prompt, by the contender's name."""

    prompt: BenchPrompt
    timings: dict[str, Timing]


class Contender(Protocol):
    """A Contender is anything that can answer a prompt and time its answer."""

    name: str

    def run(self, prompt: str, max_tokens: int) -> Timing:
        """Answers the prompt without help from a prompt cache or from earlier replies."""


@dataclass
class InProcess:
    """An InProcess contender is a model that is loaded in this process."""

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
    concurrency: int = 1,
) -> list[Trial]:
    """Warms up each contender, and then times it on each prompt. Calls `done` after each timing.

    With a `concurrency` above 1, a trial is that many prompts sent at once, named after the first.
    """
    for contender in contenders:
        contender.run(_WARM_UP, 8)
    trials = []
    order = list(contenders)
    for start in range(0, len(prompts), concurrency):
        batch = [prompt.text for prompt in prompts[start : start + concurrency]]
        timings = {}
        for contender in order:
            if concurrency == 1:
                timings[contender.name] = contender.run(batch[0], max_tokens)
            else:
                timings[contender.name] = _run_at_once(contender, batch, max_tokens)
            done()
        trials.append(Trial(prompts[start], {c.name: timings[c.name] for c in contenders}))
        # No contender should always follow the same other one.
        order.reverse()
    return trials


def _run_at_once(contender: Contender, prompts: Sequence[str], max_tokens: int) -> Timing:
    """Returns the batch's throughput, which includes the prefills, as they overlap the decoding."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        began = time.perf_counter()
        timings = list(pool.map(lambda prompt: contender.run(prompt, max_tokens), prompts))
        seconds = time.perf_counter() - began
    tokens = sum(timing.tokens for timing in timings)
    return Timing(
        tokens=tokens,
        tokens_per_second=tokens / seconds,
        seconds=seconds,
        first_token_seconds=max(timing.first_token_seconds for timing in timings),
        steps=sum(timing.steps for timing in timings),
        drafted=sum(timing.drafted for timing in timings),
        accepted=sum(timing.accepted for timing in timings),
        memory=max(timing.memory for timing in timings),
    )
