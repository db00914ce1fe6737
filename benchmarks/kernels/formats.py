"""This benchmark times forward passes on each weight format, with both sets of kernels.

The model has random weights, all of one format, in four layers of SmolLM2-1.7B's shape.
"""

import argparse
import functools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Literal

import localspec
from benchmarks.kernels.weight_types import TYPES
from localspec.generated import weights
from localspec.generated.file import Tensor
from localspec.generated.weights import ModelShape
from tests.support.sequences import target_sequence

SHAPE = ModelShape("llama", 4, 2048, 8192, kv_heads=32, head_dim=64, vocabulary=512, context=512)
BATCH_SIZES = (1, 4, 16)


def write(path: Path, name: str) -> Path:
    matrix = functools.cache(weights.matrix)
    tensors: dict[str, Tensor] = {
        tensor: matrix(TYPES[name], *lengths)
        for tensor, lengths in SHAPE.layout().shapes.items()
        if tensor.startswith("blk.") and len(lengths) == 2
    }
    return weights.write(path, SHAPE, tensors)


def milliseconds(path: Path, kernels: Literal["auto", "off"], rounds: int) -> list[float]:
    """Returns the median time of a pass of each size."""
    with localspec.load(path, None, kernels=kernels) as model:
        sequence = target_sequence(model)

        def timed(n_tokens: int) -> float:
            sequence.truncate(0)
            began = time.perf_counter()
            sequence.feed(list(range(100, 100 + n_tokens)), n_tokens)
            return 1000 * (time.perf_counter() - began)

        return [statistics.median(timed(size) for _ in range(rounds)) for size in BATCH_SIZES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="+", choices=TYPES)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"Milliseconds for {BATCH_SIZES} tokens on our kernels, and then on ggml's")
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = write(Path(folder, f"{name}.gguf"), name)
            times = milliseconds(path, "auto", arguments.rounds)
            times += milliseconds(path, "off", arguments.rounds)
        print(f"{name:8}", *(f"{each:6.1f}" for each in times), flush=True)


if __name__ == "__main__":
    main()
