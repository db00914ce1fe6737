"""The time of a forward pass by its number of tokens, corrected from real steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Relative errors: of one timing, and of the machine's speed from one pass to the next.
_NOISE, _DRIFT = 0.12, 0.02
# A slope is a difference of timings, and so this many times less sure.
_TILT = 3
# A pass that is this far off may be another program's doing, unless so many in a row are.
SURPRISE, _STREAK = 0.3, 3
# The share of its standard error by which a size is taken to be cheaper, so that it gets tried.
_OPTIMISM = 0.4
# Lengths that are this close have the same times, which saves working them out at every step.
_GRAIN = 64
# An update costs time too. After the first few, it waits for so many seconds of passes.
_FIRST_UPDATES, _UPDATE_SECONDS = 12, 0.1


class CostCurve:
    """A model's cost curve, which gives the seconds of a pass with n tokens.

    With L tokens cached in all, and l in each sequence, that is `base[n] + L * a + n * l * b`.
    A Kalman filter holds these numbers, so that a timing of one size also corrects the sizes that
    the planner is not choosing. `state` is the bases, then the two slopes per 1,000 tokens.

    A token in a `mixture` of experts costs the experts that it adds, so the bases are concave.
    """

    def __init__(self, state: Sequence[float], mixture: bool = False) -> None:
        self.state, self.mixture = np.array(state, float), mixture
        self.max_tokens = len(self.state) - 2
        self._surprises: list[float] = []
        self._updates, self._skipped_seconds = 0, 0.0
        self._cached_times: dict[tuple[int, int, int, bool], list[float]] = {}
        self._counts, base = np.arange(1, self.max_tokens + 1), self.state[:-2]
        # The whole curve may be off, or its slope, or each size by itself.
        level, tilt = np.append(base, [0, 0]), _TILT * np.append(base - base[0], [0, 0])
        alone = np.diag(np.append(base, [2 * base[0], base[0]]) ** 2)
        self._covariance = _NOISE**2 * (np.outer(level, level) + np.outer(tilt, tilt) + alone / 2)
        self._drift = _DRIFT**2 * (np.outer(level, level) + alone / 25)

    def times(self, num_cached: int, num_seqs: int = 1, num_tokens: int = 0) -> list[float]:
        """The seconds for 1, 2, ... tokens, up to at least `num_tokens`."""
        return self._times(num_cached, num_seqs, num_tokens, lower_bound=False)

    def lower_bound_times(self, num_cached: int, num_seqs: int, num_tokens: int) -> list[float]:
        """The same, less a share of the uncertainty about each size relative to one token."""
        return self._times(num_cached, num_seqs, num_tokens, lower_bound=True)

    def observe(self, num_tokens: int, num_cached: int, num_seqs: int, seconds: float) -> None:
        if not 0 < num_tokens <= self.max_tokens:
            return
        ratio = seconds / self.times(num_cached, num_seqs)[num_tokens - 1]
        if abs(ratio - 1) <= SURPRISE:
            self._surprises = []
        else:
            self._surprises = [*(r for r in self._surprises if (r > 1) == (ratio > 1)), ratio]
            if len(self._surprises) == _STREAK:
                self.rescale(sorted(self._surprises)[_STREAK // 2])
                return
        # Which passes are skipped must not depend on their own times, or the curve would be biased.
        self._skipped_seconds += seconds / ratio
        if self._updates >= _FIRST_UPDATES and self._skipped_seconds < _UPDATE_SECONDS:
            return
        self._updates, self._skipped_seconds = self._updates + 1, 0.0
        self._cached_times.clear()
        weights = np.zeros(self.max_tokens + 2)
        weights[[num_tokens - 1, -2, -1]] = (
            1,
            num_cached / 1000,
            num_tokens * num_cached / num_seqs / 1000,
        )
        expected = float(weights @ self.state)
        error = min(seconds - expected, SURPRISE * expected)
        spread = self._covariance @ weights
        variance = float(weights @ spread) + (_NOISE * expected) ** 2
        floor = np.append(self.state[:-2] / 2, [0, 0])
        self.state = np.maximum(floor, self.state + spread * (error / variance))
        self._covariance += self._drift - np.outer(spread, spread / variance)

    def observe_next(self) -> None:
        """Makes sure that the next timing is not skipped, where passes have become rare."""
        self._skipped_seconds = _UPDATE_SECONDS

    def rescale(self, ratio: float) -> None:
        self.state *= ratio
        self._covariance *= ratio**2
        self._drift *= ratio**2
        self._surprises = []
        self._cached_times.clear()

    def _times(
        self, num_cached: int, num_seqs: int, num_tokens: int, lower_bound: bool
    ) -> list[float]:
        key = num_cached // _GRAIN, num_seqs, max(num_tokens, self.max_tokens), lower_bound
        if key not in self._cached_times:
            shared, per_token = self.state[-2:] * (key[0] * _GRAIN / 1000)
            times = self.state[:-2] + shared + per_token / num_seqs * self._counts
            if lower_bound:
                times -= _OPTIMISM * np.minimum(self._standard_errors(), abs(times - times[0]))
            self._cached_times[key] = _stretched(times, num_tokens, self.mixture)
        return self._cached_times[key]

    def _standard_errors(self) -> NDArray[np.float64]:
        ratios, covariance = self.state[:-2] / self.state[0], self._covariance[:-2, :-2]
        variances = covariance.diagonal() + ratios * (ratios * covariance[0, 0] - 2 * covariance[0])
        errors: NDArray[np.float64] = abs(variances) ** 0.5
        return errors


def _stretched(known: NDArray[np.float64], num_tokens: int, mixture: bool) -> list[float]:
    """A pass beyond the curve is bound by arithmetic, and costs in proportion.

    That of a mixture has read many experts by then, and goes on as in the curve's second half.
    """
    times: list[float] = known.tolist()
    slope, half = times[-1] / len(times), len(times) // 2
    if mixture and half:
        slope = min(slope, max(0.0, times[-1] - times[-1 - half]) / half)
    return times + [times[-1] + slope * extra for extra in range(1, num_tokens - len(times) + 1)]
