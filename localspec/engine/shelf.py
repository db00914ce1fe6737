"""Texts that have left a context: in main memory, and after that on disk."""

from collections.abc import Sequence

from localspec.backend import states
from localspec.backend.states import Snapshot
from localspec.engine.disk import Disk, Stored
from localspec.passes.context import shared_length

# So few tokens are read sooner than they are fetched.
TRIFLE = 16
_MOST_TEXTS = 16
_LEAST_FOR_DISK = 256


def is_covered(length: int, reach: int) -> bool:
    """Whether a text is not worth keeping, where another spares `reach` of its tokens."""
    return length - reach <= max(TRIFLE, length // 10)


class Shelf:
    """Holds up to `limit` bytes in memory, the least recently used first."""

    def __init__(self, limit: int, disk: Disk | None, cuttable: bool) -> None:
        self._limit, self._disk, self._cuttable = limit, disk, cuttable
        self._labels: dict[Snapshot, str | None] = {}

    def put(self, snapshot: Snapshot, label: str | None) -> None:
        for older, its_label in list(self._labels.items()):
            if its_label == label and self._covers(snapshot, older):
                del self._labels[older]
        self._labels[snapshot] = label
        while len(self._labels) > _MOST_TEXTS or sum(s.size for s in self._labels) > self._limit:
            oldest = next(iter(self._labels))
            self.store(oldest, self._labels.pop(oldest))

    def find(self, text: Sequence[int], reach: int, cells: int) -> Snapshot | None:
        """The one that spares the most of `text`, if that is well over `reach` and it fits."""
        if len(text) <= reach + TRIFLE:
            return None
        known: list[Snapshot | Stored] = [
            *self._labels,
            *(self._disk.listed() if self._disk else ()),
        ]
        reaches = {id(each): self._reach(each, text) for each in known}
        for each in sorted(known, key=lambda each: -reaches[id(each)]):
            # A long state is not worth loading for its first few tokens.
            worthwhile = reaches[id(each)] - reach > max(TRIFLE, len(each.tokens) // 32)
            if not worthwhile or len(each.tokens) > cells:
                continue
            if isinstance(each, Snapshot):
                label = self._labels.pop(each)
                if len(each.tokens) - reaches[id(each)] > TRIFLE:
                    self._labels[each] = label
                return each
            if loaded := each.load():
                return loaded
        return None

    def wants(self, tokens: Sequence[int], label: str | None) -> bool:
        """Whether such a text would be written to disk. One that is there counts as used."""
        if not self._disk or label is None or len(tokens) < _LEAST_FOR_DISK:
            return False
        for stored in self._disk.listed():
            if stored.has_label(label) and len(tokens) - self._reach(stored, tokens) <= TRIFLE:
                stored.touch()
                return False
        return True

    def store(self, snapshot: Snapshot, label: str | None) -> None:
        """Writes it to disk, in place of those that it covers."""
        if self._disk and label is not None and self.wants(snapshot.tokens, label):
            older = [stored for stored in self._disk.listed() if stored.has_label(label)]
            if self._disk.store(snapshot, label):
                for stored in older:
                    if self._covers(snapshot, stored):
                        stored.remove()
                self._disk.trim()

    def discard(self, label: str | None = None) -> None:
        """Drops from memory those with this label, or all."""
        self._labels = {s: own for s, own in self._labels.items() if label not in (own, None)}

    def flush(self) -> None:
        labels, self._labels = self._labels, {}
        for snapshot, label in labels.items():
            self.store(snapshot, label)

    def _covers(self, newer: Snapshot, older: Snapshot | Stored) -> bool:
        # A text's own continuation replaces it, wherever its checkpoints lie.
        return is_covered(len(older.tokens), shared_length(newer.tokens, older.tokens))

    def _reach(self, held: Snapshot | Stored, text: Sequence[int]) -> int:
        return states.reach(held.tokens, held.checkpoints, text, self._cuttable)
