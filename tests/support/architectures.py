"""The keys and tensor shapes of draft heads, at any size."""

from dataclasses import replace

from localspec.generated.architectures import (
    TARGETS,
    HParams,
    ModelLayout,
    blocks,
    common_keys,
    gemma4,
    gemma4_layer,
    llama_layer,
    mtp_file,
    named,
    outer_tensors,
    qwen3_layer,
    without,
)
from tests.support import tiny

__all__ = ["HEADS", "KINDS", "MASK", "TARGETS", "TINY", "HParams", "tapped"]

MASK = tiny.CONTROLS.index("<pad>")
TINY = HParams()


def assistant(size):
    """It is narrower than its target, and has a sliding and a full layer."""
    own = replace(size, width=size.width * 3 // 4, layers=2, interval=2)
    keys = gemma4(own).keys | {"embedding_length_out": size.width, "nextn_predict_layers": 2}
    layer = without(gemma4_layer(own), "attn_k", "attn_v", "attn_k_norm")
    others = {
        "nextn.pre_projection": (own.width, 2 * size.width),
        "nextn.post_projection": (size.width, own.width),
        "rope_freqs": (size.head_dim // 2,),
    }
    shapes = without(outer_tensors(own), "output.weight") | named("", others) | blocks([layer] * 2)
    return ModelLayout("gemma4-assistant", keys, shapes)


def tapped(size):
    """The target's layers whose inputs a head reads. They are out of order, as a file may be."""
    return [size.layers // 2, size.layers // 4, size.layers - 1]


def dflash(size, layers=2, block=8, more=(), more_in_layer=()):
    """It borrows the target's embeddings and output matrix."""
    width, own = size.width, replace(size, layers=layers)
    keys = common_keys(own) | {"target_layers": tapped(size), "block_size": block}
    others = {"fc": (width, 3 * width), "enc.output_norm": (width,), "output_norm": (width,)}
    layered = blocks([qwen3_layer(own) | dict(more_in_layer)] * layers)
    shapes = named("", others | dict(more)) | layered
    return ModelLayout("dflash", keys, shapes, {"tokenizer.ggml.mask_token_id": MASK})


def dspark(size, rank=32):
    more = dict.fromkeys(("markov_w1", "markov_w2"), (size.vocabulary, rank))
    return dflash(size, more=more | {"conf_proj": (1, size.width + rank), "conf_proj.bias": (1,)})


def dflash2(size, rank=32, taps=2, group=16):
    more = dict.fromkeys(("selector_predecessor", "selector_successor"), (size.vocabulary, rank))
    more["selector_hidden"] = (rank, size.width)
    convolutions = {}
    for part in ("attn", "ffn"):
        convolutions[f"{part}_conv_base."] = (2, taps, size.width)
        convolutions[f"{part}_conv_proj"] = (2 * taps * size.width // group, size.width)
    layout = dflash(size, more=more, more_in_layer=convolutions)
    keys = {"conv_kernel_size": taps, "conv_group_size": group}
    return replace(layout, keys=layout.keys | keys | {"selector_rank": rank, "selector_top_k": 4})


def lilicorr(size, block=8, top_k=4, hidden=32, heads=2):
    """Its scorer has one layer, which is numbered after the block's, and then a feature MLP."""
    width, nodes = size.width, (block - 1) * top_k
    linear = {f"lilicorr.{n}_proj": (hidden, width) for n in ("token", "pass_hidden", "context")}
    linear |= {f"lilicorr.{n}_head": (hidden, hidden) for n in ("out", "in", "anchor_out")}
    linear["lilicorr.factor_input_proj"] = (hidden, 3 * hidden)
    linear["lilicorr.layers.0.attn.in_proj"] = (3 * hidden, hidden)
    square = ("2.attn_output", "2.ffn_up", "2.ffn_down", "3.ffn_down")
    linear |= {f"blk.{name}": (hidden, hidden) for name in square}
    linear |= {"blk.3.ffn_up": (hidden, 5), "blk.3.ffn_norm": (5,)}
    more = linear | {f"{name}.bias": shape[:1] for name, shape in linear.items()}
    norms = ("blk.2.attn_norm", "blk.2.ffn_norm", "lilicorr.output_norm", "lilicorr.anchor_norm")
    more |= dict.fromkeys(norms, (hidden,))
    more["lilicorr.slot_embedding"] = (block - 1, hidden)
    more["lilicorr.rank_embedding"] = (top_k, hidden)
    more["lilicorr.attention_bias.bias"] = (heads, nodes, nodes)
    keys = dict.fromkeys(("hidden_size", "factor_dim", "mlp_hidden_size"), hidden)
    keys |= {"candidate_topk": top_k, "num_heads": heads, "num_layers": 1}
    keys |= {"vector_eps": 1e-6, "logit_scale": 8.0}
    layout = dflash2(size)
    shapes = {name: shape for name, shape in layout.shapes.items() if "selector" not in name}
    return ModelLayout(
        "dflash",
        {key: value for key, value in layout.keys.items() if "selector" not in key},
        shapes | named("", more),
        layout.metadata | {f"lilicorr.{key}": value for key, value in keys.items()},
    )


def eagle3(size):
    """It borrows the target's embeddings and output matrix."""
    width = size.width
    keys = common_keys(replace(size, layers=1))
    keys |= {"target_layers": tapped(size), "target_hidden_size": width}
    layer = llama_layer(size, n_inputs=2) | {"attn_norm_2": (width,)}
    others = {"fc": (width, 3 * width), "output_norm": (width,)}
    return ModelLayout("eagle3", keys, named("", others) | blocks([layer]))


def eagle3_d2t(size):
    """It has an output matrix of its own, for some of the words."""
    layout, words = eagle3(size), size.vocabulary * 7 // 8
    more = {"output.weight": (words, size.width), "d2t": (words,)}
    return replace(layout, shapes=layout.shapes | more)


HEADS = {
    "mtp-file": mtp_file,
    "assistant": assistant,
    "dflash": dflash,
    "dflash2": dflash2,
    "dspark": dspark,
    "lilicorr": lilicorr,
    "eagle3": eagle3,
    "eagle3-d2t": eagle3_d2t,
}
# Each kind of head, and the target that it is tested on. "mtp" is built in.
KINDS = {
    "mtp": "mtp",
    "mtp-file": "qwen35",
    "assistant": "gemma4",
    "dflash": "qwen3",
    "dflash2": "qwen3",
    "dspark": "qwen3",
    "eagle3": "llama",
    "eagle3-d2t": "llama",
}
