"""Lends a context's slots, and keeps finished texts in them until their cells are needed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.interface import Slot
from localspec.backend.kv.sequence import LlamaSlot
from localspec.backend.kv.states import Snapshot
from localspec.engine.cache.host import TRIFLE, Owner, Shelf, is_covered


class SavedText(NamedTuple):
    """Its first `shared` cells are left out, and are those of the text at the index `source`."""

    snapshot: Snapshot
    owner: Owner
    source: int
    shared: int


class Handover(NamedTuple):
    """What a context and its shelf held, for the larger context that replaces it."""

    texts: list[SavedText]
    shelved: dict[Snapshot, Owner]


class Keeper:
    """The `Lender` of real models. `_idle` goes from the least recently used slot to the most."""

    def __init__(self, context: LlamaContext, shelf: Shelf) -> None:
        self._context, self._shelf = context, shelf
        self._idle = list(context.slots)
        self._busy: list[LlamaSlot] = []
        self._owners = dict.fromkeys(context.slots, Owner())

    @property
    def cells_in_use(self) -> int:
        """By running and by cached texts."""
        return _cells(self._context.slots)

    @property
    def spare(self) -> int:
        """The cells that no slot in use holds."""
        return self._context.cells - _cells(self._busy)

    def fits(
        self, text: Sequence[int], salt: str | None, more: int, beside: Sequence[Slot]
    ) -> bool:
        """Whether the text and `more` cells would fit, if only these slots were in use."""
        busy = [slot for slot in self._busy if slot in beside]
        sources = self._with_salt(busy, salt) if self._context.cuttable else []
        shared = max((slot.reach(text) for slot in sources), default=0)
        return _cells(busy) + len(text) - shared + more <= self._context.cells

    def take(
        self, text: Sequence[int], label: str | None, salt: str | None = None, promised: int = 0
    ) -> LlamaSlot:
        """`promised` cells are for other texts, though those do not hold them yet."""
        spare, cuttable = self.spare - promised, self._context.cuttable
        # Where cells are short, only those that are in use anyway can be shared.
        roomy = len(text) <= spare
        usable = [slot for slot in self._busy if cuttable or len(slot.tokens) <= spare]
        sources = self._with_salt([*self._idle[::-1] * roomy, *usable], salt)
        reaches = {slot: slot.reach(text) for slot in sources}
        source = max(reaches, key=reaches.__getitem__, default=None)
        reach = reaches[source] if source else 0
        snapshot = self._shelf.find(text, salt, reach, spare) if roomy else None
        if snapshot or not (source and reach):
            slot = self._vacant()
        elif source in self._idle and len(source.tokens) - reach <= TRIFLE:
            slot = source
        elif cuttable:
            slot = self._vacant(but=source)
            slot.share(source, reach)
        elif source in self._idle:
            self._shelve(slot := source)
        else:
            slot, snapshot = self._vacant(), source.save()
        self._idle.remove(slot)
        self._busy.append(slot)
        self._owners[slot] = Owner(label, salt)
        for other in () if self._context.ignores_idle else self._idle:
            self._evict(other)
        if snapshot and self.make_room(len(snapshot.tokens)):
            slot.restore(snapshot)
        slot.truncate(slot.reach(text))
        return slot

    def make_room(self, cells: int) -> bool:
        if sum([len(slot.tokens) for slot in self._context.slots]) + cells <= self._context.cells:
            return True
        if cells > self.spare:
            return False
        for slot in self._idle:
            if _cells(self._context.slots) + cells <= self._context.cells:
                break
            self._evict(slot)
        return True

    def release(self, slot: Slot) -> None:
        assert isinstance(slot, LlamaSlot)
        self._busy.remove(slot)
        self._idle.append(slot)
        slot.truncate(len(slot.tokens))

    def discard(self, label: str | None = None) -> None:
        """Forgets the texts with this label, or all. One that is in use will not go to disk."""
        self._shelf.discard(label)
        for slot, owner in self._owners.items():
            if label in (owner.label, None):
                self._owners[slot] = Owner(None, owner.salt)
                if slot in self._idle:
                    slot.truncate(0)

    def flush(self) -> None:
        """Writes all that is worth it to disk, one text at a time."""
        self._shelf.flush()
        for slot in self._idle:
            if not self._is_covered(slot) and self._shelf.wants(slot.tokens, self._owners[slot]):
                self._shelf.store(slot.save(), self._owners[slot])
            slot.truncate(0)

    def hand_over(self, with_cache: bool) -> Handover:
        """Copies out all texts, none of which may be in use. The context is spoilt by that."""
        slots, texts = [slot for slot in self._idle if slot.tokens and with_cache], []
        for index, slot in enumerate(slots):
            shared, source = max(
                ((slot.shared.get(other, 0), n) for n, other in enumerate(slots[:index])),
                default=(0, 0),
            )
            snapshot = slot.save_tail(slots[source], shared) if shared else slot.save()
            texts.append(SavedText(snapshot, self._owners[slot], source, shared))
        return Handover(texts, self._shelf.hand_over())

    def take_over(self, handover: Handover) -> None:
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
            self._shelf.put(snapshot, owner)

    def _with_salt(self, slots: Iterable[LlamaSlot], salt: str | None) -> list[LlamaSlot]:
        return [slot for slot in slots if self._owners[slot].salt == salt]

    def _vacant(self, but: LlamaSlot | None = None) -> LlamaSlot:
        others = [slot for slot in self._idle if slot is not but]
        slot = next((slot for slot in others if not slot.tokens), others[0])
        self._evict(slot)
        return slot

    def _evict(self, slot: LlamaSlot) -> None:
        if slot.tokens:
            self._shelve(slot)
            slot.truncate(0)

    def _shelve(self, slot: LlamaSlot) -> None:
        if not self._is_covered(slot):
            self._shelf.put(slot.save(), self._owners[slot])

    def _is_covered(self, slot: LlamaSlot) -> bool:
        owner = self._owners[slot]
        alike = (n for other, n in slot.shared.items() if self._owners[other] == owner)
        return is_covered(len(slot.tokens), max(alike, default=0))


def _cells(slots: Iterable[LlamaSlot]) -> int:
    """Shared cells are prefixes, so each slot adds what it has beyond the longest seen so far."""
    total, seen = 0, list[LlamaSlot]()
    for slot in slots:
        if slot.tokens:
            total += len(slot.tokens) - max(
                [slot.shared.get(other, 0) for other in seen], default=0
            )
            seen.append(slot)
    return total
