"""Lends a context's slots, and keeps finished texts in them until their cells are needed."""

from collections.abc import Iterable, Sequence

from localspec.backend.context import LlamaContext
from localspec.backend.slot import LlamaSlot
from localspec.engine.shelf import TRIFLE, Shelf, is_covered
from localspec.passes.context import Slot


class Keeper:
    """The `Lender` of real models. `_idle` goes from the least recently used slot to the most."""

    def __init__(self, context: LlamaContext, shelf: Shelf) -> None:
        self._context, self._shelf = context, shelf
        self._idle = list(context.slots)
        self._busy: list[LlamaSlot] = []
        self._labels: dict[LlamaSlot, str | None] = dict.fromkeys(context.slots)

    @property
    def spare(self) -> int:
        """The cells that no slot in use holds."""
        return self._context.cells - _cells(self._busy)

    def fits(self, text: Sequence[int], more: int, beside: Sequence[Slot]) -> bool:
        """Whether the text and `more` cells would fit, if only these slots were in use."""
        busy = [slot for slot in self._busy if slot in beside]
        shared = max((slot.reach(text) for slot in busy if self._context.cuttable), default=0)
        return _cells(busy) + len(text) - shared + more <= self._context.cells

    def take(self, text: Sequence[int], label: str | None, promised: int = 0) -> LlamaSlot:
        """`promised` cells are for other texts, though those do not hold them yet."""
        spare, cuttable = self.spare - promised, self._context.cuttable
        # Where cells are short, only those that are in use anyway can be shared.
        roomy = len(text) <= spare
        usable = [slot for slot in self._busy if cuttable or len(slot.tokens) <= spare]
        reaches = {slot: slot.reach(text) for slot in [*self._idle[::-1] * roomy, *usable]}
        source = max(reaches, key=reaches.__getitem__, default=None)
        reach = reaches[source] if source else 0
        snapshot = self._shelf.find(text, reach, spare) if roomy else None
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
        self._labels[slot] = label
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
        for slot, own in self._labels.items():
            if label in (own, None):
                self._labels[slot] = None
                if slot in self._idle:
                    slot.truncate(0)

    def flush(self) -> None:
        """Writes all that is worth it to disk, one text at a time."""
        self._shelf.flush()
        for slot in self._idle:
            if not self._is_covered(slot) and self._shelf.wants(slot.tokens, self._labels[slot]):
                self._shelf.store(slot.save(), self._labels[slot])
            slot.truncate(0)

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
            self._shelf.put(slot.save(), self._labels[slot])

    def _is_covered(self, slot: LlamaSlot) -> bool:
        label = self._labels[slot]
        alike = (n for other, n in slot.shared.items() if self._labels[other] == label)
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
