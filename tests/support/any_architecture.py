"""Tiny models of any architecture, whose tensors llama.cpp itself lists from a file's keys."""

import ctypes
import functools
import re
import tempfile
from pathlib import Path

import numpy as np

from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.generated.architectures import ModelLayout, common_keys, named, qwen35
from tests.support import heads, tiny
from tests.support.architectures import TINY

W, LAYERS, HEADS, HEAD = TINY.width, TINY.layers, TINY.heads, TINY.head_dim

_EXPERTS = {
    "expert_count": 4,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 32,
    "expert_shared_feed_forward_length": 32,
    "expert_gating_func": 2,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": True,
    "leading_dense_block_count": 1,
}
_SSM = {key: value for key, value in qwen35(TINY).keys.items() if "ssm" in key or "full" in key}
_M_ROPE = {"rope.dimension_sections": [4, 2, 2, 0]}
_KDA = {"ssm.conv_kernel": 4, "kda.head_dim": HEAD, "kda.gate_lower_bound": -5.0}
_MLA = {
    "attention.head_count_kv": 1,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32,
    "attention.key_length": 32 + HEAD,
    "attention.value_length": 32,
    "attention.key_length_mla": 2 * HEAD,
    "attention.value_length_mla": HEAD,
}
_INDEXER = {
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 512,
}
_STREAMS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
}


def _keys(blocks):
    """Each architecture's keys beyond the common ones."""

    def each(*values):
        """The trunk's layers repeat the values, and an MTP layer has the last."""
        return [values[n % len(values)] for n in range(LAYERS)] + [values[-1]] * (blocks - LAYERS)

    window = {"attention.sliding_window": TINY.window}
    sliding = window | {"attention.sliding_window_pattern": each(False, True)}
    mixed = {"attention.head_count_kv": each(0, TINY.kv_heads)}
    latent = _EXPERTS | _MLA
    linear = latent | _KDA | {"attention.head_count_kv": each(0, 1)}
    convolutions = mixed | {"shortconv.l_cache": 3}
    nemotron = _SSM | {
        "attention.layer_norm_epsilon": 1e-6,
        "attention.head_count_kv": each(0, 0, TINY.kv_heads),
        "feed_forward_length": each(0, TINY.ffn_width, 0),
    }
    return {
        "bailingmoe3": linear,
        "cohere2moe": _EXPERTS | sliding | {"logit_scale": 1.0},
        "deepseek2": latent,
        "deepseek32": latent | _INDEXER,
        "deepseek4": (_EXPERTS | _INDEXER | _STREAMS | window)
        | {
            "attention.head_count_kv": 1,
            "attention.key_length": 128,
            "attention.value_length": 128,
            "attention.q_lora_rank": 32,
            "attention.output_group_count": 2,
            "attention.output_lora_rank": 32,
            "attention.compress_rope_freq_base": 10_000.0,
            "attention.compress_ratios": each(4, 128, 0),
            "expert_gating_func": 4,
            "swiglu_clamp_exp": 10.0,
            "hash_layer_count": 0,
        },
        "glm-dsa": latent | _INDEXER,
        "glm4moe": _EXPERTS,
        "glm5-next": (linear | _INDEXER | _STREAMS)
        | {"attention.indexer.kpool": 4, "attention.key_length": 32, "rope.dimension_count": 0},
        "granitehybrid": _SSM | mixed | {"ssm.inner_size": 2 * W},
        "hy_v3": _EXPERTS,
        "lfm2": convolutions,
        "lfm2moe": _EXPERTS | convolutions,
        "mellum": _EXPERTS | sliding,
        "mimo2": _EXPERTS | sliding,
        "minimax-m2": _EXPERTS,
        "muse-glimmer": sliding | {"logit_scale": 1.0},
        "nemotron_h": nemotron,
        "nemotron_h_moe": _EXPERTS | nemotron,
        "qwen35": _SSM | _M_ROPE,
        "qwen35moe": _EXPERTS | _SSM | _M_ROPE,
        "qwen3moe": _EXPERTS,
        "qwen3next": _EXPERTS | _SSM,
        "qwen4exp": (_EXPERTS | _SSM | _M_ROPE | _INDEXER | _STREAMS)
        | {"hyper_connection.low_rank": 8, "attention.compress_ratios": each(0, 4)},
        "step35": _EXPERTS | sliding,
        "xing4_0": latent | _STREAMS,
    }


