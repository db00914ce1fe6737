"""Fixed cost curves, so that what the planner does in a check depends on no clock."""

from localspec.api.model import Model, engine_of
from localspec.engine.pipeline import Pipeline
from localspec.spec.cost_curve import CostCurve


class FixedCurve(CostCurve):
    """A curve along a straight line, which learns nothing."""

    def __init__(self, first: float, per_token: float) -> None:
        super().__init__([first * (1 + per_token * index) for index in range(32)] + [0, 0])

    def observe(self, num_tokens: int, num_cached: int, num_seqs: int, seconds: float) -> None:
        pass

    def rescale(self, ratio: float) -> None:
        pass


def eager(model: Model) -> Model:
    """Makes all passes seem so cheap that the planner uses every proposer, and wide trees."""
    engine_of(model).configure_pipelines(_fix_curves)
    return model


def _fix_curves(pipeline: Pipeline) -> None:
    pipeline.spec_controller.curve = FixedCurve(1000.0, 0.01)
    for number, proposer in enumerate(reversed(pipeline.drafts), start=1):
        proposer.curve = FixedCurve(2.0 * number**2, 0.05)
