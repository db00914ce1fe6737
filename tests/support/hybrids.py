"""Tiny hybrid models of several architectures, whose attention suits our kernels."""

from dataclasses import replace

from localspec.generated.architectures import (
    TARGETS,
    HParams,
    ModelLayout,
    blocks,
    common_keys,
    llama_layer,
    named,
    outer_tensors,
    qwen3_layer,
    without,
)
from tests.support import heads, tiny

# As in the real ones, several heads of values share each head of keys.
SIZE = HParams(width=128, heads=2, kv_heads=1, head_dim=64, ssm_groups=2, ssm_state=32)
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output", "attn_q_norm", "attn_k_norm")


def _qwen3next(size):
    layout = TARGETS["qwen35moe"](size)
    shapes = {
        name.replace("ssm_beta", "ssm_ba"): (2 * shape[0], shape[1]) if "beta" in name else shape
        for name, shape in layout.shapes.items()
        if "ssm_alpha" not in name
    }
    return ModelLayout("qwen3next", without(layout.keys, "rope.dimension_sections"), shapes)


def _mamba2(size):
    """The keys, and the tensors of a layer."""
    inner, count = 2 * size.width, size.ssm_heads
    mixed = inner + 2 * size.ssm_state
    sizes = {"conv_kernel": 4, "inner_size": inner, "state_size": size.ssm_state, "group_count": 1}
    keys = {f"ssm.{key}": value for key, value in (sizes | {"time_step_rank": count}).items()}
    return common_keys(size) | keys, {
        "ssm_in": (inner + mixed + count, size.width),
        "ssm_conv1d": (mixed, 4),
        "ssm_conv1d.bias": (mixed,),
        "ssm_dt.bias": (count,),
        "ssm_a.": (count, 1),
        "ssm_d.": (count, 1),
        "ssm_norm": (inner,),
        "ssm_out": (size.width, inner),
    }


def _alternating(architecture, size, keys, recurrent, attending):
    keys = keys | {"attention.head_count_kv": [0, size.kv_heads] * (size.layers // 2)}
    layers = [without(attending, *_ATTENTION) | recurrent, attending] * (size.layers // 2)
    return ModelLayout(architecture, keys, outer_tensors(size) | blocks(layers))


def _granite(size):
    return _alternating("granitehybrid", size, *_mamba2(size), llama_layer(size))


def _falcon_h1(size):
    keys, mamba = _mamba2(size)
    layer = without(llama_layer(size), "ffn_norm") | mamba | {"ffn_norm.": (size.width,)}
    return ModelLayout("falcon-h1", keys, outer_tensors(size) | blocks([layer] * size.layers))


def _lfm2(size):
    width, keys = size.width, common_keys(size) | {"shortconv.l_cache": 3}
    shapes = {"conv": (width, 3), "in_proj": (3 * width, width), "out_proj": (width, width)}
    convolution = {f"shortconv.{name}": shape for name, shape in shapes.items()}
    layout = _alternating("lfm2", size, keys, convolution, qwen3_layer(size))
    norm = named("", {"token_embd_norm": (width,)})
    return replace(layout, shapes=without(layout.shapes, "output_norm.weight") | norm)


LAYOUTS = {
    "qwen35": TARGETS["qwen35"],
    "qwen35moe": TARGETS["qwen35moe"],
    "qwen3next": _qwen3next,
    "granitehybrid": _granite,
    "falcon-h1": _falcon_h1,
    "lfm2": _lfm2,
}


def random_hybrid(path, kind, size=SIZE, noise=0.0):
    """With `noise` it is a draft for the model without, which is sometimes wrong."""
    layout = LAYOUTS[kind](size)
    values = {name: heads.random_tensor(name, shape, size) for name, shape in layout.shapes.items()}
    output, controls = values["output.weight"], len(tiny.CONTROLS)
    output[controls:] += noise * output[: controls - 1 : -1]
    return heads.write(path, layout, values, tiny.vocabulary())
