"""The training data on disk: each token with the target's hidden states and largest logits.

A shard is two files of fixed-size rows that only grow, so a kill or a full disk costs one pass at
most. The rows of the sequences that were decoded together are interleaved.
"""

import contextlib
import enum
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from localspec_registry import storage

NUM_LOGITS = 32
HELD_OUT = "held-out"
# No sequence has the id 0, which is what a power cut may leave at the end of a file.
ROW = np.dtype(
    [
        ("sequence", "<u8"),
        ("token", "<i4"),
        ("part", "<i4"),
        ("scale", "<f4"),
        ("ids", "<i4", NUM_LOGITS),
        ("logits", "<f2", NUM_LOGITS),
    ]
)
_STATE = np.dtype("<f2")
_LEAST_TESTED, _LEAST_TRAINED = 100, 1000


class Part(enum.IntEnum):
    """The part of a chat that a token is in."""

    TEMPLATE = 0
    PROMPT = 1
    REPLY = 2


@dataclass(frozen=True)
class Example:
    """One sequence. Its `rows` are in memory, and its states are read when they are asked for."""

    rows: NDArray[Any]
    shard_states: NDArray[np.float16]
    indices: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.rows)

    def states(self, start: int = 0, end: int | None = None) -> NDArray[np.float16]:
        """Each is divided by its row's `scale`, its RMS, since a first token's would overflow."""
        return self.shard_states[self.indices[start:end]]

    def tokens(self, part: Part) -> list[int]:
        return [int(token) for token in self.rows["token"][self.rows["part"] == part]]


class Dataset:
    """The shards in a folder. `width` is that of a token's hidden states, over all three layers."""

    def __init__(self, folder: Path, width: int) -> None:
        self.folder, self.width = folder, width
        self.row_bytes = ROW.itemsize + width * _STATE.itemsize

    def shards(self) -> list[str]:
        """The names of the shards to train on, the oldest first."""
        return sorted(path.stem for path in self.folder.glob("*.rows") if path.stem != HELD_OUT)

    def new_shard(self) -> str:
        return f"{max(map(int, self.shards()), default=0) + 1:05}"

    def held_out_tokens(self) -> int:
        """The tokens that the head is tested on, which are those of replies."""
        return sum(len(example.tokens(Part.REPLY)) for example in self.examples(HELD_OUT))

    def can_train(self) -> bool:
        trained = sum(map(self.num_tokens, self.shards()))
        return self.held_out_tokens() >= _LEAST_TESTED and trained >= _LEAST_TRAINED

    def num_tokens(self, shard: str) -> int:
        rows, states = (p.stat().st_size if p.exists() else 0 for p in self._files(shard))
        return min(rows // ROW.itemsize, states // (self.width * _STATE.itemsize))

    def size(self) -> int:
        return self.row_bytes * sum(map(self.num_tokens, [HELD_OUT, *self.shards()]))

    def examples(self, shard: str) -> list[Example]:
        """Windows deletes no shard while its examples are alive."""
        if not (count := self.num_tokens(shard)):
            return []
        rows_file, states_file = self._files(shard)
        rows = np.fromfile(rows_file, ROW, count)
        states = np.memmap(states_file, _STATE, "r", shape=(count, self.width))
        order = np.argsort(rows["sequence"], kind="stable")
        ids, starts = np.unique(rows["sequence"][order], return_index=True)
        groups = zip(ids, np.split(order, starts[1:]), strict=True)
        return [Example(rows[indices], states, indices) for id, indices in groups if id]

    def delete(self, shard: str) -> None:
        for file in reversed(self._files(shard)):
            storage.delete(file)

    @contextlib.contextmanager
    def writer(self, shard: str) -> Iterator["ShardWriter"]:
        """First cuts each file to the size of the shard's whole rows."""
        count, (rows_file, states_file) = self.num_tokens(shard), self._files(shard)
        with rows_file.open("ab") as rows, states_file.open("ab") as states:
            rows.truncate(count * ROW.itemsize)
            states.truncate(count * self.width * _STATE.itemsize)
            yield ShardWriter(rows, states)

    def _files(self, shard: str) -> tuple[Path, Path]:
        return self.folder / f"{shard}.rows", self.folder / f"{shard}.states"


class ShardWriter:
    """Appends to a shard's two open files."""

    def __init__(self, rows: BinaryIO, states: BinaryIO) -> None:
        self._files = rows, states

    def append(self, rows: NDArray[Any], states: NDArray[np.float32]) -> None:
        rows["scale"] = np.sqrt(np.mean(np.square(states), axis=1)) + 1e-12
        scaled = (states / rows["scale"][:, None]).astype(_STATE)
        for file, values in zip(self._files, (rows, scaled), strict=True):
            file.write(values.tobytes())
            file.flush()
