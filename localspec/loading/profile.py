"""Gives a model its cost curve at the load: from the cache, or by timing a few forward passes."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from typing import Protocol, TypeGuard

import numpy as np

from localspec.backend.interface import KVSequence
from localspec.backend.model.llama_model import LlamaModel
from localspec.backend.model.tokenizer import tokenize
from localspec.spec.cost_curve import SURPRISE, CostCurve
from localspec.spec.shapes import WARM_UP_PASSES
from localspec_registry.storage import Cache

CURVES = Cache("curves", version=1)
_TIMED_SIZES, _STATIC_SIZES, _MAX_TOKENS = (1, 1, 4, 8), (1, 4, 8, 16), 32
# In a mixture of experts each token adds fewer new experts than the one before, so a line through
# small passes is too steep for large ones. These are timed too, until one takes so many seconds.
_MIXTURE_SIZES, _MOST_SECONDS = (16, 32), 1.0
# Neighbours in a text share several times as many experts as unrelated tokens do.
_TEXT = (
    "When the river rose that spring, we moved the books upstairs, and then spent two days "
    "working out how much of the garden could be saved if the rain did not stop before Friday."
)
# The least that a token is assumed to add beyond the timed sizes, as a share of a one-token pass.
_LEAST_SLOPE = 0.02
# For a forward pass of more seconds, rebuilding the graph costs less than padding the batch.
_SLOW_PASS = 0.08

Timer = Callable[[int], float]
"""Gives the seconds of a forward pass of so many tokens."""


class Timed(Protocol):
    """The context of a model or of a head, as far as profiling needs it."""

    size: int
    static_shapes: bool


class Profile:
    """A context's cost curve, and its entry in the cache of curves."""

    def __init__(
        self, context: Timed, timer: Timer, *conditions: object, mixture: bool = False
    ) -> None:
        """`conditions` are all the things that the time of a forward pass depends on.

        This turns `static_shapes` off for a context whose forward passes are slow.
        """
        self._key = key_of(*conditions)
        context.static_shapes = context.static_shapes and repeated(timer)(1) < _SLOW_PASS
        sizes = _STATIC_SIZES if context.static_shapes else _TIMED_SIZES
        timer = repeated(timer) if context.static_shapes else timer
        state = CURVES.read().get(self._key)
        if _is_valid(state):
            self.curve = spot_check(CostCurve(state, mixture), timer, sizes)
        else:
            tokens = min(context.size - 1, _MAX_TOKENS)
            self.curve = estimate(tokens, timer, sizes, mixture)
            self.save()

    def save(self) -> None:
        CURVES.update({self._key: self.curve.state.tolist()})


def key_of(*conditions: object) -> str:
    return hashlib.sha256(repr(conditions).encode(errors="replace")).hexdigest()[:16]


def make_timer(sequence: KVSequence, weights: LlamaModel, clock: Callable[[], float]) -> Timer:
    """A timer of forward passes on an empty sequence, which it leaves empty."""
    # Only in a mixture of experts does the time depend on which tokens they are.
    text = tokenize(weights.vocabulary, _TEXT) if weights.is_mixture else []
    token_ids = text or range(weights.vocabulary_size)

    def timer(tokens: int) -> float:
        began = clock()
        sequence.feed(list(islice(cycle(token_ids), tokens)), tokens)
        seconds = clock() - began
        sequence.truncate(0)
        return seconds

    return timer


def repeated(timer: Timer) -> Timer:
    """A timer that runs each batch shape several times, and gives the last, warmed-up time."""
    return lambda tokens: [timer(tokens) for _ in range(WARM_UP_PASSES + 1)][-1]


def estimate(
    tokens: int, timer: Timer, sizes: Sequence[int] = _TIMED_SIZES, mixture: bool = False
) -> CostCurve:
    """A first curve from a few forward passes. Real steps then correct it."""
    # The first pass also pages in the buffers, so the second one-token pass replaces it.
    timed = {size: timer(size) for size in sizes if size <= tokens}
    for size in _MIXTURE_SIZES if mixture else ():
        if max(timed) < size <= tokens and timed[max(timed)] < _MOST_SECONDS:
            timed[size] = timer(size)
    return CostCurve([*through(timed, tokens), 0.0, 0.0], mixture)


def through(timed: Mapping[int, float], tokens: int) -> list[float]:
    """Times for 1 to `tokens` tokens, interpolated between the timed sizes and extrapolated beyond.

    Noise is removed first: a pass may not be slower than a larger one, nor slower per token than a
    smaller one.
    """
    sizes = sorted(timed)
    times = [min(timed[larger] for larger in sizes[index:]) for index in range(len(sizes))]
    for index in range(1, len(sizes)):
        times[index] = min(times[index], times[index - 1] * sizes[index] / sizes[index - 1])
    slope = (times[-1] - times[-2]) / (sizes[-1] - sizes[-2]) if len(sizes) > 1 else 0.0
    counts = np.arange(1, tokens + 1)
    beyond = max(slope, _LEAST_SLOPE * times[0]) * np.maximum(0, counts - sizes[-1])
    line: list[float] = (np.interp(counts, sizes, times) + beyond).tolist()
    return line


def spot_check(curve: CostCurve, timer: Timer, sizes: Sequence[int] = _TIMED_SIZES) -> CostCurve:
    """A cached curve at today's speed, or a new one if it is far too steep.

    One that was measured at a busy moment could otherwise keep the planner from ever drafting.
    """
    tokens, cached = min(3, curve.max_tokens), curve.times(0)
    one = min(timer(1) for _ in range(2))
    if timer(tokens) / one < (1 - SURPRISE) * cached[tokens - 1] / cached[0]:
        return estimate(curve.max_tokens, timer, sizes, curve.mixture)
    curve.rescale(one / cached[0])
    return curve


def _is_valid(state: object) -> TypeGuard[list[float]]:
    return (
        isinstance(state, list)
        and len(state) > 2
        and all(isinstance(time, float) and 0 <= time < math.inf for time in state)
        and min(state[:-2]) > 0
    )
