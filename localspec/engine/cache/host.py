"""The prompt cache in main memory, for sequences that have left a context. It spills to disk."""

from collections.abc import Sequence
from typing import NamedTuple

from localspec.backend.interface import shared_length
from localspec.backend.kv import states
from localspec.backend.kv.states import SeqState
from localspec.engine.cache.disk import DiskEntry, DiskPromptCache

# So few tokens are prefilled sooner than they are fetched.
MIN_REUSE_TOKENS = 16
# The start of the labels of sequences that never go to disk.
IN_MEMORY = "in memory "
_MAX_ENTRIES = 16
_MIN_DISK_TOKENS = 256


def is_covered(length: int, shared: int) -> bool:
    """Whether a sequence is not worth keeping, where another has `shared` of its tokens."""
    return length - shared <= max(MIN_REUSE_TOKENS, length // 10)


class CacheKey(NamedTuple):
    """The owner of a cached sequence. Only requests with the same `salt` may reuse it.

    It is deleted by its `label`. Without one, or with one of `IN_MEMORY`, it never goes to disk.
    """

    label: str | None = None
    salt: str | None = None


class PromptCache:
    """Saved sequences of up to `limit` bytes in all, like llama.cpp's `server_prompt_cache`."""

    def __init__(self, limit: int, disk: DiskPromptCache | None, can_seq_rm: bool) -> None:
        self._limit, self._disk, self._can_seq_rm = limit, disk, can_seq_rm
        self._keys: dict[SeqState, CacheKey] = {}

    def put(self, saved: SeqState, key: CacheKey) -> None:
        for older, its_key in list(self._keys.items()):
            if its_key == key and self._covers(saved, older):
                del self._keys[older]
        self._keys[saved] = key
        while len(self._keys) > _MAX_ENTRIES or sum(s.size for s in self._keys) > self._limit:
            oldest = next(iter(self._keys))
            self.store(oldest, self._keys.pop(oldest))

    def find(
        self, tokens: Sequence[int], salt: str | None, cached: int, cells: int
    ) -> SeqState | None:
        """Finds the longest prefix of `tokens`, if it is well over `cached` and fits in `cells`."""
        if len(tokens) <= cached + MIN_REUSE_TOKENS:
            return None
        known: list[SeqState | DiskEntry] = [
            *(saved for saved, key in self._keys.items() if key.salt == salt),
            *(self._disk.nearest(tokens, salt) if self._disk else ()),
        ]
        lengths = {id(each): self._num_cached(each, tokens) for each in known}
        for each in sorted(known, key=lambda each: -lengths[id(each)]):
            # A long state is not worth loading for its first few tokens.
            worthwhile = lengths[id(each)] - cached > max(MIN_REUSE_TOKENS, len(each.tokens) // 32)
            if not worthwhile or len(each.tokens) > cells:
                continue
            if isinstance(each, SeqState):
                key = self._keys.pop(each)
                if len(each.tokens) - lengths[id(each)] > MIN_REUSE_TOKENS:
                    self._keys[each] = key
                return each
            if self._disk and (loaded := self._disk.load(each)):
                return loaded
        return None

    def wants(self, tokens: Sequence[int], key: CacheKey) -> bool:
        """Whether such a sequence would be written to disk. One that is there counts as used."""
        label, salt = key
        if not self._disk or label is None or label.startswith(IN_MEMORY):
            return False
        if len(tokens) < _MIN_DISK_TOKENS:
            return False
        for entry in self._disk.nearest(tokens, salt):
            if (
                entry.has_label(label)
                and len(tokens) - self._num_cached(entry, tokens) <= MIN_REUSE_TOKENS
                and self._disk.touch(entry)
            ):
                return False
        return True

    def store(self, saved: SeqState, key: CacheKey) -> None:
        """Writes a sequence to disk, in place of those that it covers."""
        label, salt = key
        if self._disk and label is not None and self.wants(saved.tokens, key):
            older = self._disk.nearest(saved.tokens, salt)
            if self._disk.store(saved, label, salt):
                for entry in older:
                    if entry.has_label(label) and self._covers(saved, entry):
                        self._disk.remove(entry.path)
                self._disk.trim()

    def discard(self, label: str | None = None) -> None:
        """Drops from memory the sequences with this label, or all."""
        self._keys = {s: own for s, own in self._keys.items() if label not in (own.label, None)}

    def hand_over(self) -> dict[SeqState, CacheKey]:
        """Empties its memory, for the prompt cache of a context that replaces this one."""
        keys, self._keys = self._keys, {}
        return keys

    def flush(self) -> None:
        for saved, key in self.hand_over().items():
            self.store(saved, key)

    def trim_disk(self) -> None:
        if self._disk:
            self._disk.trim_at_the_end()

    def _covers(self, newer: SeqState, older: SeqState | DiskEntry) -> bool:
        # A sequence's own continuation replaces it, wherever its checkpoints lie.
        return is_covered(len(older.tokens), shared_length(newer.tokens, older.tokens))

    def _num_cached(self, held: SeqState | DiskEntry, tokens: Sequence[int]) -> int:
        shared = shared_length(held.tokens, tokens)
        return states.resume_length(shared, len(held.tokens), held.checkpoints, self._can_seq_rm)
