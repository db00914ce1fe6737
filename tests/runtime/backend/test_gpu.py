"""`make test-gpu`: offload and exactness on a real GPU, with generated models.

`LOCALSPEC_TEST_RPC=HOST:PORT` runs the same checks on a worker's device.
"""

import os

import numpy as np
import pytest

import localspec
from localspec.backend import devices
from localspec_tui.figures import curve_plot
from tests.support import tiny
from tests.support.planning import eager
from tests.support.rescoring import worst_shortfall

pytestmark = pytest.mark.gpu
RPC = os.environ.get("LOCALSPEC_TEST_RPC", "").split()
PROMPT = "Once upon a time, " * 8


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Layers as wide as those of a 1B to 3B model, in F16."""
    assert RPC or devices.gpus(), "llama.cpp sees no GPU; run `localspec doctor`"
    path = tmp_path_factory.mktemp("gpu") / "target.gguf"
    shape = {"width": 2048, "layers": 16, "head": 128, "dtype": np.float16}
    return tiny.random_model(path, tokens=tiny.large_vocabulary(32000), **shape)


@pytest.mark.parametrize("layers", ["auto", 8])
def test_trees_and_chains_are_the_targets_own(target, layers):
    with localspec.load(target, target, gpu_layers=layers, rpc=RPC) as model:
        assert model.device != "CPU"
        print(f"\n{model.device}: one row takes {model.cost_curve()[0] * 1000:.2f} ms")
        print("\n".join(curve_plot(model.cost_curve(), width=40, rows=32)))
        replies = [
            eager(model).complete(PROMPT, temperature=0, max_tokens=40, speculation=speculation)
            for speculation in ("off", 4, "auto")
        ]
        assert all(reply.text() for reply in replies)
        prompt = model.tokenize(PROMPT)
    assert all(reply.stats.accepted > 10 for reply in replies[1:])
    with localspec.load(target, None, gpu_layers=0) as on_cpu:
        assert max(worst_shortfall(on_cpu, prompt, reply.tokens) for reply in replies) < 0.3
