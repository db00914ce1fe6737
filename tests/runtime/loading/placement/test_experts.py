"""Experts that stay on the CPU while the rest of their layers is on a device, here a worker's."""

import re

import pytest

from localspec.api import entry
from localspec.api.model import engine_of
from localspec.backend.ffi import native
from localspec.interrupt import Interrupt
from tests.support import tiny
from tests.support.processes import worker

# Three matrices of 4 experts, of 256 by 512 floats each.
MIB_A_LAYER = 6


@pytest.fixture(scope="module")
def rpc():
    with worker() as endpoint:
        yield [endpoint]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    path = tmp_path_factory.mktemp("experts") / "mixture.gguf"
    return tiny.random_model(path, "qwen3moe", width=256, layers=3)


def tokens_of(model, **options):
    reply = model.complete("Once upon a time, " * 3, seed=1, max_tokens=20, **options)
    reply.text()
    return reply.tokens


@pytest.mark.parametrize(
    ("asked", "kernels", "layers"), [(2, "auto", 2), ("all", "auto", 3), (1, "off", 1)]
)
def test_cpu_experts_use_our_buffer_and_give_the_cpus_tokens(
    load, mixture, rpc, monkeypatch, asked, kernels, layers
):
    # The log is collected by thread.
    monkeypatch.setattr(entry, "run_interruptible", lambda work: work(Interrupt()))
    with native.logged() as log:
        model = load(mixture, rpc=rpc, cpu_experts=asked, kernels=kernels)
    buffers = re.findall(r"(localspec|RPC)\S* model buffer size = +([\d.]+)", "".join(log))
    sizes = {name: float(size) for name, size in buffers}
    assert sizes["RPC"] // MIB_A_LAYER == 3 - layers
    assert sizes.get("localspec", 0) == (MIB_A_LAYER * layers if kernels == "auto" else 0)
    assert engine_of(model).kernel_share == (kernels == "auto")
    assert model.device.endswith(f", experts of {layers}/3 layers on the CPU")
    assert tokens_of(model) == tokens_of(load(mixture), speculation="off")
