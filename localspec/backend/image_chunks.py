"""The ids that stand for an image in a sequence: a run of negative numbers for each of its chunks.

A chunk has one id for each cell of the KV cache, and its first is a hash of all that those cells
depend on. Two sequences therefore share a prefix exactly where their cells are equal, and the
prompt cache needs to know nothing about images.
"""

from collections.abc import Callable, Sequence
from typing import Any

# The ids of a chunk's other cells. Under M-RoPE a chunk has more cells than it takes positions.
PLACED, UNPLACED = -2, -1


class ImageChunk(int):
    """A chunk's first id, which keeps the image alive for as long as a sequence holds it.

    `prefill` writes its `cells` into a native context, given a sequence id and a position.
    """

    cells: int
    prefill: Callable[[Any, int, int], None]


def ids_of(
    key: bytes, cells: int, positions: int, prefill: Callable[[Any, int, int], None]
) -> list[int]:
    chunk = ImageChunk(PLACED - 1 - int.from_bytes(key))
    chunk.cells, chunk.prefill = cells, prefill
    return [chunk, *[PLACED] * (positions - 1), *[UNPLACED] * (cells - positions)]


def next_boundary(tokens: Sequence[int], end: int) -> int:
    """The first place from `end` on that is not inside an image chunk."""
    while end < len(tokens) and tokens[end] in (PLACED, UNPLACED):
        end += 1
    return end
