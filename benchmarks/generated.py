"""Writes models with random weights and the shapes of real ones, for `passes` to time."""

import argparse
from pathlib import Path

from localspec.generated.weights import ModelShape, write

# The mixture has the layers of Qwen3-30B-A3B, but 8 of its 48.
SHAPES = {
    "qwen3-4b": ModelShape("qwen3", 36, 2560, 9728, context=4096),
    "experts": ModelShape("qwen3moe", 8, 2048, 768, kv_heads=4, context=4096, experts=128),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, shape in SHAPES.items():
        write(folder / f"{name}.gguf", shape)


if __name__ == "__main__":
    main()
