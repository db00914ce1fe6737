"""Allocates a context's sequences, and keeps finished ones in it until their cells are needed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.interface import KVSequence
from localspec.backend.kv.sequence import LlamaSequence
from localspec.backend.kv.states import SeqState
from localspec.engine.cache.host import MIN_REUSE_TOKENS, CacheKey, PromptCache, is_covered


class SavedSequence(NamedTuple):
    """A saved sequence, less its first `shared` cells, which are those of the one at `source`."""

    saved: SeqState
    key: CacheKey
    source: int
    shared: int


class SavedCache(NamedTuple):
    """What a context and its prompt cache held, for the larger context that replaces it."""

    sequences: list[SavedSequence]
    on_host: dict[SeqState, CacheKey]


class KVCacheManager:
    """The `KVAllocator` of a real model. `_idle` starts with the least recently used sequence."""

    def __init__(self, context: LlamaContext, prompt_cache: PromptCache) -> None:
        self._context, self._prompt_cache = context, prompt_cache
        self._idle = list(context.slots)
        self._busy: list[LlamaSequence] = []
        self._keys = dict.fromkeys(context.slots, CacheKey())

    @property
    def cells_in_use(self) -> int:
        """The cells of both running and cached sequences."""
        return _cells(self._context.slots)

    @property
    def num_free_cells(self) -> int:
        return self._context.cells - _cells(self._busy)

    def fits(
        self, tokens: Sequence[int], salt: str | None, more: int, beside: Sequence[KVSequence]
    ) -> bool:
        busy = [slot for slot in self._busy if slot in beside]
        sources = self._with_salt(busy, salt) if self._context.can_seq_rm else []
        shared = max((slot.num_cached_tokens(tokens) for slot in sources), default=0)
        return _cells(busy) + len(tokens) - shared + more <= self._context.cells

    def allocate(
        self, tokens: Sequence[int], label: str | None, salt: str | None = None, reserved: int = 0
    ) -> LlamaSequence:
        free, can_seq_rm = self.num_free_cells - reserved, self._context.can_seq_rm
        # Where cells are short, only those that are in use anyway can be shared.
        has_room = len(tokens) <= free
        idle = self._idle[::-1] if has_room else []
        busy = [slot for slot in self._busy if can_seq_rm or len(slot.tokens) <= free]
        hits = {slot: slot.num_cached_tokens(tokens) for slot in self._with_salt(idle + busy, salt)}
        source = max(hits, key=hits.__getitem__, default=None)
        cached = hits[source] if source else 0
        saved = self._prompt_cache.find(tokens, salt, cached, free) if has_room else None
        if saved or not (source and cached):
            slot = self._vacant()
        elif source in self._idle and len(source.tokens) - cached <= MIN_REUSE_TOKENS:
            slot = source
        elif can_seq_rm:
            slot = self._vacant(but=source)
            slot.share(source, cached)
        elif source in self._idle:
            self._copy_to_host(slot := source)
        else:
            slot, saved = self._vacant(), source.save()
        self._idle.remove(slot)
        self._busy.append(slot)
        self._keys[slot] = CacheKey(label, salt)
        if not self._context.ignores_idle:
            for other in self._idle:
                self._evict(other)
        if saved and self.ensure_free(len(saved.tokens)):
            slot.restore(saved)
        slot.truncate(slot.num_cached_tokens(tokens))
        return slot

    def ensure_free(self, cells: int) -> bool:
        if sum([len(slot.tokens) for slot in self._context.slots]) + cells <= self._context.cells:
            return True
        if cells > self.num_free_cells:
            return False
        for slot in self._idle:
            if _cells(self._context.slots) + cells <= self._context.cells:
                break
            self._evict(slot)
        return True

    def free(self, slot: KVSequence) -> None:
        assert isinstance(slot, LlamaSequence)
        self._busy.remove(slot)
        self._idle.append(slot)
        slot.truncate(len(slot.tokens))

    def discard(self, label: str | None = None) -> None:
        """Drops the sequences with this label, or all. One that is in use will not go to disk."""
        self._prompt_cache.discard(label)
        for slot, key in self._keys.items():
            if label in (key.label, None):
                self._keys[slot] = CacheKey(None, key.salt)
                if slot in self._idle:
                    slot.truncate(0)

    def flush(self) -> None:
        """Writes all that is worth it to disk, one sequence at a time."""
        self._prompt_cache.flush()
        for slot in self._idle:
            if not self._is_covered(slot) and self._prompt_cache.wants(
                slot.tokens, self._keys[slot]
            ):
                self._prompt_cache.store(slot.save(), self._keys[slot])
            slot.truncate(0)

    def hand_over(self, with_cache: bool) -> SavedCache:
        """Copies out all sequences, none of which may be in use. This spoils the context."""
        slots, sequences = [slot for slot in self._idle if slot.tokens and with_cache], []
        for index, slot in enumerate(slots):
            shared, source = max(
                ((slot.shared.get(other, 0), n) for n, other in enumerate(slots[:index])),
                default=(0, 0),
            )
            saved = slot.save_tail(slots[source], shared) if shared else slot.save()
            sequences.append(SavedSequence(saved, self._keys[slot], source, shared))
        return SavedCache(sequences, self._prompt_cache.hand_over())

    def take_over(self, cache: SavedCache) -> None:
        """Fills a new context. Sequences that shared cells do so again."""
        for slot, (saved, key, source, shared) in zip(self._idle, cache.sequences, strict=False):
            self._keys[slot] = key
            fits = _cells(self._idle) + len(saved.tokens) - shared <= self._context.cells
            if fits and not shared:
                slot.restore(saved)
            elif fits and self._idle[source].tokens:
                slot.restore(saved, self._idle[source], shared)
        cache.sequences.clear()
        for saved, key in cache.on_host.items():
            self._prompt_cache.put(saved, key)

    def _with_salt(self, slots: Iterable[LlamaSequence], salt: str | None) -> list[LlamaSequence]:
        return [slot for slot in slots if self._keys[slot].salt == salt]

    def _vacant(self, but: LlamaSequence | None = None) -> LlamaSequence:
        others = [slot for slot in self._idle if slot is not but]
        slot = next((slot for slot in others if not slot.tokens), others[0])
        self._evict(slot)
        return slot

    def _evict(self, slot: LlamaSequence) -> None:
        if slot.tokens:
            self._copy_to_host(slot)
            slot.truncate(0)

    def _copy_to_host(self, slot: LlamaSequence) -> None:
        if not self._is_covered(slot):
            self._prompt_cache.put(slot.save(), self._keys[slot])

    def _is_covered(self, slot: LlamaSequence) -> bool:
        key = self._keys[slot]
        alike = (n for other, n in slot.shared.items() if self._keys[other] == key)
        return is_covered(len(slot.tokens), max(alike, default=0))


def _cells(slots: Iterable[LlamaSequence]) -> int:
    """Shared cells are prefixes, so each sequence adds what it has beyond the longest so far."""
    total, seen = 0, list[LlamaSequence]()
    for slot in slots:
        if slot.tokens:
            total += len(slot.tokens) - max(
                [slot.shared.get(other, 0) for other in seen], default=0
            )
            seen.append(slot)
    return total
