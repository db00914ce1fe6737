"""localspec itself on Arm's Python, llama.cpp and kernels, under emulation."""

import json
import shutil

import numpy as np
import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry.progress import ignore
from scripts import arm
from tests.support import on_arm, tiny
from tests.support.toolchain import need, real_cache

pytestmark = pytest.mark.slow
KINDS = ("llama", "qwen3moe")


def quantised(folder, kind, quant, noise):
    source = tiny.random_model(folder / "source.gguf", kind, noise=noise, width=256, head=64)
    quantise(source, path := folder / f"{kind}-{quant}.gguf", quant, "", ignore)
    return path


@pytest.mark.timeout(1800)
def test_speculation_on_neon_writes_the_text_of_plain_decoding(tmp_path):
    need(all(map(shutil.which, arm.TOOLS)), f"Emulating Arm needs {', '.join(arm.TOOLS)}.")
    both = ("q4_k_m", 0.0), ("q8_0", 0.3)
    files = [quantised(tmp_path, kind, *each) for kind in KINDS for each in both]
    with real_cache():
        assert arm.run("-m", on_arm.__name__, tmp_path / "result.json", *files) == 0
    found = json.loads((tmp_path / "result.json").read_text("utf-8"))
    assert (found["machine"], found["kernels"]) == ("aarch64", "NEON with dot product")

    for target, model in zip(files[::2], found["models"], strict=True):
        assert model["served"] == 1
        for plain, speculated, accepted, drafted in model["replies"]:
            assert (speculated, len(plain)) == (plain, on_arm.TOKENS)
            assert 0 < accepted < drafted
        # Equal texts could both be nonsense, so the logits are held to this machine's.
        with localspec.load(target, None, kernels="off") as here:
            expected = on_arm.logits_of(here)
        assert np.median(np.abs(model["logits"] - expected).max(1)) < 0.2 * expected.std()
