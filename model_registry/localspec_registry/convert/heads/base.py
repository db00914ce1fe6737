"""What the converters of all kinds of head share: their common keys, and writing the file."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec_registry.convert.checkpoint import LazyTensor, StoredTensor, list_tensors
from localspec_registry.convert.llama import head_size, rope
from localspec_registry.convert.writing import add_key, write_tensors, writing
from localspec_registry.errors import ConversionError
from localspec_registry.metadata.header import Header, read_header
from localspec_registry.metadata.model_arch import ModelArch, describe
from localspec_registry.progress import Report

Keys = dict[str, object]
"""GGUF keys without the architecture's name. Those whose value is None are left out."""
Tensors = dict[str, LazyTensor | NDArray[Any]]

# llama.cpp's name for each part of a decoder layer.
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_YARN = {
    "extrapolation_factor": "ext_factor",
    "attn_factor": "attn_factor",
    "attention_factor": "attn_factor",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
}


class HeadConverter(ABC):
    """The converter of one checkpoint, whose `config` has its nested sections merged into it."""

    what: str
    """Its subject, to begin a sentence with."""
    architecture: str

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    @staticmethod
    @abstractmethod
    def recognises(config: dict[str, Any]) -> bool: ...

    def suits(self, target: ModelArch) -> bool:
        """Whether the head may be for a model of this shape."""
        width = self.config.get("target_hidden_size") or self.config.get("hidden_size")
        return (target.width, target.vocabulary_size) == (width, self.config.get("vocab_size"))

    @abstractmethod
    def keys(self, target: ModelArch, header: Header, tensors: Tensors) -> Keys:
        """The keys beyond the common ones. `header` is the target's."""

    @abstractmethod
    def tensors(self, stored: dict[str, StoredTensor]) -> Tensors:
        """The tensors under llama.cpp's names, from the checkpoint's without their `model.`."""

    def changed(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """A tensor's values as llama.cpp's graph expects them."""
        return values

    def reads(self, name: str) -> bool:
        return name != "t2d"

    def size(self, folder: Path) -> int:
        """The bytes of the F16 file, roughly."""
        return sum(2 * math.prod(tensor.shape) for tensor in self._stored(folder).values())

    def write(self, folder: Path, target: Path, path: Path, title: str, report: Report) -> None:
        """Writes the F16 file, without a tokenizer."""
        require_readable(str(folder), [file.name for file in folder.iterdir()])
        with writing(folder, path, self.architecture, title) as writer:
            tensors = self.tensors(self._stored(folder))
            keys = self._common_keys() | self.keys(describe(target), read_header(target), tensors)
            _add_keys(writer, self.architecture, keys)
            write_tensors(writer, tensors, title, report, self.changed)

    def _stored(self, folder: Path) -> dict[str, StoredTensor]:
        stored = list_tensors(folder, lambda name: self.reads(_short(name)))
        return {_short(name): tensor for name, tensor in stored.items()}

    def _common_keys(self) -> Keys:
        config, scaling = self.config, rope(self.config)
        keys: Keys = {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config.get("intermediate_size"),
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config.get("num_key_value_heads"),
            "attention.key_length": head_size(config),
            "attention.value_length": head_size(config),
            "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
            "rope.freq_base": float(scaling["rope_theta"]),
        }
        kind = scaling.get("rope_type", scaling.get("type"))
        if kind in ("linear", "yarn"):
            keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(scaling["factor"])}
        if kind == "yarn":
            original = (config | scaling)["original_max_position_embeddings"]
            keys["rope.scaling.original_context_length"] = original
            keys["rope.scaling.yarn_truncate"] = scaling.get("truncate")
            for theirs, ours in _YARN.items():
                if scaling.get(theirs) is not None:
                    keys[f"rope.scaling.yarn_{ours}"] = float(scaling[theirs])
        return keys


def require_readable(source: str, files: list[str]) -> None:
    """Refuses a checkpoint with these files if its safetensors are not the whole head."""
    if "mask_embedding.pt" in files:
        raise ConversionError(
            f"{source} has a part of the head in a PyTorch file, which localspec cannot read. "
            "Convert it with llama.cpp's convert_hf_to_gguf.py."
        )


def renamed(
    stored: Mapping[str, LazyTensor], outer: Mapping[str, str], in_layer: Mapping[str, str]
) -> Tensors:
    """Renames by two tables, whose names lack any `.weight` or `.bias` that a tensor's has."""
    tensors: Tensors = {}
    for name, tensor in stored.items():
        match = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", name)
        assert match
        layer, part, suffix = match.groups("")
        if part not in (table := in_layer if layer else outer):
            raise ValueError(f"unknown tensor {name}")
        tensors[(f"blk.{layer}." if layer else "") + table[part] + suffix] = tensor
    return tensors


def require(tensors: Tensors, layers: range, in_layer: tuple[str, ...], *outer: str) -> None:
    for name in (*outer, *(f"blk.{layer}.{part}" for layer in layers for part in in_layer)):
        if f"{name}.weight" not in tensors:
            raise ValueError(f"it lacks the tensor {name}")


def token_ids(d2t: StoredTensor) -> NDArray[np.int64]:
    """A checkpoint stores the target's id of each draft token as an offset from the draft's."""
    offsets = d2t.read(np.int64).ravel()
    ids: NDArray[np.int64] = offsets + np.arange(len(offsets))
    if len(np.unique(ids)) < len(ids):
        raise ValueError("d2t names a token twice")
    return ids


def _short(name: str) -> str:
    return name.removeprefix("model.").removeprefix("language_model.")


def _add_keys(writer: gguf.GGUFWriter, architecture: str, keys: Keys) -> None:
    for key, value in keys.items():
        if value is not None:
            add_key(writer, key if key.startswith("tokenizer.") else f"{architecture}.{key}", value)
