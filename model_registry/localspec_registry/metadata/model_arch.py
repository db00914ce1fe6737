"""Reads the shape of a model, a head or a projector, which decides what it can be paired with."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from localspec_registry.metadata import graphs, modelfile
from localspec_registry.metadata.header import MAX_KEPT, TOKENS, Header

Kind = Literal["", "mtp", "assistant", "dflash", "dflash2", "dspark", "lilicorr", "eagle3"]

_TITLES: dict[Kind, str] = {
    "": "a head of an unknown kind",
    "mtp": "an MTP head",
    "assistant": "a Gemma 4 assistant",
    "dflash": "a DFlash head",
    "dflash2": "a DFlash2 head",
    "dspark": "a DSpark head",
    "lilicorr": "a LiliCorr head",
    "eagle3": "an EAGLE-3 head",
}
_I64 = 27


@dataclass(frozen=True)
class ModelArch:
    """The architecture and the sizes of a GGUF file. Its fields are the keys in its cache.

    `layers` leaves out those of an MTP head. `kind` is that of the head in the file, if any.
    llama.cpp reads `state_width` numbers of the final hidden state, whatever the `width` is.
    `attention` has for each layer: whether it slides, its KV heads, and its key and value lengths.
    `kv_values` is the numbers that a token adds to the KV cache, with sliding windows counted
    whole. `base_models` names those that a fine-tune was made from, if its header says.

    A head or a projector suits a target whose width is `target_width`. A head that `borrows` uses
    the target's embeddings or output matrix, and one that `rates_itself` has a confidence output.
    `flaw` says why a head can work with no target at all. `block_size` is the most tokens that a
    head drafts in a step, and is 0 for a head that drafts token by token, to any length.
    """

    architecture: str
    width: int
    state_width: int
    layers: int
    vocabulary_size: int
    attention: list[list[int]]
    kv_values: int
    target_width: int
    kind: Kind
    head_size: int
    block_size: int
    target_layers: list[int]
    borrows: bool
    rates_itself: bool
    flaw: str
    base_models: list[str]

    @property
    def title(self) -> str:
        return _TITLES[self.kind]

    def is_in_mtp(self, tensor: str) -> bool:
        """Whether a tensor of this name belongs to an MTP layer."""
        block = re.match(r"blk\.(\d+)\.", tensor)
        return self.kind == "mtp" and bool(block and int(block[1]) >= self.layers)

    @classmethod
    def of(cls, headers: list[Header], path: Path | None = None) -> "ModelArch":
        """With the file's `path`, the ids of a reduced vocabulary are checked too."""
        file = _Headers(headers)
        kind, first = file.kind(), headers[0]
        projected = (first.number(f"clip.{sense}.projection_dim") for sense in ("vision", "audio"))
        key = {"assistant": "embedding_length_out", "eagle3": "target_hidden_size"}.get(kind)
        inside = kind == "mtp" and any(name.startswith("blk.0.") for name in file.tensors)
        own = file.mtp_blocks if inside else ("",)
        return cls(
            architecture=file.architecture,
            width=file.number("embedding_length"),
            state_width=file.state_width(),
            layers=file.layers,
            vocabulary_size=file.vocabulary_size,
            attention=file.attention(),
            kv_values=file.kv_values(),
            target_width=next(filter(None, projected), file.number(key or "embedding_length")),
            kind=kind,
            head_size=sum(t.size for t in file.tensors.values() if kind and t.name.startswith(own)),
            block_size=file.block_size(kind),
            base_models=file.base_models(),
            target_layers=file.numbers("target_layers"),
            borrows=not file.tensors.keys() >= {"token_embd.weight", "output.weight"},
            rates_itself="conf_proj.weight" in file.tensors,
            flaw=file.flaw(kind) or (file.invalid_d2t_id(path) if path and kind else ""),
        )


_CACHE = modelfile.HeaderCache(
    "outlines", ModelArch, lambda path: ModelArch.of(modelfile.headers_of(path), path)
)
describe, describe_all = _CACHE.get, _CACHE.get_all


