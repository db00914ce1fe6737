"""This module writes quantised models with random weights, in the shapes of real ones."""

import functools
import zlib
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from localspec.backend.ffi.native import ggml
from localspec.generated import file, tokens
from localspec.generated.architectures import TARGETS, HParams, ModelLayout
from localspec.generated.file import Quantised, Tensor
from localspec.text.input.default_templates import CHATML
from localspec_registry.metadata.header import BLOCKS

_Q4, _Q5, _Q6, _Q8 = Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q8_0
# A format has a type for most matrices, and for the others types that repeat along the layers.
FORMATS: dict[str, tuple[Type, dict[str, tuple[Type, ...]]]] = {
    "q4_0": (Type.Q4_0, {}),
    "q4_k_m": (_Q4, dict.fromkeys(("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps"), (_Q4, _Q6))),
    # Unsloth's Qwen3.5-4B has as many matrices of each type. Which ones they are is inferred.
    "ud-q4_k_xl": (
        _Q4,
        dict.fromkeys(("attn_qkv", "attn_gate", "attn_k", "attn_output"), (_Q5,))
        | dict.fromkeys(("ssm_alpha", "ssm_beta"), (Type.F16,))
        | dict.fromkeys(("ffn_gate", "ffn_up"), (_Q4,) * 5 + (Type.IQ4_XS,))
        | {"attn_v": (_Q6,), "ssm_out": (_Q8,)}
        | {"ffn_down": (_Q6,) * 15 + (_Q5,) * 5 + (_Q4,) * 12},
    ),
    # Unsloth's Qwen3.6-35B-A3B has its experts in these types. That of the rest is assumed.
    "ud-q4_k_m": (_Q8, {"ffn_gate_exps": (_Q4,), "ffn_up_exps": (_Q4,), "ffn_down_exps": (_Q5,)}),
}
_FLOATS = ("ffn_gate_inp", "ssm_conv1d")


@dataclass(frozen=True)
class ModelShape:
    """A ModelShape is a model's architecture, sizes and format.

    A `tied` model uses its embeddings as its output matrix. The architecture "mtp" is Qwen3.5 with
    its built-in head.
    """

    architecture: str
    layers: int
    width: int
    ffn_width: int
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 151_936
    context: int = 40_960
    tied: bool = True
    experts: int = 0
    format: str = "q4_k_m"
    ssm_heads: int = 32
    ssm_groups: int = 16
    interval: int = 4

    def layout(self) -> ModelLayout:
        own = {f.name: getattr(self, f.name) for f in fields(HParams) if hasattr(self, f.name)}
        return TARGETS[self.architecture](HParams(**own, ssm_state=128))


def quantised(values: NDArray[Any], kind: int) -> NDArray[np.uint8]:
    """Quantises with `ggml_quantize_chunk`. The result's last axis has a row's bytes."""
    span, size = BLOCKS[kind]
    width, values = values.shape[-1], np.ascontiguousarray(values, np.float32)
    data = np.empty((*values.shape[:-1], width // span * size), np.uint8)
    # The smallest types insist on each column's importance.
    equal = np.ones(width, np.float32)
    needed = ggml("ggml_quantize_requires_imatrix", c_bool, c_int)(kind)
    signature = (c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)
    quantise = ggml("ggml_quantize_chunk", c_size_t, *signature)
    rows, importance = values.size // width, equal.ctypes.data if needed else None
    quantise(kind, values.ctypes.data, data.ctypes.data, 0, rows, width, importance)
    return data


def matrix(kind: Type, *shape: int, seed: int = 0, scale: float = 1.0) -> Quantised:
    """Draws a matrix's blocks from a small pool, since quantising them all would take minutes."""
    random, span = np.random.default_rng([seed, *shape]), GGML_QUANT_SIZES[kind][0]
    pool = quantised(random.normal(0, scale * shape[-1] ** -0.5, (1024, span)), kind)
    chosen = random.integers(len(pool), size=(*shape[:-1], shape[-1] // span))
    return pool.take(chosen, axis=0).reshape(*shape[:-1], -1), kind


def floats(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Returns floats that depend only on the name and the shape. A vector is taken for a norm."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if name.endswith("ssm_a"):
        return -0.1 * np.abs(values)
    return np.ones_like(values) if len(shape) == 1 else values * np.float32(shape[-1] ** -0.5)


def layers(shape: ModelShape) -> dict[str, Tensor]:
    """Returns all tensors but the embeddings and the output matrix."""
    usual, others = FORMATS[shape.format]
    shared = functools.cache(matrix)  # Layers repeat, which spares time and memory.
    tensors: dict[str, Tensor] = {}
    for name, lengths in shape.layout().shapes.items():
        if len(lengths) == 1 or any(part in name for part in _FLOATS):
            tensors[name] = floats(name, lengths)
        elif name.startswith("blk."):
            _, index, part = name.split(".")[:3]
            kinds = others.get(part, (usual,))
            kind = kinds[int(index) % len(kinds)]
            tensors[name] = shared(kind, *lengths, seed=zlib.crc32(part.encode()))
    return tensors


def write(
    path: Path, shape: ModelShape, changed: dict[str, Tensor] | None = None, template: str = CHATML
) -> Path:
    """Writes a model whose replies never end and are valid UTF-8. `changed` replaces tensors."""
    table = shape.vocabulary, shape.width
    output = matrix(Type.Q8_0 if shape.width % 256 else Type.Q6_K, *table)
    # Control tokens and bytes outside ASCII get a logit of 0, which never wins.
    rows, first_high_byte = output[0], tokens.byte_token("\x80")
    rows[: len(tokens.CONTROLS)] = 0
    rows[first_high_byte : first_high_byte + 128] = 0
    tensors: dict[str, Tensor] = {"token_embd.weight": output}
    if not shape.tied:
        tensors["token_embd.weight"] = matrix(FORMATS[shape.format][0], *table, seed=1)
        tensors["output.weight"] = output
    tensors |= layers(shape) | (changed or {})
    return write_tensors(path, shape, tensors, template)


def write_tensors(path: Path, shape: ModelShape, tensors: dict[str, Tensor], template: str) -> Path:
    layout, vocabulary = shape.layout(), tokens.large_vocabulary(shape.vocabulary)
    return file.write(path, layout.architecture, layout.keys, tensors, vocabulary, template)
