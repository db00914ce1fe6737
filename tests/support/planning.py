"""Fixed cost curves, so that what the planner does in a test depends on no clock."""

from localspec.decoding.curve import CostCurve
from localspec.model import engine_of

# With these, a generated model's logits do not depend on how its rows are batched.
EXACT = {"kv_type": "f32", "flash_attention": False, "threads": 1}


class FixedCurve(CostCurve):
    def __init__(self, first, per_row):
        super().__init__([first * (1 + per_row * row) for row in range(32)] + [0, 0])

    def observe(self, rows, length, seconds):
        pass

    def rescale(self, ratio):
        pass


def eager(model):
    """Makes rows and draft passes so cheap that the planner uses every drafter and wide trees."""
    speculator = engine_of(model).decoder.speculator
    speculator.curve = FixedCurve(1000.0, 0.01)
    for level in speculator.levels:
        level.model.curve = FixedCurve(2.0 * level.number**2, 0.05)
    return model
