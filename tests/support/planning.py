"""Fixed cost curves, so that what the planner does in a test depends on no clock."""

import contextlib
import math
from unittest import mock

from localspec.backend.model.llama_model import LlamaModel
from localspec.doctor.planning import FixedCurve, eager

__all__ = ["EXACT", "FixedCurve", "as_on_a_gpu", "eager"]

# With these, a generated model's logits do not depend on how its rows are batched.
EXACT = {"kv_type": "f32", "flash_attention": False, "threads": 1}


@contextlib.contextmanager
def as_on_a_gpu():
    """Models that are loaded in here hold their shapes and take top-k in the graph, on the CPU."""
    load = LlamaModel.__init__

    def loading(weights, *arguments, **options):
        load(weights, *arguments, **options)
        weights.offloaded = True

    with (
        mock.patch.object(LlamaModel, "__init__", loading),
        mock.patch("localspec.loading.profile._SLOW_PASS", math.inf),
    ):
        yield
