"""Writes quantised models with random weights and the shapes of real ones, to be timed."""

import argparse
import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from tests.support import tiny
from tests.support.kernels.driver import Tensor

# The types of most matrices, and of those that get more bits.
FORMATS = {"q4_k_m": (Type.Q4_K, Type.Q6_K), "q4_0": (Type.Q4_0, Type.Q4_0)}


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


# The mixture has the layers of Qwen3-30B-A3B, but 8 of its 48.
SHAPES = {
    "qwen3-4b": Shape("qwen3", 36, 2560, 9728, context=4096),
    "experts": Shape("qwen3moe", 8, 2048, 768, kv_heads=4, context=4096, experts=128),
}


def matrix(kind: Type, *shape: int, seed: int = 0) -> tuple[np.ndarray, Type]:
    """Blocks drawn from a small pool, since quantising them all would take many minutes."""
    random, span = np.random.default_rng([seed, *shape]), GGML_QUANT_SIZES[kind][0]
    pool = Tensor.of(random.normal(0, shape[-1] ** -0.5, (1024, span)), kind).data
    chosen = random.integers(len(pool), size=(*shape[:-1], shape[-1] // span))
    return pool.take(chosen, axis=0).reshape(*shape[:-1], -1), kind


def write(path: Path, shape: Shape) -> Path:
    """Its replies never end, and are valid text."""
    width, hidden, head, experts = shape.width, shape.hidden, shape.head, shape.experts
    keys = {
        "context_length": shape.context,
        "embedding_length": width,
        "block_count": shape.layers,
        "feed_forward_length": hidden,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": head,
    }
    usual, fine = FORMATS[shape.format]
    output = matrix(Type.Q6_K, shape.vocabulary, width)
    output[0][: len(tiny.CONTROLS)] = output[0][tiny.byte_token("\x80") :][:128] = 0
    tensors = {"token_embd.weight": output, "output_norm.weight": np.ones(width, np.float32)}
    if not shape.tied:
        tensors["token_embd.weight"] = matrix(usual, shape.vocabulary, width, seed=1)
        tensors["output.weight"] = output
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    norms = {"attn_norm": width, "ffn_norm": width}
    if shape.architecture.startswith("qwen3"):
        norms |= {"attn_q_norm": head, "attn_k_norm": head}
    shared = functools.cache(matrix)  # Layers repeat, which spares time and memory.
    for index in range(shape.layers):
        finer = fine if index % 2 else usual
        layer = {
            "attn_q": shared(usual, shape.heads * head, width),
            "attn_k": shared(usual, shape.kv_heads * head, width, seed=1),
            "attn_v": shared(finer, shape.kv_heads * head, width, seed=2),
            "attn_output": shared(usual, width, shape.heads * head, seed=3),
            f"ffn_gate{suffix}": shared(usual, *stack, hidden, width, seed=4),
            f"ffn_up{suffix}": shared(usual, *stack, hidden, width, seed=5),
            f"ffn_down{suffix}": shared(finer, *stack, width, hidden, seed=6),
        }
        layer |= {name: np.ones(size, np.float32) for name, size in norms.items()}
        if experts:
            router = np.random.default_rng(index).standard_normal((experts, width), np.float32)
            layer["ffn_gate_inp"] = router * width**-0.5
        tensors |= {f"blk.{index}.{name}.weight": values for name, values in layer.items()}
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 8}
        keys["expert_feed_forward_length"] = hidden
    tokens = tiny.large_vocabulary(shape.vocabulary)
    return tiny.write(path, shape.architecture, keys, tensors, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, shape in SHAPES.items():
        write(folder / f"{name}.gguf", shape)


if __name__ == "__main__":
    main()
