"""Reads and writes an EAGLE-3 head as GGUF, with the matrices that it takes from its target."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec.errors import DistillError
from localspec_registry import storage
from localspec_registry.convert.writing import add_key
from localspec_registry.metadata import distilled, graphs, modelfile
from localspec_registry.metadata.header import Tensor, read_header
from localspec_registry.metadata.model_arch import ModelArch, describe

# The heads in a run's folder: the one that it starts from, and its best so far.
BASE, TRAINED = "base.gguf", "trained.gguf"
Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
_EMBEDDINGS, _OUTPUT, _D2T = "token_embd.weight", "output.weight", "d2t"
# The head can draft only so many of the commonest tokens, which keeps its output matrix cheap.
VOCABULARY = 8192
_HEADS, _HEAD_SIZE = 4, 128
# PyTorch, the activations of a batch and the data's rows take about this much.
_OTHER_BYTES = 1_200_000_000


def base_in(folder: Path) -> Path | None:
    return folder / BASE if (folder / BASE).exists() else None


def layers_for(target: ModelArch) -> list[int]:
    """An early layer still tells which token it is at, and the last tells most about the next."""
    has_final_state = target.architecture in graphs.FINAL_STATE
    last = target.layers - (not has_final_state or target.state_width != target.width)
    return [min(2, target.layers // 8), 3 * target.layers // 4, last]


@dataclass(frozen=True)
class HeadConfig:
    """RoPE turns only the first `rope_size` numbers of an attention head."""

    width: int
    target_width: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int
    rope_size: int
    rope_base: float = 10_000.0
    epsilon: float = 1e-6
    norm_before_fc: bool = True
    norm_before_residual: bool = True

    @classmethod
    def for_target(cls, width: int) -> "HeadConfig":
        ffn_width = 256 * math.ceil(min(width, 4096) / 512)
        size = _HEAD_SIZE if width >= 4 * _HEAD_SIZE else _HEAD_SIZE // 2
        return cls(width, width, _HEADS, _HEADS, size, ffn_width, size // 8)

    @property
    def parameters(self) -> int:
        attention = self.head_size * (3 * self.heads + 4 * self.kv_heads)
        return self.width * (3 * self.target_width + attention + 3 * self.ffn_width)


@dataclass(frozen=True)
class StoredMatrix:
    """A tensor of a GGUF file, of which only the rows that are asked for are read."""

    path: Path
    start: int
    tensor: Tensor

    def __len__(self) -> int:
        return self.tensor.shape[1] if self.tensor.shape[1:] else 1

    @property
    def type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType(self.tensor.kind)

    @functools.cached_property
    def bytes(self) -> NDArray[np.uint8]:
        shape = len(self), self.tensor.size // len(self)
        return np.memmap(self.path, np.uint8, "r", self.start + self.tensor.offset, shape)

    def rows(self, ids: Ids) -> Floats:
        return np.array(gguf.dequantize(np.array(self.bytes[ids]), self.type), np.float32)

    def whole(self) -> Floats:
        return self.rows(np.arange(len(self))).reshape(self.tensor.shape[::-1])


@dataclass(frozen=True)
class HeadFile:
    """A head to train. A new one has no `weights` yet.

    `embeddings` and `output` are never trained. `output_ids` has the token of each row of `output`,
    and `earlier_ids` are the tokens that the head could draft before.
    """

    config: HeadConfig
    embeddings: StoredMatrix
    output: StoredMatrix
    output_ids: Ids
    weights: Mapping[str, StoredMatrix]
    earlier_ids: Ids
    has_own_embeddings: bool = False

    @classmethod
    def new(cls, target: Path) -> "HeadFile":
        tensors = _tensors(target)
        embeddings = _readable(tensors[_EMBEDDINGS])
        output = _readable(tensors.get(_OUTPUT, embeddings))
        config, ids = HeadConfig.for_target(describe(target).width), np.arange(len(output))
        return cls(config, embeddings, output, ids, {}, ids[:0])

    @classmethod
    def read(cls, path: Path, target: Path) -> "HeadFile":
        """Raises `DistillError` for a head whose graph the trainer cannot compute."""
        borrowed, own = cls.new(target), _tensors(path)
        ids = np.array(own.pop(_D2T).bytes).view(np.int64)[0] if _D2T in own else None
        embeddings, output = own.pop(_EMBEDDINGS, None), own.pop(_OUTPUT, None)
        if distilled.record_of(path):  # Its rows are only a choice of the target's.
            output = None
        return cls(
            _config_of(path),
            _readable(embeddings or borrowed.embeddings),
            _readable(output or borrowed.output),
            ids if output and ids is not None else borrowed.output_ids,
            {name: _readable(matrix) for name, matrix in own.items()},
            borrowed.earlier_ids if ids is None else ids,
            bool(embeddings),
        )

    @property
    def vocabulary_size(self) -> int:
        return min(len(self.output), max(VOCABULARY, len(self.earlier_ids)))

    @property
    def training_bytes(self) -> int:
        """Each weight has a gradient and a momentum, and a checkpoint briefly copies two."""
        output = 2 * self.vocabulary_size * self.config.width
        return 4 * (5 * self.config.parameters + output) + _OTHER_BYTES

    @property
    def checkpoint_bytes(self) -> int:
        """The room for two checkpoints, and for the head in its three copies."""
        own = self.embeddings.tensor.size * self.has_own_embeddings
        output = self.output.tensor.size * self.vocabulary_size // len(self.output)
        return 16 * self.config.parameters + 3 * (2 * self.config.parameters + own + output)

    def write(
        self, path: Path, weights: Mapping[str, Floats], rows: Ids, layers: list[int], context: int
    ) -> None:
        """Writes the head with these `rows` of the output matrix, and without a tokenizer."""
        writer = gguf.GGUFWriter(scratch := path.with_suffix(".part"), "eagle3")
        try:
            writer.add_name("Distilled EAGLE-3 head")
            writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
            own = {"target_layers": layers, "context_length": context, "block_count": 1}
            own["vocab_size"] = len(self.embeddings)
            keys = own | {key: getattr(self.config, field) for key, field in _KEYS}
            for key, value in keys.items():
                add_key(writer, f"eagle3.{key}", value)
            for name, values in weights.items():
                is_quantised = values.ndim == 2 and values.shape[1] % 32 == 0
                kind = gguf.GGMLQuantizationType["Q8_0" if is_quantised else "F32"]
                writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
            writer.add_tensor(_D2T, self.output_ids[rows])
            writer.add_tensor(
                _OUTPUT, np.array(self.output.bytes[rows]), raw_dtype=self.output.type
            )
            if self.has_own_embeddings:
                writer.add_tensor(
                    _EMBEDDINGS, self.embeddings.bytes, raw_dtype=self.embeddings.type
                )
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        storage.replace(scratch, path)


_KEYS = (
    ("embedding_length", "width"),
    ("target_hidden_size", "target_width"),
    ("attention.head_count", "heads"),
    ("attention.head_count_kv", "kv_heads"),
    ("attention.key_length", "head_size"),
    ("attention.value_length", "head_size"),
    ("feed_forward_length", "ffn_width"),
    ("rope.dimension_count", "rope_size"),
    ("rope.freq_base", "rope_base"),
    ("attention.layer_norm_rms_epsilon", "epsilon"),
    ("norm_before_fc", "norm_before_fc"),
    ("norm_before_residual", "norm_before_residual"),
)


def _config_of(path: Path) -> HeadConfig:
    """Keys that the file lacks get llama.cpp's defaults."""
    stored = {k.removeprefix("eagle3."): v for k, v in read_header(path).metadata.items()}
    if stored.get("rope.scaling.factor", 1) != 1:
        raise DistillError(f"The head in {path} has a scaled RoPE, which cannot be trained here.")
    fields: dict[str, Any] = {"norm_before_fc": False, "norm_before_residual": False}
    fields |= {field: stored[key] for key, field in _KEYS if key in stored}
    try:
        fields.setdefault("kv_heads", fields["heads"])
        fields.setdefault("head_size", fields["width"] // fields["heads"])
        return HeadConfig(**{"rope_size": fields["head_size"]} | fields)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise DistillError(f"The head in {path} does not state all its sizes.") from error


def _tensors(path: Path) -> dict[str, StoredMatrix]:
    return {
        tensor.name: StoredMatrix(part, header.data_start, tensor)
        for part, header in zip(modelfile.parts(path), modelfile.headers_of(path), strict=True)
        for tensor in header.tensors
    }


def _readable(matrix: StoredMatrix) -> StoredMatrix:
    try:
        matrix.rows(np.arange(1))
    except (NotImplementedError, ValueError) as error:
        raise DistillError(
            f"{matrix.tensor.name} in {matrix.path} has a format that the trainer cannot read. "
            "Distil from another quantisation of the model."
        ) from error
    return matrix
