"""This module lists the GGUF keys and tensor shapes of several architectures, at any size."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from localspec.generated.tokens import vocabulary

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class HParams:
    """HParams are a model's sizes. In qwen35 and gemma4, each `interval`-th layer attends fully."""

    width: int = 64
    layers: int = 4
    ffn_width: int = 128
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    vocabulary: int = len(vocabulary())
    context: int = 512
    interval: int = 2
    window: int = 32
    ssm_heads: int = 4
    ssm_groups: int = 4
    ssm_state: int = 16
    experts: int = 0
    experts_used: int = 8


@dataclass(frozen=True)
class ModelLayout:
    """A ModelLayout is a file's keys and tensor shapes, with the axes in NumPy's order.

    The writer puts the architecture's name before the `keys`, but not before the `metadata`.
    """

    architecture: str
    keys: dict[str, object]
    shapes: Shapes
    metadata: dict[str, object] = field(default_factory=dict)


def common_keys(size: HParams) -> dict[str, object]:
    return {
        "context_length": size.context,
        "embedding_length": size.width,
        "block_count": size.layers,
        "feed_forward_length": size.ffn_width,
        "attention.head_count": size.heads,
        "attention.head_count_kv": size.kv_heads,
        "attention.key_length": size.head_dim,
        "attention.value_length": size.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": size.head_dim,
    }


def named(prefix: str, shapes: Shapes) -> Shapes:
    """Adds the prefix to each name, and `.weight` unless the name ends in `.bias` or in a dot."""
    return {
        prefix + (name.removesuffix(".") if name.endswith((".", ".bias")) else f"{name}.weight"): s
        for name, s in shapes.items()
    }


def blocks(layers: Iterable[Shapes]) -> Shapes:
    each = (named(f"blk.{index}.", layer) for index, layer in enumerate(layers))
    return {name: shape for layer in each for name, shape in layer.items()}


def without(shapes: Shapes, *names: str) -> Shapes:
    return {name: shape for name, shape in shapes.items() if name not in names}


def outer_tensors(size: HParams) -> Shapes:
    table = (size.vocabulary, size.width)
    return named("", {"token_embd": table, "output": table, "output_norm": (size.width,)})


def _feed_forward(size: HParams) -> Shapes:
    wide = (size.ffn_width, size.width)
    return {"attn_norm": (size.width,), "ffn_gate": wide, "ffn_up": wide, "ffn_down": wide[::-1]}


def llama_layer(size: HParams, n_inputs: int = 1) -> Shapes:
    """Returns a layer's shapes. The input of EAGLE-3's attention is two vectors side by side."""
    queries, keys = size.heads * size.head_dim, size.kv_heads * size.head_dim
    return _feed_forward(size) | {
        "attn_q": (queries, n_inputs * size.width),
        "attn_k": (keys, n_inputs * size.width),
        "attn_v": (keys, n_inputs * size.width),
        "attn_output": (size.width, queries),
        "ffn_norm": (size.width,),
    }


def qwen3_layer(size: HParams) -> Shapes:
    return llama_layer(size) | {"attn_q_norm": (size.head_dim,), "attn_k_norm": (size.head_dim,)}


def _mixture(size: HParams, layer: Shapes, shared: bool = False) -> Shapes:
    """Replaces the layer's feed-forward network with experts. Every token uses a `shared` one."""
    dense = ("ffn_gate", "ffn_up", "ffn_down")
    experts = {f"{name}_exps": (size.experts, *layer[name]) for name in dense}
    if shared:
        experts |= {f"{name}_shexp": layer[name] for name in dense}
        experts["ffn_gate_inp_shexp"] = (size.width,)
    return without(layer, *dense) | {"ffn_gate_inp": (size.experts, size.width)} | experts


def _expert_keys(size: HParams) -> dict[str, object]:
    return {
        "expert_count": size.experts,
        "expert_feed_forward_length": size.ffn_width,
        "expert_used_count": min(size.experts_used, size.experts),
    }


def _qwen35_layer(size: HParams, full: bool) -> Shapes:
    layer = _dense_qwen35_layer(size, full)
    return _mixture(size, layer, shared=True) if size.experts else layer


