"""Fixed cost curves, so that what the planner does in a test depends on no clock."""

import contextlib
import math
from unittest import mock

from localspec.api.model import engine_of
from localspec.backend.weights import Weights
from localspec.planning.curve import CostCurve

# With these, a generated model's logits do not depend on how its rows are batched.
EXACT = {"kv_type": "f32", "flash_attention": False, "threads": 1}


class FixedCurve(CostCurve):
    def __init__(self, first, per_row):
        super().__init__([first * (1 + per_row * row) for row in range(32)] + [0, 0])

    def observe(self, rows, held, texts, seconds):
        pass

    def rescale(self, ratio):
        pass


def eager(model):
    """Makes rows and draft passes so cheap that the planner uses every drafter and wide trees."""
    speculator = engine_of(model).speculator
    speculator.curve = FixedCurve(1000.0, 0.01)
    for number, record in enumerate((each for each in speculator.records if each.curve), start=1):
        record.curve = FixedCurve(2.0 * number**2, 0.05)
    return model


@contextlib.contextmanager
def as_on_a_gpu():
    """Models that are loaded in here hold their shapes and take top-k in the graph, on the CPU."""
    load = Weights.__init__

    def loading(weights, *arguments, **options):
        load(weights, *arguments, **options)
        weights.offloaded = True

    with (
        mock.patch.object(Weights, "__init__", loading),
        mock.patch("localspec.loading.profile._SLOW_PASS", math.inf),
    ):
        yield
