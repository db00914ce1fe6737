"""Sparse GGUF files with the shapes and formats of real models: whole headers, and no weights."""

import math
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from localspec_registry.storage import extend


@dataclass(frozen=True)
class Shape:
    architecture: str
    quant: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int
    context: int
    tied: bool = False
    window: int = 0
    experts: int = 0
    active: int = 0


SHAPES = {
    "qwen3:0.6b": Shape("qwen3", "q4_0", 28, 1024, 3072, 16, 8, 128, 151_936, 40_960, tied=True),
    "qwen3:4b": Shape("qwen3", "q4_k_m", 36, 2560, 9728, 32, 8, 128, 151_936, 40_960, tied=True),
    "qwen3:8b": Shape("qwen3", "q4_k_m", 36, 4096, 12288, 32, 8, 128, 151_936, 40_960),
    "qwen3:30b-a3b": Shape(
        "qwen3moe", "q4_k_m", 48, 2048, 768, 32, 4, 128, 151_936, 40_960, experts=128, active=8
    ),
    "gemma3:270m": Shape("gemma3", "q4_0", 18, 640, 2048, 4, 1, 256, 262_144, 32_768, True, 512),
    "gemma3:12b": Shape(
        "gemma3", "q4_k_m", 48, 3840, 15360, 16, 8, 256, 262_144, 131_072, True, 1024
    ),
    "gpt-oss:20b": Shape(
        "gpt-oss", "mxfp4", 24, 2880, 2880, 64, 8, 64, 201_088, 131_072, False, 128, 32, 4
    ),
}


def _layer(shape, index):
    """Each tensor's dimensions and type."""
    usual = {"q4_k_m": Type.Q4_K, "mxfp4": Type.Q8_0}.get(shape.quant) or Type[shape.quant.upper()]
    finer = Type.Q6_K if shape.quant == "q4_k_m" and index % 2 else usual
    up, down = (Type.MXFP4,) * 2 if shape.quant == "mxfp4" else (usual, finer)
    width, queries, keys = shape.width, shape.heads * shape.head, shape.kv_heads * shape.head
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    matrices = {
        "attn_q": ((queries, width), usual),
        "attn_k": ((keys, width), usual),
        "attn_v": ((keys, width), finer),
        "attn_output": ((width, queries), usual),
        f"ffn_gate{suffix}": ((*stack, shape.hidden, width), up),
        f"ffn_up{suffix}": ((*stack, shape.hidden, width), up),
        f"ffn_down{suffix}": ((*stack, width, shape.hidden), down),
    }
    if shape.experts:
        matrices["ffn_gate_inp"] = ((shape.experts, width), Type.F32)
    vectors = {"attn_q_norm": shape.head, "attn_k_norm": shape.head, "ffn_norm": width}
    biases = {}
    if shape.architecture == "gemma3":
        vectors |= {"post_attention_norm": width, "post_ffw_norm": width}
    if shape.architecture == "gpt-oss":
        vectors = {"post_attention_norm": width, "attn_sinks": shape.heads}
        biases = {f"{name}.bias": (sizes[:-1], Type.F32) for name, (sizes, _) in matrices.items()}
    matrices |= {name: ((n,), Type.F32) for name, n in (vectors | {"attn_norm": width}).items()}
    return {f"{name}.weight": tensor for name, tensor in matrices.items()} | biases


def hollow_model(path, shape, tokens=None):
    """Without `tokens` it has no tokenizer either, which makes it quick to open."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head)
    writer.add_value_length(shape.head)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.window:
        writer.add_sliding_window(shape.window)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.active)
        writer.add_expert_feed_forward_length(shape.hidden)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("gpt2" if tokens else "none")
    if tokens:
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list([text for text, _ in tokens])
        writer.add_token_types([kind for _, kind in tokens])
        writer.add_token_merges(["Ġ Ġ"])

    table = shape.vocabulary, shape.width
    coarse, fine = (Type.Q4_K, Type.Q6_K) if shape.quant == "q4_k_m" else (Type.Q8_0, Type.Q8_0)
    tensors = {"token_embd.weight": (table, fine if shape.tied else coarse)}
    tensors |= {} if shape.tied else {"output.weight": (table, fine)}
    tensors["output_norm.weight"] = ((shape.width,), Type.F32)
    for index in range(shape.layers):
        tensors |= {f"blk.{index}.{name}": each for name, each in _layer(shape, index).items()}
    total = 0
    for name, (sizes, kind) in tensors.items():
        values, block = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(sizes) // values * block
        writer.add_tensor_info(name, sizes, np.float32, size, raw_dtype=kind)
        total += size + -size % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    extend(path, path.stat().st_size + 32 + total)
    return path
