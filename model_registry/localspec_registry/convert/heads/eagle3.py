"""Converts an EAGLE-3 head, in the layout of its authors or of vLLM's speculators."""

from typing import Any

from numpy.typing import NDArray

from localspec_registry.convert import llama
from localspec_registry.convert.checkpoint import StoredTensor
from localspec_registry.convert.heads import base
from localspec_registry.convert.heads.base import HeadConverter, Keys, Tensors
from localspec_registry.metadata.header import Header
from localspec_registry.metadata.model_arch import ModelArch

_OUTER = {
    "fc": "fc",
    "input_norm": "enc.output_norm",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens": "token_embd",
}
_IN_LAYER = base.LAYER_NAMES | {"hidden_norm": "attn_norm_2"}


class Eagle3Converter(HeadConverter):
    what, architecture = "An EAGLE-3 head", "eagle3"

    @staticmethod
    def recognises(config: dict[str, Any]) -> bool:
        return "draft_vocab_size" in config and config.get("num_hidden_layers") == 1

    def keys(self, target: ModelArch, header: Header, tensors: Tensors) -> Keys:
        config, usual = self.config, [2, target.layers // 2, target.layers - 3]
        return {
            "vocab_size": config["vocab_size"],
            "rope.dimension_count": llama.head_size(config),
            "target_layers": config.get("eagle_aux_hidden_state_layer_ids") or usual,
            # This is what the head reads, whatever the target that was named has.
            "target_hidden_size": tensors["fc.weight"].shape[1] // 3,
            "norm_before_residual": bool(config.get("norm_before_residual")),
            "norm_before_fc": bool(config.get("norm_before_fc")),
        }

    def tensors(self, stored: dict[str, StoredTensor]) -> Tensors:
        d2t = stored.pop("d2t", None)
        numbered = {name.replace("midlayer.", "layers.0."): t for name, t in stored.items()}
        tensors = base.renamed(numbered, _OUTER, _IN_LAYER)
        parts = tuple(
            part for part in _IN_LAYER.values() if not part.endswith(("q_norm", "k_norm"))
        )
        base.require(tensors, range(1), parts, "fc", "output_norm")
        if d2t:
            tensors["d2t"] = base.token_ids(d2t)
        if (factors := llama.rope_factors(self.config)) is not None:
            tensors["rope_freqs.weight"] = factors
        return tensors

    def changed(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return llama.interleaved(name, values, self.config)
