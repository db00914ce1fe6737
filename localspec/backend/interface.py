"""The protocols through which decoding uses a model, whether it is llama.cpp or a recording."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# The limits of one forward pass, over all its sequences: the tokens that get logits, and the leaves
# of trees beyond each tree's first.
MAX_OUTPUTS = 40
MAX_BRANCHES = 11
# A sequence that has so many tokens to recompute gets no draft, and no tree of its is larger.
MAX_RECOMPUTED = 16

Logits = NDArray[np.float32]
Ids = NDArray[np.int64]


class TopKLogits:
    """The `k` largest logits of a row that is still on its GPU, in no order.

    `best` has the logits in its first row and their ids in its second. `whole` fetches the rest.
    """

    def __init__(self, best: Logits, whole: Callable[[], Logits]) -> None:
        self.best, self.whole = best, whole
        self.address, self.k = best.ctypes.data, best.shape[1]

    def __array__(self, *_: object, **__: object) -> Logits:
        return self.whole()


Row = Logits | TopKLogits
Outputs = Logits | list[TopKLogits]
"""Rows of logits that lie one after the other in memory."""


class KVSequence(Protocol):
    """One sequence in a model's KV cache. Each of its `tokens` takes a cell."""

    tokens: list[int]
    num_to_recompute: int
    """The last tokens, which a model that `recomputes` runs again before the next tree."""

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> Outputs:
        """Appends tokens in passes of their own, and gives the logits of the last `outputs`."""

    def keep(self, path: Sequence[int]) -> None:
        """Appends the tokens at these indices of the last tree, and drops its others."""

    def truncate(self, length: int) -> list[int]:
        """Keeps `length` tokens. A model that has to go further back returns those it lost."""

    def checkpoint(self, lasting: bool, resume_points: Sequence[int] = ()) -> None:
        """Saves a state to come back to, in a model that cannot remove tokens at will.

        Older ones make way for it, and last of all those that the first `resume_points` need.
        """


@dataclass(slots=True)
class SeqBatch:
    """One sequence's part of a forward pass, with logits for its last `outputs` tokens.

    Without `parents`, the tokens are appended to the sequence. With them they form a tree whose
    root follows the sequence, and `KVSequence.keep` must be called next. A tree may start with a
    chain of `main_chain_len` tokens. Each other token then counts as a branch, so that the form of
    the tree does not change the shape of the batch.
    """

    sequence: KVSequence
    tokens: Sequence[int]
    outputs: int
    parents: Sequence[int] = ()
    main_chain_len: int = 0

    def __len__(self) -> int:
        return len(self.tokens)


class ModelContext(Protocol):
    """A model that runs forward passes."""

    size: int
    """The length of the longest sequence."""
    vocabulary_size: int
    chunk: int
    """The best number of tokens to prefill in one pass."""
    max_tree_size: int
    """The size of the largest tree."""
    branches: int
    """The most branches that one pass may have."""
    can_seq_rm: bool
    """Whether a sequence can be cut anywhere. Otherwise it goes far back only to a checkpoint."""
    recurrent: bool
    """Whether a pass has only sequences of one length. A step's trees must then have one size."""
    recomputes: bool
    """Whether a wrong draft token undoes its whole pass. Only one tree of a step may have any."""
    static_shapes: bool
    """Whether a pass is much quicker if its batch has the same shape as the last."""

    def run(self, parts: Sequence[SeqBatch]) -> list[Outputs]:
        """Runs one pass over several sequences. The logits are valid until the next."""


class KVAllocator(Protocol):
    """Shares out a context's sequences and the cells of its KV cache."""

    @property
    def num_free_cells(self) -> int:
        """The cells that no allocated sequence holds. Cached prompts may be using them."""

    def fits(
        self, tokens: Sequence[int], salt: str | None, more: int, beside: Sequence[KVSequence]
    ) -> bool:
        """Whether the tokens and `more` cells would fit if only these sequences were allocated."""

    def allocate(
        self, tokens: Sequence[int], label: str | None, salt: str | None = None, reserved: int = 0
    ) -> KVSequence:
        """Gives a sequence that holds the longest prefix of `tokens` that is cached for this salt.

        `reserved` cells are promised to other sequences, which do not hold them yet.
        """

    def ensure_free(self, cells: int) -> bool:
        """Evicts cached prompts until so many cells are empty, and says whether that worked."""

    def free(self, sequence: KVSequence, finished: bool = False) -> None:
        """Takes a sequence back. Its tokens stay cached until their cells are needed.

        Unless its request has `finished`, that may come back for all of them.
        """


def shared_length(ours: Sequence[object], theirs: Sequence[object]) -> int:
    """The length of the common prefix."""
    # Slices compare at the speed of C, which a loop over a long prompt does not.
    length = min(len(ours), len(theirs))
    ours, theirs = list(ours[:length]), list(theirs[:length])
    if ours == theirs:
        return length
    return bisect.bisect_left(
        range(1, length + 1), True, key=lambda end: ours[:end] != theirs[:end]
    )
