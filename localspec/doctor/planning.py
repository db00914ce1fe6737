"""Fixed cost curves, so that what the planner does in a check depends on no clock."""

from localspec.api.model import Model, engine_of
from localspec.spec.cost_curve import CostCurve


class FixedCurve(CostCurve):
    def __init__(self, first: float, per_row: float) -> None:
        super().__init__([first * (1 + per_row * row) for row in range(32)] + [0, 0])

    def observe(self, rows: int, held: int, texts: int, seconds: float) -> None:
        pass

    def rescale(self, ratio: float) -> None:
        pass


def eager(model: Model) -> Model:
    """Makes rows and draft passes so cheap that the planner uses every drafter and wide trees."""
    spec_controller = engine_of(model).spec_controller
    spec_controller.curve = FixedCurve(1000.0, 0.01)
    for number, record in enumerate(
        (each for each in spec_controller.records if each.curve), start=1
    ):
        record.curve = FixedCurve(2.0 * number**2, 0.05)
    return model
