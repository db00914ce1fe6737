"""Noise that is a hash of a counter and the token, by SplitMix64's mixing steps."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backend.interface import Ids

_MASK = 2**64 - 1
# Up to so many tokens, NumPy's overhead would be most of the work.
_FEW = 16


def gumbel(ids: Ids, counter: int) -> list[float] | NDArray[np.float64]:
    if len(ids) <= _FEW:
        return [-math.log(-math.log(_uniform(token + counter))) for token in ids.tolist()]
    uniform = _uniform(ids.astype(np.uint64) + np.uint64(counter & _MASK))
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise


def coin(counter: int) -> float:
    """A uniform number that is independent of every token's noise, as no token has its id."""
    return float(_uniform(counter + 2**32 - 1))


def _uniform(bits: Any) -> Any:
    """Of a whole number, or of each in an array."""
    bits = bits * 0x9E3779B97F4A7C15 & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return (((bits ^ bits >> 31) >> 12) + 0.5) / 2.0**52
