"""Generates small GGUF models that real llama.cpp runs."""

from itertools import pairwise

import numpy as np

from localspec.generated.file import write
from localspec.generated.tokens import (
    BOS,
    CONTROLS,
    EOS,
    byte_token,
    large_vocabulary,
    spelled,
    vocabulary,
)

__all__ = [
    "BOS",
    "CONTROLS",
    "EOS",
    "byte_token",
    "large_vocabulary",
    "spelled",
    "vocabulary",
    "write",
]


def _shape(width, layers, hidden, context, head=16):
    return {
        "context_length": context,
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": hidden,
        "attention.head_count": width // head,
        "attention.head_count_kv": width // head,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": head,
    }


def _layer(architecture, index, width, hidden, head):
    """A layer's tensors by shape; a one-dimensional weight is a norm."""
    attention = {f"attn_{part}.weight": (width, width) for part in ("q", "k", "v", "output")}
    head_norms = {"attn_q_norm.weight": (head,), "attn_k_norm.weight": (head,)}
    dense = {f"ffn_{part}.weight": (hidden, width) for part in ("gate", "up")}
    dense["ffn_down.weight"] = (width, hidden)
    norm = {"ffn_norm.weight": (width,)}
    after = {"post_attention_norm.weight": (width,)}
    if architecture == "qwen3":
        return attention | head_norms | dense | norm
    if architecture == "gemma3":
        return attention | head_norms | dense | norm | after | {"post_ffw_norm.weight": (width,)}
    experts = {name.replace(".", "_exps."): (4, *shape) for name, shape in dense.items()}
    experts["ffn_gate_inp.weight"] = (4, width)
    if architecture == "qwen3moe":
        return attention | head_norms | norm | experts
    if architecture == "qwen35moe":
        shared = {name.replace(".", "_shexp."): shape for name, shape in dense.items()}
        dense = experts | shared | {"ffn_gate_inp_shexp.weight": (width,)}
    if architecture == "mamba":
        inner = 2 * width
        return {
            "ssm_in.weight": (2 * inner, width),
            "ssm_conv1d.weight": (inner, 4),
            "ssm_conv1d.bias": (inner,),
            "ssm_x.weight": (4 + 2 * 16, inner),
            "ssm_dt.weight": (inner, 4),
            "ssm_dt.bias": (inner,),
            "ssm_a": (inner, 16),
            "ssm_d": (inner,),
            "ssm_out.weight": (width, inner),
        }
    if architecture.startswith("qwen35") and index % 2:
        return attention | {"attn_q.weight": (2 * width, width)} | head_norms | dense | after
    if architecture.startswith("qwen35"):
        recurrent = {
            "attn_qkv.weight": (192, width),
            "attn_gate.weight": (64, width),
            "ssm_conv1d.weight": (192, 4),
            "ssm_dt.bias": (4,),
            "ssm_a": (4,),
            "ssm_beta.weight": (4, width),
            "ssm_alpha.weight": (4, width),
            "ssm_norm.weight": (16,),
            "ssm_out.weight": (width, 64),
        }
        return recurrent | dense | after
    return attention | dense | norm


def _own_keys(architecture, width, hidden):
    ssm = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.time_step_rank": 4}
    experts = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": hidden}
    hybrid = ssm | {"ssm.inner_size": 64, "ssm.group_count": 4, "full_attention_interval": 2}
    hybrid["rope.dimension_sections"] = [4, 2, 2, 0]
    return {
        "gemma3": {"attention.sliding_window": 32},
        "qwen3moe": experts,
        "mamba": ssm
        | {"ssm.inner_size": 2 * width, "attention.head_count": 0, "attention.head_count_kv": 0},
        "qwen35": hybrid,
        "qwen35moe": hybrid | experts | {"expert_shared_feed_forward_length": hidden},
    }.get(architecture, {})


def random_model(
    path,
    architecture="llama",
    *,
    noise=0.0,
    contrary=False,
    sharpness=4,
    tokens=None,
    width=64,
    layers=2,
    head=16,
    context=512,
    dtype=np.float32,
    more_tensors=(),
    **options,
):
    """A model that never ends its reply. Equal shapes give equal weights, apart from `noise`.

    A `contrary` one likes least what the original likes most.
    """
    tokens, hidden = tokens or vocabulary(), 2 * width
    shapes = {"output_norm.weight": (width,)}
    for index in range(layers):
        layer = {"attn_norm.weight": (width,)} | _layer(architecture, index, width, hidden, head)
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    shapes |= dict.fromkeys(("token_embd.weight", "output.weight"), (len(tokens), width))
    tensors = dict(more_tensors)
    for number, (name, shape) in enumerate(shapes.items()):
        values = np.random.default_rng(number).standard_normal(shape, np.float32)
        if name.endswith("ssm_a"):
            tensors[name] = -0.1 * np.abs(values)
        elif len(shape) == 1:
            tensors[name] = np.ones(shape, np.float32)
        else:
            scale = 1.0 if name == "token_embd.weight" else shape[-1] ** -0.5
            tensors[name] = (values * scale).astype(dtype)
    output = tensors["output.weight"]
    if noise:
        output += noise * width**-0.5 * np.random.default_rng(999).standard_normal(output.shape)
    output *= -sharpness if contrary else sharpness
    output[: len(CONTROLS)] = 0
    keys = _shape(width, layers, hidden, context, head) | _own_keys(architecture, width, hidden)
    return write(path, architecture, keys, tensors, tokens, **options)


def scripted_model(path, pieces, *, loop=False, special=(), context=512, hidden=32, **options):
    """A model that answers anything with `pieces`, a token each, and then ends or starts again.

    Each token decides the next, so no piece may come twice. `special` gives pieces a token type.
    """
    data = [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]
    kinds = dict(special)
    tokens = vocabulary()
    for piece, raw in zip(pieces, data, strict=True):
        if len(raw) > 1:
            tokens.append((piece, kinds[piece]) if piece in kinds else (spelled(raw), 1))
    longer = iter(range(len(vocabulary()), len(tokens)))
    script = [next(longer) if len(raw) > 1 else len(CONTROLS) + raw[0] for raw in data]
    assert len(set(script)) == len(script)
    width = -(-len(tokens) // 32) * 32
    following = dict(pairwise([*script, script[0] if loop else EOS]))
    output = np.zeros((len(tokens), width), np.float32)
    for token in range(len(tokens)):
        output[following.get(token, script[0]), token] = 2.0
    layer = {"attn_norm.weight": (width,)} | _layer("llama", 0, width, hidden, 16)
    tensors = {f"blk.0.{name}": np.zeros(shape, np.float32) for name, shape in layer.items()}
    tensors["token_embd.weight"] = np.eye(len(tokens), width, dtype=np.float32)
    tensors["output_norm.weight"] = np.ones(width, np.float32)
    tensors["output.weight"] = output
    return write(path, "llama", _shape(width, 1, hidden, context), tensors, tokens, **options)


def long_rope_model(path, original_context):
    """It rotates its keys otherwise in a context that is longer than the original."""
    factors = {"long": 4.0, "short": 1.0}
    return random_model(
        path,
        context=4096,
        metadata={
            "llama.rope.scaling.type": "longrope",
            "llama.rope.scaling.original_context_length": original_context,
        },
        more_tensors={f"rope_factors_{k}.weight": np.full(8, f, "f4") for k, f in factors.items()},
    )
