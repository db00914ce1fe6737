"""The sequences that the branches of trees borrow."""

from collections.abc import Sequence

from localspec.backend.kv.memory import KVMemory


class BranchSeqPool:
    """A spare shares the cells of a text's start. Joining them all takes long in a long text, so
    a `lasting` spare stays in them from pass to pass. A sliding window could then never free one.
    """

    def __init__(self, cells: KVMemory, sequences: Sequence[int], lasting: bool) -> None:
        self._cells, self._lasting = cells, lasting
        self._sequences, self._lent = sequences, 0
        self._shares: dict[int, tuple[int, int]] = {}

    def begin_pass(self) -> None:
        self._lent = 0

    def lend(self, source: int, length: int) -> int:
        """A sequence that holds what `source` does, which is `length` tokens."""
        spare, self._lent = self._sequences[self._lent], self._lent + 1
        former, held = self._shares.get(spare, (source, 0))
        if former != source:
            self._cells.remove(spare, 0, -1)
            held = 0
        self._cells.copy(source, spare, held, -1)
        self._shares[spare] = source, length
        return spare

    def cut(self, source: int, length: int) -> None:
        """Those that `source` borrowed lose their guesses, and any tokens beyond `length`."""
        for spare, (former, held) in list(self._shares.items()):
            if former == source:
                kept = min(held, length) if self._lasting else 0
                self._cells.remove(spare, kept, -1)
                self._shares[spare] = source, kept
                if not kept:
                    del self._shares[spare]
