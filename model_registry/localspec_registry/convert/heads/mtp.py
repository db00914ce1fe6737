"""Converts the MTP layer in a checkpoint of Qwen3.5 or Qwen3-Next, without the model's layers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec_registry.convert.checkpoint import DerivedTensor, LazyTensor, StoredTensor
from localspec_registry.convert.heads import base
from localspec_registry.convert.heads.base import HeadConverter, Keys, Tensors
from localspec_registry.convert.llama import head_size, rope
from localspec_registry.metadata.header import Header
from localspec_registry.metadata.model_arch import ModelArch

_ARCHITECTURES = {"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe", "qwen3_next": "qwen3next"}
_PARTS = ("gate", "up", "down")
_OUTER = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_IN_LAYER = base.LAYER_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in _PARTS},
}


def _architecture(config: dict[str, Any]) -> str:
    return _ARCHITECTURES.get(str(config.get("model_type")).removesuffix("_text"), "")


class QwenMTPConverter(HeadConverter):
    what = "An MTP head"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.architecture = _architecture(config)

    @staticmethod
    def recognises(config: dict[str, Any]) -> bool:
        return bool(_architecture(config))

    def suits(self, target: ModelArch) -> bool:
        shape = self.architecture, self.config.get("num_hidden_layers")
        return super().suits(target) and shape == (target.architecture, target.layers)

    def reads(self, name: str) -> bool:
        return name.startswith("mtp.") or name.removesuffix(".weight") in _OUTER

    def keys(self, target: ModelArch, header: Header, tensors: Tensors) -> Keys:
        config = self.config | rope(self.config)
        rotated, value_heads = config.get("partial_rotary_factor"), config["linear_num_value_heads"]
        keys: Keys = {
            "block_count": config["num_hidden_layers"] + 1,
            "nextn_predict_layers": 1,
            "full_attention_interval": config.get("full_attention_interval", 4),
            "rope.dimension_count": int(head_size(config) * (rotated or 0.25)),
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": config["linear_value_head_dim"] * value_heads,
            "expert_count": config.get("num_experts"),
            "expert_used_count": config.get("num_experts_per_tok"),
            "expert_feed_forward_length": config.get("moe_intermediate_size"),
            "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        }
        if self.architecture != "qwen3next":
            keys["rope.dimension_sections"] = [*config.get("mrope_section", (11, 11, 10)), 0][:4]
        if kinds := config.get("layer_types"):
            keys["attention.recurrent_layers"] = [k == "linear_attention" for k in [*kinds, "mtp"]]
        return keys

    def tensors(self, stored: dict[str, StoredTensor]) -> Tensors:
        layer = self.config["num_hidden_layers"]
        if not any(name.startswith("mtp.") for name in stored):
            raise ValueError("it has no MTP layer, which is all that could be converted")
        moved: dict[str, LazyTensor] = {
            name.replace("mtp.layers.0.", "mtp.").replace("mtp.", f"layers.{layer}."): tensor
            for name, tensor in stored.items()
        }
        if experts := self.config.get("num_experts"):
            _join_experts(moved, f"layers.{layer}.mlp.experts.", experts)
        tensors = base.renamed(moved, _OUTER, _IN_LAYER)
        parts = ("nextn.eh_proj", "attn_q", "attn_output", "ffn_up_exps" if experts else "ffn_up")
        untied = () if self.config.get("tie_word_embeddings") else ("output",)
        base.require(tensors, range(layer, layer + 1), parts, "token_embd", "output_norm", *untied)
        return tensors

    def changed(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """These checkpoints store a norm's weights as their distance from 1."""
        return values + 1 if name.endswith("norm.weight") else values


def _join_experts(tensors: dict[str, LazyTensor], prefix: str, count: int) -> None:
    """Leaves three tensors for all experts, from three for each or from two for all."""

    def half(both: LazyTensor, index: int) -> DerivedTensor:
        experts, rows, width = both.shape
        shape = experts, rows // 2, width
        return DerivedTensor(shape, lambda dtype: np.split(both.read(dtype), 2, axis=1)[index])

    def stacked(each: list[LazyTensor]) -> DerivedTensor:
        shape = len(each), *each[0].shape
        return DerivedTensor(shape, lambda dtype: np.stack([one.read(dtype) for one in each]))

    for name in (f"{prefix}gate_up_proj", f"{prefix}down_proj"):
        if name in tensors:
            tensors[f"{name}.weight"] = tensors.pop(name)
    if both := tensors.pop(f"{prefix}gate_up_proj.weight", None):
        tensors[f"{prefix}gate_proj.weight"] = half(both, 0)
        tensors[f"{prefix}up_proj.weight"] = half(both, 1)
        return
    for part in _PARTS:
        each = [tensors.pop(f"{prefix}{n}.{part}_proj.weight") for n in range(count)]
        tensors[f"{prefix}{part}_proj.weight"] = stacked(each)