def _dense_qwen35_layer(size: HParams, full: bool) -> Shapes:
    after = {"post_attention_norm": (size.width,)}
    if full:
        gated = {"attn_q": (2 * size.heads * size.head_dim, size.width)}
        return without(qwen3_layer(size), "ffn_norm") | gated | after
    values = size.ssm_heads * size.ssm_state
    mixed = values + 2 * size.ssm_groups * size.ssm_state
    recurrent: Shapes = {
        "attn_qkv": (mixed, size.width),
        "attn_gate": (values, size.width),
        "ssm_conv1d": (mixed, 4),
        "ssm_dt.bias": (size.ssm_heads,),
        "ssm_a.": (size.ssm_heads,),
        "ssm_beta": (size.ssm_heads, size.width),
        "ssm_alpha": (size.ssm_heads, size.width),
        "ssm_norm": (size.ssm_state,),
        "ssm_out": (size.width, values),
    }
    return _feed_forward(size) | recurrent | after


def gemma4_layer(size: HParams) -> Shapes:
    after = dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (size.width,))
    return qwen3_layer(size) | after | {"layer_output_scale": (1,)}


def _full_attention(size: HParams) -> list[bool]:
    return [(index + 1) % size.interval == 0 for index in range(size.layers)]


def llama(size: HParams) -> ModelLayout:
    return ModelLayout(
        "llama", common_keys(size), outer_tensors(size) | blocks([llama_layer(size)] * size.layers)
    )


def qwen3(size: HParams) -> ModelLayout:
    return ModelLayout(
        "qwen3", common_keys(size), outer_tensors(size) | blocks([qwen3_layer(size)] * size.layers)
    )


def qwen3moe(size: HParams) -> ModelLayout:
    layer, keys = _mixture(size, qwen3_layer(size)), common_keys(size) | _expert_keys(size)
    return ModelLayout("qwen3moe", keys, outer_tensors(size) | blocks([layer] * size.layers))


def qwen35(size: HParams) -> ModelLayout:
    """Returns the layout of `qwen35`, or of `qwen35moe` if the size has experts."""
    keys = common_keys(size) | {
        "ssm.conv_kernel": 4,
        "ssm.state_size": size.ssm_state,
        "ssm.time_step_rank": size.ssm_heads,
        "ssm.group_count": size.ssm_groups,
        "ssm.inner_size": size.ssm_heads * size.ssm_state,
        "full_attention_interval": size.interval,
        "rope.dimension_sections": [size.head_dim // 4, size.head_dim // 8, size.head_dim // 8, 0],
    }
    layers = [_qwen35_layer(size, full) for full in _full_attention(size)]
    if size.experts:
        keys |= _expert_keys(size) | {"expert_shared_feed_forward_length": size.ffn_width}
    architecture = "qwen35moe" if size.experts else "qwen35"
    return ModelLayout(architecture, keys, outer_tensors(size) | blocks(layers))


def _with_experts(size: HParams) -> HParams:
    return size if size.experts else replace(size, experts=4, experts_used=2)


def qwen35moe(size: HParams) -> ModelLayout:
    return qwen35(_with_experts(size))


def gemma4(size: HParams) -> ModelLayout:
    keys = common_keys(size) | {
        "attention.sliding_window": size.window,
        "attention.sliding_window_pattern": [not full for full in _full_attention(size)],
        "attention.key_length_swa": size.head_dim,
        "attention.value_length_swa": size.head_dim,
        "rope.dimension_count_swa": size.head_dim,
        "embedding_length_per_layer_input": 0,
    }
    shapes = outer_tensors(size) | blocks([gemma4_layer(size)] * size.layers)
    return ModelLayout("gemma4", keys, shapes | {"rope_freqs.weight": (size.head_dim // 2,)})


def mtp_file(size: HParams) -> ModelLayout:
    width = size.width
    joining: Shapes = {"nextn.eh_proj": (width, 2 * width)}
    joining |= dict.fromkeys(("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"), (width,))
    block = named(f"blk.{size.layers}.", _qwen35_layer(size, full=True) | joining)
    target = qwen35(size)
    keys = target.keys | {"block_count": size.layers + 1, "nextn_predict_layers": 1}
    return ModelLayout(target.architecture, keys, outer_tensors(size) | block)


def mtp(size: HParams) -> ModelLayout:
    """Returns the layout of a target with a built-in MTP head."""
    head = mtp_file(size)
    return replace(head, shapes=qwen35(size).shapes | head.shapes)


def mtp_moe(size: HParams) -> ModelLayout:
    return mtp(_with_experts(size))


TARGETS = {
    "llama": llama,
    "qwen3": qwen3,
    "qwen3moe": qwen3moe,
    "qwen35": qwen35,
    "qwen35moe": qwen35moe,
    "gemma4": gemma4,
    "mtp": mtp,
    "mtp-moe": mtp_moe,
}
