"""What a pass costs by its number of rows, kept fresh from real passes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.decoding.context import Context

_MEASURED_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32)
_MEASURING_SECONDS = 6.0
# Relative errors: of one timing, of the machine's speed from pass to pass, and of a surprise.
_NOISE, _DRIFT, _SURPRISE = 0.12, 0.02, 0.3
_SURPRISES_TO_BELIEVE = 3
_JAGGED = 1.12


class CostCurve:
    """t(n) at L tokens of context is `base[n] + L * (shared + n * per_row)`.

    A Kalman filter holds these numbers, so that a timing of one size also corrects the sizes that
    the planner is not choosing. `state` is the bases, then the two slopes per 1,000 tokens.
    """

    def __init__(self, state: Sequence[float]) -> None:
        self.state = np.array(state, float)
        self.rows = len(self.state) - 2
        self._counts = np.arange(1.0, self.rows + 1)
        self._slow_streak: list[float] = []
        base = self.state[:-2]
        level, tilt = np.append(base, [0, 0]), np.append(base - base[0], [0, 0])
        alone = np.append(0.08 * base, [0.2 * base[0], 0.1 * base[0]])
        self._doubt = 0.01 * (np.outer(level, level) + np.outer(tilt, tilt))
        self._doubt[:-2, :-2] += np.diag(alone[:-2] ** 2)
        self._covariance = self._doubt + np.diag(np.append(0 * base, alone[-2:] ** 2))
        self._drift = _DRIFT**2 * np.outer(level, level) + np.diag((0.05 * alone) ** 2)

    def times(self, length: int) -> list[float]:
        """Seconds for 1, 2, ... rows after `length` tokens."""
        times: list[float] = self._times(length).tolist()
        return times

    def hopeful_times(self, length: int) -> list[float]:
        """The same, less some of the doubt about each size beside one row.

        Otherwise a size that was once timed badly would never be chosen, and so never be corrected.
        """
        ratios, covariance = self.state[:-2] / self.state[0], self._covariance[:-2, :-2]
        variances = covariance.diagonal() + ratios * (ratios * covariance[0, 0] - 2 * covariance[0])
        times = self._times(length)
        hope = np.minimum(0.4 * np.sqrt(np.abs(variances)), np.abs(times - times[0]) / 3)
        hopeful: list[float] = (times - hope).tolist()
        return hopeful

    def observe(self, rows: int, length: int, seconds: float) -> None:
        if rows > self.rows:
            return
        reading = np.zeros(self.rows + 2)
        reading[[rows - 1, -2, -1]] = 1, length / 1000, rows * length / 1000
        expected = float(reading @ self.state)
        ratio = seconds / expected
        self._slow_streak = [*self._slow_streak, ratio] if ratio > 1 + _SURPRISE else []
        if len(self._slow_streak) == _SURPRISES_TO_BELIEVE:
            self.rescale(float(np.median(self._slow_streak)))
            return
        # A slow pass may be another program's doing, so it counts only so far, and it takes several
        # in a row to show a new speed. None is quick by chance.
        seconds = min(seconds, (1 + _SURPRISE) * expected)
        if ratio < 1 - _SURPRISE:
            self._covariance += self._doubt * (self.state[0] ** 2 / self._doubt[0, 0] / 20)
        spread = self._covariance @ reading
        variance = float(reading @ spread) + (_NOISE * expected) ** 2
        floor = np.append(0.5 * self.state[:-2], [0, 0])
        self.state = np.maximum(floor, self.state + spread * ((seconds - expected) / variance))
        self._covariance += self._drift - np.outer(spread, spread / variance)

    def rescale(self, ratio: float) -> None:
        self.state *= ratio
        self._covariance *= ratio**2
        self._drift *= ratio**2
        self._slow_streak = []

    def _times(self, length: int) -> NDArray[np.float64]:
        shared, per_row = self.state[-2:] * (length / 1000)
        times: NDArray[np.float64] = self.state[:-2] + shared + per_row * self._counts
        return times


def measure(context: Context, patience: float = _MEASURING_SECONDS) -> CostCurve:
    """Times passes in an empty context: all sizes once, and again while `patience` lasts."""
    largest = min(context.size - 1, 16 if context.recurrent else _MEASURED_ROWS[-1])
    sizes = [rows for rows in _MEASURED_ROWS if rows <= largest]
    # Weights and buffers are paged in, and kernels compiled, by a first pass.
    _time_pass(context, min(8, sizes[-1]))
    best = dict.fromkeys(sizes, np.inf)
    began = context.seconds
    # The small sizes decide most plans, so they are timed again however long it takes.
    for insisted in (largest, 8, 4, 4, 0):
        late = context.seconds - began > patience
        for rows in sizes:
            if not late or rows <= insisted:
                best[rows] = min(best[rows], _time_pass(context, rows))
    times = np.interp(range(1, sizes[-1] + 1), sizes, list(best.values())).tolist()
    return CostCurve([*plausible(times), 0.0, 0.0])


def plausible(times: Sequence[float]) -> list[float]:
    """Cuts what only a busy machine explains: a pass dearer than its two halves or a larger one."""
    capped = [min(time, _JAGGED * min(times[index:])) for index, time in enumerate(times)]
    for index in range(2, len(capped)):
        halves = (capped[part] + capped[index - 1 - part] for part in range(index))
        capped[index] = min(capped[index], _JAGGED * min(halves))
    return capped


def spot_check(curve: CostCurve, context: Context) -> CostCurve:
    """A cached curve at today's speed, or a new one if it is far too steep.

    One that was measured at a busy moment could otherwise keep the planner from ever drafting.
    """
    rows, cached = min(3, curve.rows), curve.times(0)
    one = min(_time_pass(context, 1) for _ in range(3))
    if _time_pass(context, rows) / one < (1 - _SURPRISE) * cached[rows - 1] / cached[0]:
        return measure(context)
    curve.rescale(one / cached[0])
    return curve


def _time_pass(context: Context, rows: int) -> float:
    """Finds the context empty and leaves it so."""
    before = context.seconds
    # Distinct tokens, since a mixture of experts is cheaper on equal ones.
    context.feed([(977 * row + 300) % context.vocabulary_size for row in range(rows)], rows)
    seconds = context.seconds - before
    context.truncate(0)
    return seconds
