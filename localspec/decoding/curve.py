"""What a pass costs by its number of rows, kept fresh from real passes."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.decoding.context import Context

_TIMED_ROWS, _MOST_ROWS = (1, 1, 4, 8), 32
# Relative errors: of one timing, of the machine's speed from pass to pass, and of a surprise.
_NOISE, _DRIFT, _SURPRISE = 0.12, 0.02, 0.3
_SURPRISES_TO_BELIEVE = 3
# The least that a row is taken to add beyond the timed sizes, over one row's time.
_LEAST_SLOPE = 0.02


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


def estimate(context: Context) -> CostCurve:
    """A first curve from four small passes in an empty context. Real passes then correct it."""
    rows = min(context.size - 1, 16 if context.recurrent else _MOST_ROWS)
    # The first pass also pages in the buffers, so the second one-row pass replaces it.
    timed = {size: _time_pass(context, size) for size in _TIMED_ROWS if size <= rows}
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


def spot_check(curve: CostCurve, context: Context) -> CostCurve:
    """A cached curve at today's speed, or a new one if it is far too steep.

    One that was measured at a busy moment could otherwise keep the planner from ever drafting.
    """
    rows, cached = min(3, curve.rows), curve.times(0)
    one = min(_time_pass(context, 1) for _ in range(2))
    if _time_pass(context, rows) / one < (1 - _SURPRISE) * cached[rows - 1] / cached[0]:
        return estimate(context)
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
