"""The generated targets and drafts, and the stage that writes them."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu.workplace import Workplace
from localspec.generated.weights import ModelShape, write

_LLAMA = {"vocabulary": 128_256, "context": 131_072}
# In the formats that the catalog gives them.
PAIRS = {
    "qwen3": {
        "Qwen3-8B": ModelShape("qwen3", 36, 4096, 12288, tied=False),
        "Qwen3-0.6B": ModelShape("qwen3", 28, 1024, 3072, heads=16, format="q4_0"),
    },
    "llama": {
        "Llama-3.2-3B": ModelShape("llama", 28, 3072, 8192, heads=24, **_LLAMA),
        "Llama-3.2-1B": ModelShape("llama", 16, 2048, 8192, head_dim=64, format="q4_0", **_LLAMA),
    },
}
_SMALL = {"width": 256, "heads": 2, "kv_heads": 1, "vocabulary": 4096}
_SMALL_TARGET, _SMALL_DRAFT = {"layers": 3, "ffn_width": 1024}, {"layers": 1, "ffn_width": 256}


def paths(place: Workplace, pair: str) -> list[Path]:
    """The target's and the draft's."""
    return [place.folder / f"models/{name}{'-small' * place.small}.gguf" for name in PAIRS[pair]]


@contextlib.contextmanager
def new_home() -> Iterator[None]:
    """localspec then knows no models, costs or chances, as at a user's first load."""
    with tempfile.TemporaryDirectory() as os.environ["LOCALSPEC_HOME"]:
        yield


def run(place: Workplace) -> None:
    (place.folder / "models").mkdir(exist_ok=True)
    print("## The models\n\nTheir weights are random.\n")
    for pair, shapes in PAIRS.items():
        sizes = _SMALL_TARGET, _SMALL_DRAFT
        for path, shape, small in zip(paths(place, pair), shapes.values(), sizes, strict=True):
            shape = dataclasses.replace(shape, **_SMALL, **small) if place.small else shape
            size = write(path, shape).stat().st_size
            print(f"- {path.stem}: {shape.format.upper()}, {size >> 20} MiB")
