"""Writes quantised models with random weights and the shapes of real ones, to be timed."""

import argparse
import functools
import zlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from tests.support import heads, tiny
from tests.support.architectures import TARGETS, Plan, Size
from tests.support.kernels.driver import Tensor

# The types of most matrices, and of those that get more bits.
FORMATS = {"q4_k_m": (Type.Q4_K, Type.Q6_K), "q4_0": (Type.Q4_0, Type.Q4_0)}
_FINER = ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps")
_FLOATS = ("ffn_gate_inp", "ssm_conv1d")


@dataclass(frozen=True)
class Shape:
    """A `tied` model's output matrix is its embeddings."""

    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int = 32
    kv_heads: int = 8
    head: int = 128
    vocabulary: int = 151_936
    context: int = 40_960
    tied: bool = True
    experts: int = 0
    format: str = "q4_k_m"
    ssm_heads: int = 32

    def plan(self) -> Plan:
        """Recurrent layers are those of Qwen3.5. The architecture "mtp" is that with its head."""
        own = {f.name: asdict(self)[f.name] for f in fields(Size) if hasattr(self, f.name)}
        return TARGETS[self.architecture](Size(**own, interval=4, ssm_groups=16, ssm_state=128))


# The mixture has the layers of Qwen3-30B-A3B, but 8 of its 48.
SHAPES = {
    "qwen3-4b": Shape("qwen3", 36, 2560, 9728, context=4096),
    "experts": Shape("qwen3moe", 8, 2048, 768, kv_heads=4, context=4096, experts=128),
}


def matrix(kind: Type, *shape: int, seed: int = 0, scale: float = 1.0) -> tuple[np.ndarray, Type]:
    """Blocks drawn from a small pool, since quantising them all would take many minutes."""
    random, span = np.random.default_rng([seed, *shape]), GGML_QUANT_SIZES[kind][0]
    pool = Tensor.of(random.normal(0, scale * shape[-1] ** -0.5, (1024, span)), kind).data
    chosen = random.integers(len(pool), size=(*shape[:-1], shape[-1] // span))
    return pool.take(chosen, axis=0).reshape(*shape[:-1], -1), kind


def layers(shape: Shape) -> dict[str, object]:
    """The tensors of all its blocks."""
    usual, fine = FORMATS[shape.format]
    shared, tensors = functools.cache(matrix), {}  # Layers repeat, which spares time and memory.
    for name, lengths in shape.plan().shapes.items():
        if not name.startswith("blk."):
            continue
        _, index, part = name.split(".")[:3]
        if len(lengths) == 1 or part in _FLOATS:
            tensors[name] = heads.random_tensor(name, lengths)
        else:
            kind = fine if part in _FINER and int(index) % 2 else usual
            tensors[name] = shared(kind, *lengths, seed=zlib.crc32(part.encode()))
    return tensors


def write(path: Path, shape: Shape) -> Path:
    """Its replies never end, and are valid text."""
    width = shape.width
    output = matrix(Type.Q6_K, shape.vocabulary, width)
    output[0][: len(tiny.CONTROLS)] = output[0][tiny.byte_token("\x80") :][:128] = 0
    tensors = {"token_embd.weight": output, "output_norm.weight": np.ones(width, np.float32)}
    if not shape.tied:
        usual = FORMATS[shape.format][0]
        tensors["token_embd.weight"] = matrix(usual, shape.vocabulary, width, seed=1)
        tensors["output.weight"] = output
    tokens = tiny.large_vocabulary(shape.vocabulary)
    return heads.write(path, shape.plan(), tensors | layers(shape), tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, shape in SHAPES.items():
        write(folder / f"{name}.gguf", shape)


if __name__ == "__main__":
    main()