class _Headers:
    """The headers of a model's parts, with the keys of its architecture at hand."""

    def __init__(self, headers: list[Header]) -> None:
        self._headers, self._first = headers, headers[0]
        self.architecture = self._first.text("general.architecture")
        self.tensors = {tensor.name: tensor for part in headers for tensor in part.tensors}
        self.layers = self.number("block_count") - self.number("nextn_predict_layers")
        self.layers *= self.number("num_loops", 1) if self.architecture == "nanbeige" else 1
        tokens = self._first.metadata.get(TOKENS)
        listed = len(tokens) if isinstance(tokens, list) else 0
        self.vocabulary_size = listed or self.number("vocab_size")
        heads = self.numbers("attention.head_count") or [0]
        self._kv_heads = self.numbers("attention.head_count_kv") or heads
        self._head_size = self.number("embedding_length") // max(1, heads[0] or max(heads))

    def number(self, key: str, default: int = 0) -> int:
        return self._first.number(f"{self.architecture}.{key}", default)

    def numbers(self, key: str) -> list[int]:
        return self._first.numbers(f"{self.architecture}.{key}")

    @property
    def mtp_blocks(self) -> tuple[str, ...]:
        """The prefixes of the MTP layers' tensors."""
        count = min(self.number("nextn_predict_layers"), MAX_KEPT)
        return tuple(f"blk.{self.layers + index}." for index in range(count))

    def base_models(self) -> list[str]:
        named = re.compile(r"general\.base_model\.\d\.(name|repo_url)").fullmatch
        texts = map(self._first.text, filter(named, self._first.metadata))
        return [text.rpartition("/")[2][:200] for text in texts]

    def state_width(self) -> int:
        if self.architecture in graphs.WIDE_STATE:
            return self.number("embedding_length") * self.number("hyper_connection.count")
        return self.number("embedding_length_out") or self.number("embedding_length")

    def kind(self) -> Kind:
        if self.architecture == "dflash":
            if "markov_w1.weight" in self.tensors:
                return "dspark"
            if "selector_hidden.weight" in self.tensors:
                return "dflash2"
            return "lilicorr" if "lilicorr.hidden_size" in self._first.metadata else "dflash"
        if self.architecture == "eagle3":
            return "eagle3"
        if self.architecture == "gemma4-assistant":
            return "assistant"
        # Many files declare the layer, and were converted without its tensors.
        declared = self.number("nextn_predict_layers") > 0
        return (
            "mtp" if declared and f"blk.{self.layers}.nextn.eh_proj.weight" in self.tensors else ""
        )

    def block_size(self, kind: Kind) -> int:
        """The first position of a block drafts nothing, except in most DSpark heads."""
        if kind == "mtp" and len(self.mtp_blocks) > 1:
            return len(self.mtp_blocks)
        if self.architecture != "dflash":
            return 0
        anchored = kind == "dspark" and self.number("sample_from_anchor", 1)
        return self.number("block_size", 16) - (not anchored)

    def attention(self) -> list[list[int]]:
        layers = []
        for index, slides in enumerate(self.numbers("attention.sliding_window_pattern")):
            kv_heads = self._kv_heads[min(index, len(self._kv_heads) - 1)]
            layers.append([bool(slides), kv_heads, *self._kv_lengths("_swa" if slides else "")])
        return layers

    def kv_values(self) -> int:
        # A file gives one number of KV heads for all attention layers, or one for each layer.
        attending = self.number("block_count") // max(1, self.number("full_attention_interval"))
        heads = attending * self._kv_heads[0] if len(self._kv_heads) == 1 else sum(self._kv_heads)
        return heads * sum(self._kv_lengths(""))

    def _kv_lengths(self, suffix: str) -> list[int]:
        keys = (f"attention.{part}_length{suffix}" for part in ("key", "value"))
        return [self.number(key, self._head_size) for key in keys]

    def flaw(self, kind: Kind) -> str:
        """What llama.cpp would abort on, whatever the target."""
        ids, d2t = self.numbers("target_layers"), self.tensors.get("d2t")
        embeddings = self.tensors.get("token_embd.weight")
        if not kind:
            return ""
        if embeddings and embeddings.shape[1:] != (self.vocabulary_size,):
            return f"its token_embd does not have a row for each of {self.vocabulary_size:,} tokens"
        if d2t and d2t.kind != _I64:
            return "its table d2t does not hold 64-bit integers"
        if d2t and "output.weight" not in self.tensors:
            return "it has a reduced vocabulary (d2t), and no output matrix for that"
        if kind == "mtp":
            return self._mtp_flaw()
        if kind == "assistant":
            counts = self.number("nextn_predict_layers"), len(self.attention())
            if set(counts) != {self.number("block_count")}:
                return "its nextn_predict_layers or its windows miss some of its blocks"
            return ""
        if kind == "eagle3":
            if self.number("block_count") != 1:
                return f"it has {self.number('block_count')} blocks, and EAGLE-3 must have one"
            return "" if len(ids) == 3 else f"it names {len(ids)} target_layers instead of three"
        return self._block_flaw(kind) if ids else "it names no target_layers"

    def _mtp_flaw(self) -> str:
        blocks, parts = self.mtp_blocks, ("eh_proj", "enorm", "hnorm")
        if len(blocks) > 1 and self.architecture not in graphs.MTP_CHAINED:
            return f"it has {len(blocks)} MTP blocks, and llama.cpp runs one for this architecture"
        needed = [f"{block}nextn.{part}.weight" for block in blocks for part in parts]
        needed.append("token_embd.weight")
        return next((f"it lacks the tensor {n}" for n in needed if n not in self.tensors), "")

    def _block_flaw(self, kind: Kind) -> str:
        if self.number("block_size", 16 if kind == "dflash" else 0) < 2:
            return "it states no block_size of two or more"
        if not 0 <= self._first.number("tokenizer.ggml.mask_token_id", -1) < self.vocabulary_size:
            return "its vocabulary has no mask token"
        return ""

    def invalid_d2t_id(self, path: Path) -> str:
        d2t = self.tensors.get("d2t")
        for part, header in zip(modelfile.parts(path), self._headers, strict=True):
            if d2t and d2t in header.tensors:
                with part.open("rb") as file:
                    file.seek(header.data_start + d2t.offset)
                    ids = struct.iter_unpack("<q", file.read(d2t.size))
                for (token,) in ids:
                    if not 0 <= token < self.vocabulary_size:
                        return f"its table d2t holds the id {token}, which is not in the vocabulary"
        return ""
