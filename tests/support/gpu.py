"""Small models for a GPU, and the CPU's judgement of what it computes with them.

`LOCALSPEC_TEST_RPC=HOST:PORT` puts a worker's device in the GPU's place.
"""

import contextlib
import os

import numpy as np

import localspec
from localspec.backend.ffi import devices
from tests.support import tiny
from tests.support.planning import eager
from tests.support.rescoring import worst_shortfall

RPC = os.environ.get("LOCALSPEC_TEST_RPC", "").split()
# These models' logits spread by 4. A GPU may add up in 16 bits, and so be off by 0.1.
ROUNDING = 0.25


def model_file(path, architecture="llama", **options):
    """Its heads are of a size that every GPU's flash attention takes."""
    shape = {"width": 128, "head": 64, "layers": 4, "context": 2048, "dtype": np.float16}
    if architecture == "qwen35":
        shape["dtype"] = np.float32  # ggml's convolution takes no other.
    # With all experts in use, no rounding can choose another.
    shape["metadata"] = {"qwen3moe.expert_used_count": 4} if architecture == "qwen3moe" else {}
    return tiny.random_model(path, architecture, **shape | options)


@contextlib.contextmanager
def on_gpu(target, draft=None, **options):
    """With a planner that makes wide trees."""
    assert RPC or devices.gpus(), "llama.cpp sees no GPU; run `localspec doctor`"
    with localspec.load(target, draft, rpc=RPC, threads=1, **options) as model:
        assert model.device != "CPU"
        yield eager(model)


def on_cpu(target, **options):
    return localspec.load(target, None, gpu_layers=0, threads=1, **options)


def assert_greedy(target, replies):
    """Each of the replies, given by their prompts, is the CPU's own up to rounding."""
    with on_cpu(target) as judge:
        for prompt, reply in replies.items():
            assert worst_shortfall(judge, judge.tokenize(prompt), reply.tokens) < ROUNDING
