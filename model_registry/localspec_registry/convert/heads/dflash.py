"""Converts a DFlash, DFlash2 or DSpark head whose layers are Qwen3's."""

from typing import Any

from numpy.typing import NDArray

from localspec_registry.convert.checkpoint import StoredTensor
from localspec_registry.convert.heads import base
from localspec_registry.convert.heads.base import HeadConverter, Keys, Tensors
from localspec_registry.convert.llama import head_size, rope
from localspec_registry.metadata.header import Header
from localspec_registry.metadata.model_arch import ModelArch

_DFLASH = ("DFlashDraftModel", "DFlash2DraftModel")
_DSPARK = (
    "Qwen3DSparkModel",
    "DSparkDraftModel",
    "DSparkSpeculator",
    "Lfm2DSparkDraftModel",
    "LingDSparkModel",
)
_OUTER = {
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens": "token_embd",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
}
_IN_LAYER = base.LAYER_NAMES | {
    "self_attn.sinks": "attn_sinks",
    "self_attn.attention_sink_bias": "attn_sinks",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
}
# These are plain parameters in a checkpoint, and weights in a GGUF file.
_UNSUFFIXED = ("_codebook", "sinks", "sink_bias")
_ROTATED = tuple(f"attn_{part}.weight" for part in ("q", "k", "q_norm", "k_norm"))


def _is_one_of(config: dict[str, Any], classes: tuple[str, ...]) -> bool:
    named = config.get("architectures")
    return isinstance(named, list) and any(name in classes for name in named)


class DFlashConverter(HeadConverter):
    what, architecture = "A DFlash or DSpark head", "dflash"

    @staticmethod
    def recognises(config: dict[str, Any]) -> bool:
        return _is_one_of(config, _DFLASH + _DSPARK)

    def suits(self, target: ModelArch) -> bool:
        layers = self.config.get("num_target_layers", target.layers)
        return super().suits(target) and layers == target.layers

    def keys(self, target: ModelArch, header: Header, tensors: Tensors) -> Keys:
        config = self.config | self.config.get("dflash_config", {})
        # The first names layers by their outputs, and the second by their inputs, as GGUF does.
        after = [layer + 1 for layer in config.get("target_layer_ids", ())]
        rotated = (config | rope(config)).get("partial_rotary_factor")
        # The head takes the target's embeddings, which Gemma scales.
        scale = target.width**0.5 if target.architecture.startswith("gemma") else None
        scales = {
            "attention.value_scale": config.get("attention_value_scale"),
            "logit_scale": config.get("output_multiplier"),
            "final_logit_softcapping": config.get("final_logit_softcapping") or None,
            "embedding_scale": config.get("input_embedding_scale") or scale,
        }
        keys: Keys = {key: float(value) for key, value in scales.items() if value is not None}
        keys |= {
            "block_size": config.get("block_size", 16),
            "target_layers": config.get("aux_hidden_state_layer_ids") or after or None,
            "tokenizer.ggml.mask_token_id": config["mask_token_id"],
            "rope.dimension_count": rotated and int(rotated * head_size(config)),
            "attention.causal": config.get("is_causal", config.get("causal")),
        }
        for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"):
            keys[key] = config.get(key)
        if any(header.numbers(f"{target.architecture}.rope.dimension_sections")):
            # Of the target's M-RoPE positions, the head uses only the time.
            keys["rope.dimension_sections"] = [head_size(config) // 2, 0, 0, 0]
        if _is_one_of(config, _DSPARK):
            like_eagle = {"transformer_layer_config", "aux_hidden_state_layer_ids"} & config.keys()
            keys["sample_from_anchor"] = bool(config.get("sample_from_anchor", not like_eagle))
            keys["has_confidence_head"] = "conf_proj.weight" in tensors
        return keys | _window_keys(config)

    def tensors(self, stored: dict[str, StoredTensor]) -> Tensors:
        config, d2t = self.config, stored.pop("d2t", None)
        if config.get("markov_head_type", "vanilla") != "vanilla":
            raise ValueError(f"llama.cpp has no {config['markov_head_type']} Markov head")
        if not config.get("has_embed_tokens", True):
            stored.pop("embed_tokens.weight", None)
        is_reduced = config.get("draft_vocab_size") not in (None, config["vocab_size"])
        if _is_one_of(config, _DSPARK) and not is_reduced:
            # It is a copy of the target's, and so is a d2t that maps each token to itself.
            stored.pop("lm_head.weight", None)
            d2t = None
        elif is_reduced and not d2t:
            raise ValueError("it lacks the tensor d2t")
        suffixed = {n + ".weight" * n.endswith(_UNSUFFIXED): t for n, t in stored.items()}
        tensors = base.renamed(suffixed, _OUTER, _IN_LAYER)
        # Without attn_v, a layer's values are its keys.
        parts = tuple(part for part in base.LAYER_NAMES.values() if part != "attn_v")
        layers = range(config["num_hidden_layers"])
        base.require(tensors, layers, parts, "fc", "enc.output_norm", "output_norm")
        if d2t:
            tensors["d2t"] = base.token_ids(d2t)
        return tensors

    def changed(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """llama.cpp rotates row i of a head with row i + half, and some checkpoints neighbours."""
        if self.config.get("rope_is_neox_style", True) or not name.endswith(_ROTATED):
            return values
        pairs = values.reshape(-1, head_size(self.config) // 2, 2, *values.shape[1:])
        return pairs.swapaxes(1, 2).reshape(values.shape)


def _window_keys(config: dict[str, Any]) -> Keys:
    window = config.get("swa_window_size") or config.get("sliding_window")
    if config.get("use_swa"):
        pattern = [True] * config["num_hidden_layers"]
    else:
        kinds = config.get("layer_types") if config.get("use_sliding_window") else None
        pattern = [kind == "sliding_attention" for kind in kinds or ()]
    if not (window and any(pattern)):
        return {}
    return {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}
