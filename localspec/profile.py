"""Cost curves, kept in the cache for each model, placement and set of kernels."""

import hashlib
import math
from typing import TypeGuard

from localspec.decoding import curve
from localspec.decoding.context import Context
from localspec.decoding.curve import CostCurve
from localspec_registry.storage import Cache

_CURVES = Cache("curves", version=1)


class Profile:
    def __init__(self, context: Context, *circumstances: object) -> None:
        """`circumstances` are all the things that the time of a pass depends on."""
        self._key = hashlib.sha256(repr(circumstances).encode(errors="replace")).hexdigest()[:16]
        state = _CURVES.read().get(self._key)
        if _is_sound(state):
            self.curve = curve.spot_check(CostCurve(state), context)
        else:
            self.curve = curve.estimate(context)
            self.save()

    def save(self) -> None:
        _CURVES.update({self._key: self.curve.state.tolist()})


def _is_sound(state: object) -> TypeGuard[list[float]]:
    return (
        isinstance(state, list)
        and len(state) > 2
        and all(isinstance(time, float) and 0 <= time < math.inf for time in state)
        and min(state[:-2]) > 0
    )
