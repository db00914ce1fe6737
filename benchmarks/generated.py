"""Writes Q4_K_M models with random weights and the shapes of real ones, for `passes` to time."""

import argparse
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.support import tiny
from tests.support.kernels.driver import Tensor

VOCABULARY, HEAD, HEADS = 151_936, 128, 32
# The mixture has the layers of Qwen3-30B-A3B, but 8 of its 48.
SHAPES = {
    "qwen3-4b": ("qwen3", 36, 2560, 9728, 8, 0),
    "experts": ("qwen3moe", 8, 2048, 768, 4, 128),
}


def matrix(kind: Type, *shape: int) -> tuple[np.ndarray, Type]:
    """Rows drawn from a small pool, since quantising them all would take many minutes."""
    random = np.random.default_rng(shape)
    pool = Tensor.of(random.normal(0, shape[-1] ** -0.5, (512, shape[-1])), kind).data
    return pool[random.integers(len(pool), size=shape[:-1])], kind


def write(path: Path, architecture: str, layers, width, hidden, kv_heads, experts) -> None:
    keys = {
        "context_length": 4096,
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": hidden,
        "attention.head_count": HEADS,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    tensors = {"token_embd.weight": matrix(Type.Q6_K, VOCABULARY, width)}
    tensors["output_norm.weight"] = np.ones(width, np.float32)
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    for index in range(layers):
        finer = Type.Q6_K if index % 2 else Type.Q4_K
        layer = {
            "attn_q": matrix(Type.Q4_K, HEADS * HEAD, width),
            "attn_k": matrix(Type.Q4_K, kv_heads * HEAD, width),
            "attn_v": matrix(finer, kv_heads * HEAD, width),
            "attn_output": matrix(Type.Q4_K, width, HEADS * HEAD),
            f"ffn_gate{suffix}": matrix(Type.Q4_K, *stack, hidden, width),
            f"ffn_up{suffix}": matrix(Type.Q4_K, *stack, hidden, width),
            f"ffn_down{suffix}": matrix(finer, *stack, width, hidden),
        }
        norms = {"attn_norm": width, "ffn_norm": width, "attn_q_norm": HEAD, "attn_k_norm": HEAD}
        layer |= {name: np.ones(size, np.float32) for name, size in norms.items()}
        if experts:
            router = np.random.default_rng(index).standard_normal((experts, width), np.float32)
            layer["ffn_gate_inp"] = router * width**-0.5
        tensors |= {f"blk.{index}.{name}.weight": values for name, values in layer.items()}
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 8}
        keys["expert_feed_forward_length"] = hidden
    tiny.write(path, architecture, keys, tensors, tiny.large_vocabulary(VOCABULARY))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, shape in SHAPES.items():
        write(folder / f"{name}.gguf", *shape)


if __name__ == "__main__":
    main()
