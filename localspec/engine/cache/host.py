"""Texts that have left a context: in main memory, and after that on disk."""

from collections.abc import Sequence
from typing import NamedTuple

from localspec.backend.interface import shared_length
from localspec.backend.kv import states
from localspec.backend.kv.states import SeqState
from localspec.engine.cache.disk import DiskEntry, DiskPromptCache

# So few tokens are read sooner than they are fetched.
MIN_REUSE_TOKENS = 16
_MOST_TEXTS = 16
_LEAST_FOR_DISK = 256


def is_covered(length: int, reach: int) -> bool:
    """Whether a text is not worth keeping, where another spares `reach` of its tokens."""
    return length - reach <= max(MIN_REUSE_TOKENS, length // 10)


class CacheKey(NamedTuple):
    """Whose cached text it is. Only requests with the same `salt` may reuse it.

    It is deleted by its `label`. Without one it never goes to disk.
    """

    label: str | None = None
    salt: str | None = None


class PromptCache:
    """Holds up to `limit` bytes in memory, the least recently used first."""

    def __init__(self, limit: int, disk: DiskPromptCache | None, can_seq_rm: bool) -> None:
        self._limit, self._disk, self._can_seq_rm = limit, disk, can_seq_rm
        self._owners: dict[SeqState, CacheKey] = {}

    def put(self, snapshot: SeqState, owner: CacheKey) -> None:
        for older, its_owner in list(self._owners.items()):
            if its_owner == owner and self._covers(snapshot, older):
                del self._owners[older]
        self._owners[snapshot] = owner
        while len(self._owners) > _MOST_TEXTS or sum(s.size for s in self._owners) > self._limit:
            oldest = next(iter(self._owners))
            self.store(oldest, self._owners.pop(oldest))

    def find(
        self, text: Sequence[int], salt: str | None, reach: int, cells: int
    ) -> SeqState | None:
        """The one that spares the most of `text`, if that is well over `reach` and it fits."""
        if len(text) <= reach + MIN_REUSE_TOKENS:
            return None
        known: list[SeqState | DiskEntry] = [
            *(snapshot for snapshot, owner in self._owners.items() if owner.salt == salt),
            *(self._disk.listed(salt) if self._disk else ()),
        ]
        reaches = {id(each): self._reach(each, text) for each in known}
        for each in sorted(known, key=lambda each: -reaches[id(each)]):
            # A long state is not worth loading for its first few tokens.
            worthwhile = reaches[id(each)] - reach > max(MIN_REUSE_TOKENS, len(each.tokens) // 32)
            if not worthwhile or len(each.tokens) > cells:
                continue
            if isinstance(each, SeqState):
                owner = self._owners.pop(each)
                if len(each.tokens) - reaches[id(each)] > MIN_REUSE_TOKENS:
                    self._owners[each] = owner
                return each
            if loaded := each.load():
                return loaded
        return None

    def wants(self, tokens: Sequence[int], owner: CacheKey) -> bool:
        """Whether such a text would be written to disk. One that is there counts as used."""
        label, salt = owner
        if not self._disk or label is None or len(tokens) < _LEAST_FOR_DISK:
            return False
        for stored in self._disk.listed(salt):
            if (
                stored.has_label(label)
                and len(tokens) - self._reach(stored, tokens) <= MIN_REUSE_TOKENS
            ):
                stored.touch()
                return False
        return True

    def store(self, snapshot: SeqState, owner: CacheKey) -> None:
        """Writes it to disk, in place of those that it covers."""
        label, salt = owner
        if self._disk and label is not None and self.wants(snapshot.tokens, owner):
            older = [stored for stored in self._disk.listed(salt) if stored.has_label(label)]
            if self._disk.store(snapshot, label, salt):
                for stored in older:
                    if self._covers(snapshot, stored):
                        stored.remove()
                self._disk.trim()

    def discard(self, label: str | None = None) -> None:
        """Drops from memory those with this label, or all."""
        self._owners = {s: own for s, own in self._owners.items() if label not in (own.label, None)}

    def hand_over(self) -> dict[SeqState, CacheKey]:
        """Empties its memory, for the shelf of a context that replaces this one."""
        owners, self._owners = self._owners, {}
        return owners

    def flush(self) -> None:
        for snapshot, owner in self.hand_over().items():
            self.store(snapshot, owner)

    def _covers(self, newer: SeqState, older: SeqState | DiskEntry) -> bool:
        # A text's own continuation replaces it, wherever its checkpoints lie.
        return is_covered(len(older.tokens), shared_length(newer.tokens, older.tokens))

    def _reach(self, held: SeqState | DiskEntry, text: Sequence[int]) -> int:
        return states.reach(held.tokens, held.checkpoints, text, self._can_seq_rm)