KNOWN = tuple(_keys(LAYERS))
# Scales of quantised weights, and other tensors that few files have.
_OPTIONAL = re.compile(r"\.(input_)?scale$|^cls|rope_f|shared_head_head|embed_tokens")


class _GGUFParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


class _Tensor(ctypes.Structure):
    """The start of a `ggml_tensor`."""

    _fields_ = (("type", ctypes.c_int), ("buffer", ctypes.c_void_p), ("ne", ctypes.c_int64 * 4))


def _tensors_of(header):
    """The shapes of all the tensors that llama.cpp would take from a file with these keys."""
    pointer, shapes = ctypes.c_void_p, {}
    name_of = native.ggml("ggml_get_name", ctypes.c_char_p, pointer)
    dimensions = native.ggml("ggml_n_dims", ctypes.c_int, pointer)

    @llama_cpp.llama_model_set_tensor_data_t
    def note(tensor, _):
        lengths = _Tensor.from_address(tensor).ne[: dimensions(tensor)]
        shapes[name_of(tensor).decode()] = tuple(reversed(lengths))

    read = native.ggml("gguf_init_from_file", pointer, ctypes.c_char_p, _GGUFParams)
    metadata = read(str(header).encode(), _GGUFParams(True))
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers, params.load_mtp = 0, True
    with native.logged() as log:
        model = llama_cpp.llama_model_init_from_user(metadata, note, None, params)
    assert model, native.last_error(log)
    llama_cpp.llama_model_free(model)
    native.call("gguf_free", metadata)
    return {name: shape for name, shape in shapes.items() if not _OPTIONAL.search(name)}


@functools.cache
def layout(architecture, mtp_layers=0):
    blocks = LAYERS + mtp_layers
    keys = common_keys(TINY) | _keys(blocks)[architecture] | {"block_count": blocks}
    keys |= {"nextn_predict_layers": mtp_layers} if mtp_layers else {}
    with tempfile.TemporaryDirectory() as folder:
        header = tiny.write(Path(folder, "keys.gguf"), architecture, keys, {}, tiny.vocabulary())
        shapes = _tensors_of(header)
    if architecture == "deepseek4" and mtp_layers:
        # Its loader looks for these in the file before it asks for them.
        joining = {"eh_proj": (W, 2 * W), "enorm": (W,), "hnorm": (W,)}
        shapes |= named(f"blk.{LAYERS}.nextn.", joining)
    if architecture == "mimo2":
        # Its MTP graph needs the three projections as one, which llama.cpp lists only from a file.
        for block in range(blocks):
            rows = sum(shapes.pop(f"blk.{block}.attn_{part}.weight")[0] for part in "qkv")
            shapes[f"blk.{block}.attn_qkv.weight"] = (rows, W)
        shapes = {name: s for name, s in shapes.items() if not re.search(r"_[qkv]\.bias", name)}
    return ModelLayout(architecture, keys, shapes)


def model(path, architecture, mtp_layers=0, only_mtp=False):
    """Writes a model with random weights, or its MTP layers alone."""
    plan, values = layout(architecture, mtp_layers), {}
    for name, shape in plan.shapes.items():
        if only_mtp and name.startswith(tuple(f"blk.{n}." for n in range(LAYERS))):
            continue
        # Biases would drown the rest, and evenly spread attention would add next to nothing.
        scale = 0.01 if name.endswith(".bias") else 3 if "attn_q." in name else 1
        values[name] = np.float32(scale) * heads.random_tensor(name, shape)
    return heads.write(path, plan, values, tiny.vocabulary())
