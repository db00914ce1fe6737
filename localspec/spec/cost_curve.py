"""What a pass costs by its number of rows, kept fresh from real steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Relative errors: of one timing, and of the machine's speed from one pass to the next.
_NOISE, _DRIFT = 0.12, 0.02
# A slope is a difference of timings, and so this many times less sure.
_TILT = 3
# A pass that is this far off may be another program's doing, unless so many in a row are.
SURPRISE, _STREAK = 0.3, 3
# The share of its doubt by which a size is taken to be cheaper, so that it gets tried.
_HOPE = 0.4
# Lengths that are this close have the same times, which saves working them out at every step.
_GRAIN = 32


class CostCurve:
    """t(n) with texts of L tokens in all, and l each, is `base[n] + L * shared + n * l * per_row`.

    A Kalman filter holds these numbers, so that a timing of one size also corrects the sizes that
    the planner is not choosing. `state` is the bases, then the two slopes per 1,000 tokens.
    """

    def __init__(self, state: Sequence[float]) -> None:
        self.state = np.array(state, float)
        self.rows = len(self.state) - 2
        self._surprises: list[float] = []
        self._known: dict[tuple[int, int, int, bool], list[float]] = {}
        self._counts, base = np.arange(1, self.rows + 1), self.state[:-2]
        # The whole curve may be off, or its slope, or each size by itself.
        level, tilt = np.append(base, [0, 0]), _TILT * np.append(base - base[0], [0, 0])
        alone = np.diag(np.append(base, [2 * base[0], base[0]]) ** 2)
        self._covariance = _NOISE**2 * (np.outer(level, level) + np.outer(tilt, tilt) + alone / 2)
        self._drift = _DRIFT**2 * (np.outer(level, level) + alone / 25)

    def times(self, held: int, texts: int = 1, rows: int = 0) -> list[float]:
        """Seconds for 1, 2, ... rows, and for at least `rows`, after `held` tokens in all."""
        return self._times(held, texts, rows, hopeful=False)

    def lower_bound_times(self, held: int, texts: int, rows: int) -> list[float]:
        """The same, less some of the doubt about each size beside one row."""
        return self._times(held, texts, rows, hopeful=True)

    def observe(self, rows: int, held: int, texts: int, seconds: float) -> None:
        if not 0 < rows <= self.rows:
            return
        self._known.clear()
        reading = np.zeros(self.rows + 2)
        reading[[rows - 1, -2, -1]] = 1, held / 1000, rows * held / texts / 1000
        expected = float(reading @ self.state)
        ratio = seconds / expected
        alike = [earlier for earlier in self._surprises if (earlier > 1) == (ratio > 1)]
        self._surprises = [*alike, ratio] if abs(ratio - 1) > SURPRISE else []
        if len(self._surprises) == _STREAK:
            self.rescale(sorted(self._surprises)[_STREAK // 2])
            return
        error = min(seconds - expected, SURPRISE * expected)
        spread = self._covariance @ reading
        variance = float(reading @ spread) + (_NOISE * expected) ** 2
        floor = np.append(self.state[:-2] / 2, [0, 0])
        self.state = np.maximum(floor, self.state + spread * (error / variance))
        self._covariance += self._drift - np.outer(spread, spread / variance)

    def rescale(self, ratio: float) -> None:
        self.state *= ratio
        self._covariance *= ratio**2
        self._drift *= ratio**2
        self._surprises = []
        self._known.clear()

    def _times(self, held: int, texts: int, rows: int, hopeful: bool) -> list[float]:
        key = held // _GRAIN, texts, max(rows, self.rows), hopeful
        if key not in self._known:
            shared, per_row = self.state[-2:] * (key[0] * _GRAIN / 1000)
            times = self.state[:-2] + shared + per_row / texts * self._counts
            if hopeful:
                times -= _HOPE * np.minimum(self._doubts(), abs(times - times[0]))
            self._known[key] = _stretched(times, rows)
        return self._known[key]

    def _doubts(self) -> NDArray[np.float64]:
        ratios, covariance = self.state[:-2] / self.state[0], self._covariance[:-2, :-2]
        variances = covariance.diagonal() + ratios * (ratios * covariance[0, 0] - 2 * covariance[0])
        doubts: NDArray[np.float64] = abs(variances) ** 0.5
        return doubts


def _stretched(known: NDArray[np.float64], rows: int) -> list[float]:
    """A pass beyond the curve is bound by arithmetic, and costs in proportion."""
    times: list[float] = known.tolist()
    return times + [times[-1] * count / len(times) for count in range(len(times) + 1, rows + 1)]
