"""A race's summary has paired ratios with 95% intervals, by kind of prompt and over all."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from localspec.bench.race import Timing, Trial

PLAIN, CONTROL, OURS = "plain", "plain again", "localspec"
ALL = "all"
# This is Student's t for a 95% interval, by degrees of freedom. A formula continues the table.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)

Speed = Callable[[Timing], float]


@dataclass(frozen=True)
class Ratio:
    """A Ratio is one speed over another, with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f}× ({self.low:.2f}–{self.high:.2f})"


@dataclass(frozen=True)
class SummaryRow:
    """A SummaryRow describes one contender on one kind of prompt. `bench --json` prints its fields.

    The ratios are over plain decoding. `sources` has the share of the tokens that each kind of
    proposer drafted, the largest first.
    """

    kind: str
    contender: str
    tokens_per_second: float
    speedup: Ratio | None
    request_speedup: Ratio | None
    tokens_per_step: float
    acceptance_rate: float
    first_token_seconds: float
    peak_memory: int
    sources: dict[str, float]


def decoding(timing: Timing) -> float:
    return timing.tokens_per_second


def whole_request(timing: Timing) -> float:
    return 1 / timing.seconds


def first_token(timing: Timing) -> float:
    return 1 / timing.first_token_seconds


def ratio(
    trials: Sequence[Trial], name: str, against: str, speed: Speed, kind: str = ALL
) -> Ratio | None:
    """Returns the geometric mean of the ratios on each prompt, or None if there are too few.

    Over all prompts, the interval comes from their spread. A kind has too few for that, so its
    interval is the timing noise alone: the spread of plain decoding against itself.
    """
    logs = _log_ratios(_of_kind(trials, kind), name, against, speed)
    if kind == ALL and len(logs) > 1:
        spread, freedom = statistics.stdev(logs), len(logs) - 1
    else:
        noise = _log_ratios(trials, CONTROL, PLAIN, speed)
        if not (logs and noise):
            return None
        spread, freedom = math.sqrt(statistics.fmean(x * x for x in noise)), len(noise)
    t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.6 / freedom
    mean, margin = statistics.fmean(logs), t * spread / math.sqrt(len(logs))
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def mean_speed(trials: Sequence[Trial], name: str) -> float:
    """Returns the geometric mean of a contender's decoding speeds."""
    speeds = [speed for trial in trials if (speed := decoding(trial.timings[name]))]
    return statistics.geometric_mean(speeds) if speeds else 0.0


def summarise(trials: Sequence[Trial]) -> list[SummaryRow]:
    rows = []
    for kind in [*dict.fromkeys(t.prompt.kind for t in trials if t.prompt.kind != ALL), ALL]:
        for name in trials[0].timings:
            timings = [trial.timings[name] for trial in _of_kind(trials, kind)]
            drafted, tokens = sum(t.drafted for t in timings), sum(t.tokens for t in timings)
            sources = sum((Counter(t.sources) for t in timings), Counter[str]())
            rows.append(
                SummaryRow(
                    kind=kind,
                    contender=name,
                    tokens_per_second=mean_speed(_of_kind(trials, kind), name),
                    speedup=ratio(trials, name, PLAIN, decoding, kind),
                    request_speedup=ratio(trials, name, PLAIN, whole_request, kind),
                    tokens_per_step=tokens / sum(t.steps for t in timings),
                    acceptance_rate=sum(t.accepted for t in timings) / drafted if drafted else 0.0,
                    first_token_seconds=statistics.fmean(t.first_token_seconds for t in timings),
                    peak_memory=max(t.memory for t in timings),
                    sources={source: count / tokens for source, count in sources.most_common()},
                )
            )
    return rows


def _of_kind(trials: Sequence[Trial], kind: str) -> list[Trial]:
    return [trial for trial in trials if kind in (ALL, trial.prompt.kind)]


def _log_ratios(trials: Sequence[Trial], name: str, against: str, speed: Speed) -> list[float]:
    """A reply of one token has no decoding speed, and is left out."""
    raced = [t.timings for t in trials if name in t.timings and against in t.timings]
    pairs = [(speed(timings[name]), speed(timings[against])) for timings in raced]
    return [math.log(ours / theirs) for ours, theirs in pairs if ours and theirs]
