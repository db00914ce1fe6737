"""How an image stands in a text: as tiles, each a run of negative ids, one for each of its cells.

A tile's first id is a hash of all that its cells depend on. So two texts share a prefix exactly
where their cells are equal, and kept prompts need know nothing of images.
"""

from collections.abc import Callable, Sequence
from typing import Any

# The ids of a tile's other cells. Under M-RoPE a tile has more cells than it takes positions.
PLACED, UNPLACED = -2, -1


class ImageChunk(int):
    """A tile's first id, which carries the image for as long as a text holds it.

    `read` puts its `cells` into a native context, given a sequence and a position.
    """

    cells: int
    read: Callable[[Any, int, int], None]


def ids_of(
    key: bytes, cells: int, positions: int, read: Callable[[Any, int, int], None]
) -> list[int]:
    tile = ImageChunk(PLACED - 1 - int.from_bytes(key))
    tile.cells, tile.read = cells, read
    return [tile, *[PLACED] * (positions - 1), *[UNPLACED] * (cells - positions)]


def whole(text: Sequence[int], end: int) -> int:
    """The first place from `end` on where the text can be cut, which is never inside a tile."""
    while end < len(text) and text[end] in (PLACED, UNPLACED):
        end += 1
    return end
