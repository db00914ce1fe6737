"""The keys and tensor shapes of targets and of draft heads, at any size."""

from dataclasses import dataclass, field, replace

from tests.support import tiny

MASK = tiny.CONTROLS.index("<pad>")


@dataclass(frozen=True)
class Size:
    """`interval` makes every nth layer of qwen35 and gemma4 full attention."""

    width: int = 64
    layers: int = 4
    hidden: int = 128
    heads: int = 4
    kv_heads: int = 2
    head: int = 16
    vocabulary: int = len(tiny.vocabulary())
    context: int = 512
    interval: int = 2
    window: int = 32
    ssm_heads: int = 4
    ssm_groups: int = 4
    ssm_state: int = 16
    experts: int = 0


TINY = Size()


@dataclass(frozen=True)
class Plan:
    """Shapes are NumPy's. `keys` lack the architecture's name; `metadata` has whole keys."""

    architecture: str
    keys: dict
    shapes: dict
    metadata: dict = field(default_factory=dict)


def _keys(size):
    return {
        "context_length": size.context,
        "embedding_length": size.width,
        "block_count": size.layers,
        "feed_forward_length": size.hidden,
        "attention.head_count": size.heads,
        "attention.head_count_kv": size.kv_heads,
        "attention.key_length": size.head,
        "attention.value_length": size.head,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": size.head,
    }


def _named(prefix, shapes):
    """A name gets the usual suffix unless it has one, or ends in a dot to say that it has none."""
    return {
        prefix + (name.removesuffix(".") if name.endswith((".", ".bias")) else f"{name}.weight"): s
        for name, s in shapes.items()
    }


def _blocks(layers):
    named = (_named(f"blk.{index}.", layer) for index, layer in enumerate(layers))
    return {name: shape for layer in named for name, shape in layer.items()}


def _without(shapes, *names):
    return {name: shape for name, shape in shapes.items() if name not in names}


def _ends(size):
    table = (size.vocabulary, size.width)
    return _named("", {"token_embd": table, "output": table, "output_norm": (size.width,)})


def _feed_forward(size):
    wide = (size.hidden, size.width)
    return {"attn_norm": (size.width,), "ffn_gate": wide, "ffn_up": wide, "ffn_down": wide[::-1]}


def _llama_layer(size, reads=1):
    """Its attention reads that many rows of the model's width."""
    queries, keys = size.heads * size.head, size.kv_heads * size.head
    return _feed_forward(size) | {
        "attn_q": (queries, reads * size.width),
        "attn_k": (keys, reads * size.width),
        "attn_v": (keys, reads * size.width),
        "attn_output": (size.width, queries),
        "ffn_norm": (size.width,),
    }


def _qwen3_layer(size):
    return _llama_layer(size) | {"attn_q_norm": (size.head,), "attn_k_norm": (size.head,)}


def _qwen35_layer(size, full):
    after = {"post_attention_norm": (size.width,)}
    if full:
        gated = {"attn_q": (2 * size.heads * size.head, size.width)}
        return _without(_qwen3_layer(size), "ffn_norm") | gated | after
    values = size.ssm_heads * size.ssm_state
    mixed = values + 2 * size.ssm_groups * size.ssm_state
    recurrent = {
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


def _gemma4_layer(size):
    after = dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (size.width,))
    return _qwen3_layer(size) | after | {"layer_output_scale": (1,)}


def _full(size):
    return [(index + 1) % size.interval == 0 for index in range(size.layers)]


def llama(size):
    return Plan("llama", _keys(size), _ends(size) | _blocks([_llama_layer(size)] * size.layers))


def qwen3(size):
    return Plan("qwen3", _keys(size), _ends(size) | _blocks([_qwen3_layer(size)] * size.layers))


def qwen3moe(size):
    layer = _qwen3_layer(size) | {"ffn_gate_inp": (size.experts, size.width)}
    for name in ("ffn_gate", "ffn_up", "ffn_down"):
        layer[f"{name}_exps"] = (size.experts, *layer.pop(name))
    keys = _keys(size) | {"expert_count": size.experts, "expert_feed_forward_length": size.hidden}
    keys["expert_used_count"] = min(8, size.experts)
    return Plan("qwen3moe", keys, _ends(size) | _blocks([layer] * size.layers))


