"""A model that lies partly on a GPU prefills there, and decodes on our kernels."""

import contextlib
import dataclasses
import re

import numpy as np
import pytest

from localspec.backend import kernels
from localspec.backend.context import memory_estimate
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.context.params import ContextSettings
from localspec.backend.ffi import devices, native
from localspec.backend.ffi.layout import Device, Offload
from localspec.backend.interface import MAX_OUTPUTS
from localspec.backend.kernels.prefill import GpuPrefill
from localspec.backend.model.llama_model import LlamaModel
from localspec.interrupt import Interrupt
from localspec_registry.metadata.header import read_header
from tests.support.gpu import ROUNDING, RPC, model_file, on_cpu, on_gpu
from tests.support.sequences import target_sequence
from tests.support.shapes import SHAPES, hollow_model

TEXT = np.random.default_rng(0).integers(6, 260, 130 + MAX_OUTPUTS).tolist()
CARD, METAL = Device("CUDA0", "", 0, 0), Device("MTL0", "", 0, 0, unified=True, metal=True)
WORKER = Device("RPC0", "", 0, 0, remote=True)


@pytest.mark.parametrize(
    ("places", "whole_layers_on_cpu", "active", "asked", "least"),
    [
        ([CARD], True, 1, "", 96),
        ([CARD], False, 8 / 128, "", 512),
        ([CARD], False, 8 / 128, "200", 200),
        ([CARD], True, 1, "1", MAX_OUTPUTS + 1),
        ([METAL], False, 4 / 32, "", 256),
        ([METAL], True, 1, "", None),
        ([WORKER, CARD], True, 1, "", None),
        ([], True, 1, "", None),
    ],
)
def test_which_batches_go_to_the_gpu(
    monkeypatch, places, whole_layers_on_cpu, active, asked, least
):
    monkeypatch.setenv("GGML_OP_OFFLOAD_MIN_BATCH", asked)
    offload = Offload(tuple((device, 2) for device in places))
    prefill = GpuPrefill.of(offload, whole_layers_on_cpu, active, recurrent=False)
    assert (prefill and prefill.min_tokens) == least


@pytest.fixture
def local_gpu(monkeypatch):
    if RPC or any(gpu.metal for gpu in devices.gpus()):
        pytest.skip("A worker, and Metal, do not prefill the CPU's whole layers.")
    monkeypatch.setenv("GGML_SCHED_DEBUG", "1")


def copies(log):
    """For each graph that was scheduled, the matrices copied to each back end that has work."""
    graphs = []
    for number, backend, inputs in re.findall(r"## SPLIT #(\d+): (\w+) (.*)", "".join(log)):
        graphs += [{}] if number == "0" else []
        names = re.findall(r"\[(blk\.\d+\.\w+)\.weight ", inputs)
        graphs[-1].setdefault(backend, set()).update(n for n in names if is_matrix(n))
    return graphs


def is_matrix(name):
    return not re.search("norm|conv|sinks", name)


def assert_shared_out(prefill, decoding, path, on_the_cpu):
    names = (tensor.name for tensor in read_header(path).tensors)
    weights = (name.removesuffix(".weight") for name in names if name.endswith(".weight"))
    matrices = {name for name in weights if re.match(on_the_cpu, name) and is_matrix(name)}
    assert prefill.pop(devices.gpus()[0].name) == matrices != set()
    assert not any(prefill.values())
    assert "localspec" in decoding
    assert not any(decoding.values())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "options", "on_the_cpu"),
    [
        ("llama", {"gpu_layers": 3}, r"blk\.[01]\."),
        ("qwen3moe", {"cpu_experts": 2}, r"blk\.[01]\..*_exps"),
    ],
    ids=["layers", "experts"],
)
def test_a_prompt_goes_to_the_gpu_and_the_largest_tree_stays_on_the_kernels(
    local_gpu, tmp_path, kind, options, on_the_cpu
):
    target = model_file(tmp_path / "target.gguf", kind)
    with on_cpu(target, context=512) as reference:
        expected = np.array(target_sequence(reference).feed(TEXT, MAX_OUTPUTS))
    with on_gpu(target, context=512, **options) as model:
        sequence = target_sequence(model)
        with native.logged() as log:
            sequence.feed(TEXT[:-MAX_OUTPUTS], 0)
            logits = np.array(sequence.feed(TEXT[-MAX_OUTPUTS:], MAX_OUTPUTS))
    assert_shared_out(*copies(log), target, on_the_cpu)
    assert np.abs(logits - expected).max() < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "layers", "cpu_experts", "kv_type", "on_the_cpu"),
    [
        ("qwen3:8b", 3, 0, "f16", r"blk\.[0-3]\."),
        ("qwen3:8b", 3, 0, "q8_0", r"blk\.[0-3]\."),
        ("gemma3:12b", 3, 0, "f16", r"blk\.[0-3]\."),
        ("qwen3:30b-a3b", 7, 4, "f16", r"blk\.[0-3]\..*_exps"),
        ("gpt-oss:20b", 7, 4, "f16", r"blk\.[0-3]\..*_exps"),
        ("gpt-oss:20b", 3, 0, "f16", r"blk\.[0-3]\."),
        ("qwen35", 2, 0, "f16", r"blk\.[0-4]\.(?!attn_qkv)"),
        ("mamba", 2, 0, "f16", r"blk\.[0-4]\."),
    ],
)
def test_real_shapes_are_divided_alike_and_the_plan_has_room_for_the_copies(
    local_gpu, tmp_path, name, layers, cpu_experts, kv_type, on_the_cpu
):
    """Six layers of each. Making a context schedules a prompt and a step, and computes nothing."""
    if name in SHAPES:
        # lavapipe takes no tensor of over 128 MiB.
        experts = SHAPES[name].experts // 2
        shape = dataclasses.replace(SHAPES[name], layers=6, vocabulary=1024, experts=experts)
        path = hollow_model(tmp_path / "target.gguf", shape)
    else:
        path = model_file(tmp_path / "target.gguf", name, layers=6)
    settings, ours = ContextSettings(16384, 1, kv_type, None, True, 4), kernels.start()
    sizes = memory_estimate.measure(path, settings, settings.size, ours, for_gpu=True)
    offload = Offload((((gpu := devices.gpus()[0]), layers),), cpu_experts)
    weights = LlamaModel(path, offload, ours, 1, Interrupt(), sizes_only=True)
    with contextlib.closing(weights), native.logged() as log:
        LlamaContext(weights, settings).close()
    *_, decoding, prefill = copies(log)
    [made] = re.findall(rf" {gpu.name} compute buffer size = +([\d.]+)", "".join(log))
    assert_shared_out(prefill, decoding, path, on_the_cpu)
    planned = (sizes.compute + sizes.copied_for_prefill(not cpu_experts)) / 2**20
    # ggml's allocator leaves some gaps.
    assert float(made) < planned + 4
