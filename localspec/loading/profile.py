"""A model's cost curve at the load: from the cache, or from a few small passes."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeGuard

import numpy as np

from localspec.backend.interface import KVSequence
from localspec.spec.cost_curve import SURPRISE, CostCurve
from localspec.spec.shapes import SETTLING
from localspec_registry.storage import Cache

CURVES = Cache("curves", version=1)
_TIMED_ROWS, _STEADY_ROWS, _MOST_ROWS = (1, 1, 4, 8), (1, 4, 8, 16), 32
# The least that a row is taken to add beyond the timed sizes, over one row's time.
_LEAST_SLOPE = 0.02
# Beside a pass of more seconds, a change of shape costs less than holding one would.
_SLOW_PASS = 0.08

Timer = Callable[[int], float]
"""Gives the seconds of a pass of so many rows."""


class Timed(Protocol):
    """A model's context, or a head's."""

    size: int
    static_shapes: bool
    recurrent: bool


class Profile:
    def __init__(self, context: Timed, timer: Timer, *circumstances: object) -> None:
        """`circumstances` are all the things that the time of a pass depends on.

        A context with slow passes stops being `static_shapes`.
        """
        self._key = key_of(*circumstances)
        context.static_shapes = context.static_shapes and repeated(timer)(1) < _SLOW_PASS
        sizes = _STEADY_ROWS if context.static_shapes else _TIMED_ROWS
        timer = repeated(timer) if context.static_shapes else timer
        state = CURVES.read().get(self._key)
        if _is_sound(state):
            self.curve = spot_check(CostCurve(state), timer, sizes)
        else:
            rows = min(context.size - 1, _MOST_ROWS // 2 if context.recurrent else _MOST_ROWS)
            self.curve = estimate(rows, timer, sizes)
            self.save()

    def save(self) -> None:
        CURVES.update({self._key: self.curve.state.tolist()})


def key_of(*circumstances: object) -> str:
    return hashlib.sha256(repr(circumstances).encode(errors="replace")).hexdigest()[:16]


def make_timer(slot: KVSequence, vocabulary_size: int, clock: Callable[[], float]) -> Timer:
    """Finds the slot empty and leaves it so."""

    def timer(rows: int) -> float:
        began = clock()
        # Distinct tokens, since a mixture of experts is cheaper on equal ones.
        slot.feed([(977 * row + 300) % vocabulary_size for row in range(rows)], rows)
        seconds = clock() - began
        slot.truncate(0)
        return seconds

    return timer


def repeated(timer: Timer) -> Timer:
    """Times a shape once it runs at its full speed."""
    return lambda rows: [timer(rows) for _ in range(SETTLING + 1)][-1]


def estimate(rows: int, timer: Timer, sizes: Sequence[int] = _TIMED_ROWS) -> CostCurve:
    """A first curve from four small passes. Real steps then correct it."""
    # The first pass also pages in the buffers, so the second one-row pass replaces it.
    timed = {size: timer(size) for size in sizes if size <= rows}
    return CostCurve([*through(timed, rows), 0.0, 0.0])


def through(timed: Mapping[int, float], rows: int) -> list[float]:
    """Times for 1 to `rows` rows, along straight lines through the timed sizes and onwards.

    What only a busy machine explains is cut: a pass that is slower than a larger one, or than
    smaller ones with as many rows between them.
    """
    sizes = sorted(timed)
    times = [min(timed[larger] for larger in sizes[index:]) for index in range(len(sizes))]
    for index in range(1, len(sizes)):
        times[index] = min(times[index], times[index - 1] * sizes[index] / sizes[index - 1])
    slope = (times[-1] - times[-2]) / (sizes[-1] - sizes[-2]) if len(sizes) > 1 else 0.0
    counts = np.arange(1, rows + 1)
    beyond = max(slope, _LEAST_SLOPE * times[0]) * np.maximum(0, counts - sizes[-1])
    line: list[float] = (np.interp(counts, sizes, times) + beyond).tolist()
    return line


def spot_check(curve: CostCurve, timer: Timer, sizes: Sequence[int] = _TIMED_ROWS) -> CostCurve:
    """A cached curve at today's speed, or a new one if it is far too steep.

    One that was measured at a busy moment could otherwise keep the planner from ever drafting.
    """
    rows, cached = min(3, curve.rows), curve.times(0)
    one = min(timer(1) for _ in range(2))
    if timer(rows) / one < (1 - SURPRISE) * cached[rows - 1] / cached[0]:
        return estimate(curve.rows, timer, sizes)
    curve.rescale(one / cached[0])
    return curve


def _is_sound(state: object) -> TypeGuard[list[float]]:
    return (
        isinstance(state, list)
        and len(state) > 2
        and all(isinstance(time, float) and 0 <= time < math.inf for time in state)
        and min(state[:-2]) > 0
    )
