"""Fixed cost curves, so that what the planner does in a test depends on no clock."""

from localspec.api.model import engine_of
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
