"""What decoding needs of a model, whether it is llama.cpp or a recording."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.interrupt import Interrupt

MAX_ROWS = 40
MAX_LEAVES = 12

Logits = NDArray[np.float32]
Ids = NDArray[np.intp]


class Context(Protocol):
    """A model's memory of `tokens`. Logits are views, valid until the next pass.

    `max_rows` is the largest pass that can be partly undone, `chunk` the best number of prompt
    tokens for one pass, and `seconds` all the time spent in the model so far.
    """

    tokens: list[int]
    size: int
    vocabulary_size: int
    max_rows: int
    max_leaves: int
    chunk: int
    recurrent: bool
    seconds: float

    def watch(self, interrupt: Interrupt) -> None:
        """Makes passes raise `Interrupted` once this flag is set."""

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> Logits:
        """Appends tokens, and gives the logits of the last `outputs` of them."""

    def feed_tree(self, tokens: Sequence[int], parents: Sequence[int]) -> Logits:
        """Evaluates a tree whose row 0 follows `tokens`, parents first. `keep` must follow."""

    def keep(self, path: Sequence[int]) -> None:
        """Appends these rows of the last tree, and forgets its others."""

    def truncate(self, length: int) -> list[int]:
        """Keeps `length` tokens. A model that has to go further back returns those it lost."""

    def recover(self) -> None:
        """Forgets whatever an unfinished pass left behind."""

    def checkpoint(self, lasting: bool) -> None:
        """Marks this as a point that a recurrent model will have to come back to."""


def shared_length(ours: Sequence[int], theirs: Sequence[int]) -> int:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