def qwen35(size):
    keys = _keys(size) | {
        "ssm.conv_kernel": 4,
        "ssm.state_size": size.ssm_state,
        "ssm.time_step_rank": size.ssm_heads,
        "ssm.group_count": size.ssm_groups,
        "ssm.inner_size": size.ssm_heads * size.ssm_state,
        "full_attention_interval": size.interval,
        "rope.dimension_sections": [size.head // 4, size.head // 8, size.head // 8, 0],
    }
    layers = [_qwen35_layer(size, full) for full in _full(size)]
    return Plan("qwen35", keys, _ends(size) | _blocks(layers))


def gemma4(size):
    keys = _keys(size) | {
        "attention.sliding_window": size.window,
        "attention.sliding_window_pattern": [not full for full in _full(size)],
        "attention.key_length_swa": size.head,
        "attention.value_length_swa": size.head,
        "rope.dimension_count_swa": size.head,
        "embedding_length_per_layer_input": 0,
    }
    shapes = _ends(size) | _blocks([_gemma4_layer(size)] * size.layers)
    return Plan("gemma4", keys, shapes | {"rope_freqs.weight": (size.head // 2,)})


def mtp_file(size):
    width = size.width
    joining = {"nextn.eh_proj": (width, 2 * width)}
    joining |= dict.fromkeys(("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"), (width,))
    block = _named(f"blk.{size.layers}.", _qwen35_layer(size, full=True) | joining)
    keys = qwen35(size).keys | {"block_count": size.layers + 1, "nextn_predict_layers": 1}
    return Plan("qwen35", keys, _ends(size) | block)


def mtp(size):
    """The target with its head built in."""
    head = mtp_file(size)
    return replace(head, shapes=qwen35(size).shapes | head.shapes)


def assistant(size):
    """It is narrower than its target, and has a sliding and a full layer."""
    own = replace(size, width=size.width * 3 // 4, layers=2, interval=2)
    keys = gemma4(own).keys | {"embedding_length_out": size.width, "nextn_predict_layers": 2}
    layer = _without(_gemma4_layer(own), "attn_k", "attn_v", "attn_k_norm")
    others = {
        "nextn.pre_projection": (own.width, 2 * size.width),
        "nextn.post_projection": (size.width, own.width),
        "rope_freqs": (size.head // 2,),
    }
    shapes = _without(_ends(own), "output.weight") | _named("", others) | _blocks([layer] * 2)
    return Plan("gemma4-assistant", keys, shapes)


def tapped(size):
    """The target's layers whose inputs a head reads. They are out of order, as a file may be."""
    return [size.layers // 2, size.layers // 4, size.layers - 1]


def dflash(size, layers=2, block=8, more=(), more_in_layer=()):
    """It borrows the target's embeddings and output matrix."""
    width, own = size.width, replace(size, layers=layers)
    keys = _keys(own) | {"target_layers": tapped(size), "block_size": block}
    others = {"fc": (width, 3 * width), "enc.output_norm": (width,), "output_norm": (width,)}
    blocks = _blocks([_qwen3_layer(own) | dict(more_in_layer)] * layers)
    shapes = _named("", others | dict(more)) | blocks
    return Plan("dflash", keys, shapes, {"tokenizer.ggml.mask_token_id": MASK})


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
    plan = dflash(size, more=more, more_in_layer=convolutions)
    keys = {"conv_kernel_size": taps, "conv_group_size": group}
    return replace(plan, keys=plan.keys | keys | {"selector_rank": rank, "selector_top_k": 4})


def eagle3(size):
    """It borrows the target's embeddings and output matrix."""
    width = size.width
    keys = _keys(replace(size, layers=1))
    keys |= {"target_layers": tapped(size), "target_hidden_size": width}
    layer = _llama_layer(size, reads=2) | {"attn_norm_2": (width,)}
    others = {"fc": (width, 3 * width), "output_norm": (width,)}
    return Plan("eagle3", keys, _named("", others) | _blocks([layer]))


def eagle3_d2t(size):
    """It has an output matrix of its own, for some of the words."""
    plan, words = eagle3(size), size.vocabulary * 7 // 8
    more = {"output.weight": (words, size.width), "d2t": (words,)}
    return replace(plan, shapes=plan.shapes | more)


TARGETS = {
    "llama": llama,
    "qwen3": qwen3,
    "qwen3moe": qwen3moe,
    "qwen35": qwen35,
    "gemma4": gemma4,
    "mtp": mtp,
}
HEADS = {
    "mtp-file": mtp_file,
    "assistant": assistant,
    "dflash": dflash,
    "dflash2": dflash2,
    "dspark": dspark,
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
