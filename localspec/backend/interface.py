"""What decoding needs of a model, whether it is llama.cpp or a recording."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# Of one pass, over all its texts: the rows with logits, and the branches beside each tree's first.
MAX_ROWS = 40
MAX_BRANCHES = 11

Logits = NDArray[np.float32]
Ids = NDArray[np.intp]


@dataclass(slots=True)
class TopKLogits:
    """A row of logits that is still on its device, but for the best few, which are in no order."""

    ids: Ids
    logits: Logits
    whole: Callable[[], Logits]

    def __array__(self, *_: object, **__: object) -> Logits:
        return self.whole()


Row = Logits | TopKLogits
Outputs = Logits | list[TopKLogits]


class KVSequence(Protocol):
    """A model's memory of one text, `tokens`. Each token takes a cell of the context."""

    tokens: list[int]

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> Outputs:
        """Appends tokens in passes of their own, and gives the logits of the last `outputs`."""

    def keep(self, path: Sequence[int]) -> None:
        """Appends these rows of the last tree, and forgets its others."""

    def truncate(self, length: int) -> list[int]:
        """Keeps `length` tokens. A model that has to go further back returns those it lost."""

    def checkpoint(self, lasting: bool) -> None:
        """Marks this as a point to come back to, for a model that cannot go back at will."""


@dataclass(frozen=True)
class SeqBatch:
    """One text's part of a pass, with logits for the last `outputs` rows.

    With `parents` it is a tree whose row 0 follows the slot's tokens, and `keep` must follow.
    Without, the tokens are appended. A tree with a `trunk` starts with a chain of so many rows, and
    each other row counts as a branch, so that its form does not change the shape of the pass.
    """

    slot: KVSequence
    tokens: Sequence[int]
    outputs: int
    parents: Sequence[int] = ()
    trunk: int = 0

    def __len__(self) -> int:
        return len(self.tokens)


class ModelContext(Protocol):
    """`size` is the longest text, and `chunk` the best number of prompt tokens for one pass.

    `max_rows` is the largest tree, and `branches` the most that one pass may have. A model
    that is not `can_seq_rm` can go far back only to a checkpoint. With `static_shapes`, a pass
    is much quicker if it has the shape of the last.
    """

    size: int
    vocabulary_size: int
    chunk: int
    max_rows: int
    branches: int
    can_seq_rm: bool
    recurrent: bool
    static_shapes: bool

    def run(self, parts: Sequence[SeqBatch]) -> list[Outputs]:
        """One pass over several texts. Logits are views, valid until the next."""


class KVAllocator(Protocol):
    """Shares out a context's slots and cells."""

    def take(self, text: Sequence[int], label: str | None, salt: str | None = None) -> KVSequence:
        """A slot that holds as much of the text's start as texts with this salt have left."""

    def ensure_free(self, cells: int) -> bool:
        """Frees so many cells, if texts that are not in use hold them."""

    def release(self, slot: KVSequence) -> None: ...


def shared_length(ours: Sequence[object], theirs: Sequence[object]) -> int:
    # Slices compare at the speed of C, which a loop over a long prompt does not.
    ours, theirs = list(ours), list(theirs)
    ends = range(1, min(len(ours), len(theirs)) + 1)
    return bisect.bisect_left(ends, True, key=lambda end: ours[:end] != theirs[:end])
