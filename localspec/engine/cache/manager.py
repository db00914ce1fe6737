"""Lends a context's slots, and keeps finished texts in them until their cells are needed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.interface import KVSequence
from localspec.backend.kv.sequence import LlamaSequence
from localspec.backend.kv.states import SeqState
from localspec.engine.cache.host import MIN_REUSE_TOKENS, CacheKey, PromptCache, is_covered


class SavedSequence(NamedTuple):
    """Its first `shared` cells are left out, and are those of the text at the index `source`."""

    snapshot: SeqState
    owner: CacheKey
    source: int
    shared: int


class SavedCache(NamedTuple):
    """What a context and its shelf held, for the larger context that replaces it."""

    texts: list[SavedSequence]
    shelved: dict[SeqState, CacheKey]


class KVCacheManager:
    """The `Lender` of real models. `_idle` goes from the least recently used slot to the most."""

    def __init__(self, context: LlamaContext, prompt_cache: PromptCache) -> None:
        self._context, self._prompt_cache = context, prompt_cache
        self._idle = list(context.slots)
        self._busy: list[LlamaSequence] = []
        self._owners = dict.fromkeys(context.slots, CacheKey())

    @property
    def cells_in_use(self) -> int:
        """By running and by cached texts."""
        return _cells(self._context.slots)

    @property
    def spare(self) -> int:
        """The cells that no slot in use holds."""
        return self._context.cells - _cells(self._busy)

    def fits(
        self, text: Sequence[int], salt: str | None, more: int, beside: Sequence[KVSequence]
    ) -> bool:
        """Whether the text and `more` cells would fit, if only these slots were in use."""
        busy = [slot for slot in self._busy if slot in beside]
        sources = self._with_salt(busy, salt) if self._context.can_seq_rm else []
        shared = max((slot.reach(text) for slot in sources), default=0)
        return _cells(busy) + len(text) - shared + more <= self._context.cells

    def take(
        self, text: Sequence[int], label: str | None, salt: str | None = None, promised: int = 0
    ) -> LlamaSequence:
        """`promised` cells are for other texts, though those do not hold them yet."""
        spare, can_seq_rm = self.spare - promised, self._context.can_seq_rm
        # Where cells are short, only those that are in use anyway can be shared.
        roomy = len(text) <= spare
        usable = [slot for slot in self._busy if can_seq_rm or len(slot.tokens) <= spare]
        sources = self._with_salt([*self._idle[::-1] * roomy, *usable], salt)
        reaches = {slot: slot.reach(text) for slot in sources}
        source = max(reaches, key=reaches.__getitem__, default=None)
        reach = reaches[source] if source else 0
        snapshot = self._prompt_cache.find(text, salt, reach, spare) if roomy else None
        if snapshot or not (source and reach):
            slot = self._vacant()
        elif source in self._idle and len(source.tokens) - reach <= MIN_REUSE_TOKENS:
            slot = source
        elif can_seq_rm:
            slot = self._vacant(but=source)
            slot.share(source, reach)
        elif source in self._idle:
            self._shelve(slot := source)
        else:
            slot, snapshot = self._vacant(), source.save()
        self._idle.remove(slot)
        self._busy.append(slot)
        self._owners[slot] = CacheKey(label, salt)
        for other in () if self._context.ignores_idle else self._idle:
            self._evict(other)
        if snapshot and self.ensure_free(len(snapshot.tokens)):
            slot.restore(snapshot)
        slot.truncate(slot.reach(text))
        return slot

    def ensure_free(self, cells: int) -> bool:
        if sum([len(slot.tokens) for slot in self._context.slots]) + cells <= self._context.cells:
            return True
        if cells > self.spare:
            return False
        for slot in self._idle:
            if _cells(self._context.slots) + cells <= self._context.cells:
                break
            self._evict(slot)
        return True

    def release(self, slot: KVSequence) -> None:
        assert isinstance(slot, LlamaSequence)
        self._busy.remove(slot)
        self._idle.append(slot)
        slot.truncate(len(slot.tokens))

    def discard(self, label: str | None = None) -> None:
        """Forgets the texts with this label, or all. One that is in use will not go to disk."""
        self._prompt_cache.discard(label)
        for slot, owner in self._owners.items():
            if label in (owner.label, None):
                self._owners[slot] = CacheKey(None, owner.salt)
                if slot in self._idle:
                    slot.truncate(0)

    def flush(self) -> None:
        """Writes all that is worth it to disk, one text at a time."""
        self._prompt_cache.flush()
        for slot in self._idle:
            if not self._is_covered(slot) and self._prompt_cache.wants(
                slot.tokens, self._owners[slot]
            ):
                self._prompt_cache.store(slot.save(), self._owners[slot])
            slot.truncate(0)

    def hand_over(self, with_cache: bool) -> SavedCache:
        """Copies out all texts, none of which may be in use. The context is spoilt by that."""
        slots, texts = [slot for slot in self._idle if slot.tokens and with_cache], []
        for index, slot in enumerate(slots):
            shared, source = max(
                ((slot.shared.get(other, 0), n) for n, other in enumerate(slots[:index])),
                default=(0, 0),
            )
            snapshot = slot.save_tail(slots[source], shared) if shared else slot.save()
            texts.append(SavedSequence(snapshot, self._owners[slot], source, shared))
        return SavedCache(texts, self._prompt_cache.hand_over())

    def take_over(self, handover: SavedCache) -> None:
        """Fills a new context. Texts that shared cells do so again."""
        for slot, (snapshot, owner, source, shared) in zip(
            self._idle, handover.texts, strict=False
        ):
            self._owners[slot] = owner
            fits = _cells(self._idle) + len(snapshot.tokens) - shared <= self._context.cells
            if fits and not shared:
                slot.restore(snapshot)
            elif fits and self._idle[source].tokens:
                slot.restore(snapshot, self._idle[source], shared)
        handover.texts.clear()
        for snapshot, owner in handover.shelved.items():
            self._prompt_cache.put(snapshot, owner)

    def _with_salt(self, slots: Iterable[LlamaSequence], salt: str | None) -> list[LlamaSequence]:
        return [slot for slot in slots if self._owners[slot].salt == salt]

    def _vacant(self, but: LlamaSequence | None = None) -> LlamaSequence:
        others = [slot for slot in self._idle if slot is not but]
        slot = next((slot for slot in others if not slot.tokens), others[0])
        self._evict(slot)
        return slot

    def _evict(self, slot: LlamaSequence) -> None:
        if slot.tokens:
            self._shelve(slot)
            slot.truncate(0)

    def _shelve(self, slot: LlamaSequence) -> None:
        if not self._is_covered(slot):
            self._prompt_cache.put(slot.save(), self._owners[slot])

    def _is_covered(self, slot: LlamaSequence) -> bool:
        owner = self._owners[slot]
        alike = (n for other, n in slot.shared.items() if self._owners[other] == owner)
        return is_covered(len(slot.tokens), max(alike, default=0))


def _cells(slots: Iterable[LlamaSequence]) -> int:
    """Shared cells are prefixes, so each slot adds what it has beyond the longest seen so far."""
    total, seen = 0, list[LlamaSequence]()
    for slot in slots:
        if slot.tokens:
            total += len(slot.tokens) - max(
                [slot.shared.get(other, 0) for other in seen], default=0
            )
            seen.append(slot)
    return total
