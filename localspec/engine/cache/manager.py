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
        self._idle = list(context.sequences)
        self._busy: list[LlamaSequence] = []
        self._keys = dict.fromkeys(context.sequences, CacheKey())
        self._finished = dict.fromkeys(context.sequences, False)

    @property
    def cells_in_use(self) -> int:
        """The cells of both running and cached sequences."""
        return _cells(self._context.sequences)

    @property
    def sequences_in_use(self) -> int:
        return sum(bool(sequence.tokens) for sequence in self._context.sequences)

    @property
    def num_free_cells(self) -> int:
        return self._context.cells - _cells(self._busy)

    def fits(
        self, tokens: Sequence[int], salt: str | None, more: int, beside: Sequence[KVSequence]
    ) -> bool:
        busy = [sequence for sequence in self._busy if sequence in beside]
        sources = self._with_salt(busy, salt) if self._context.can_seq_rm else []
        shared = max((sequence.num_cached_tokens(tokens) for sequence in sources), default=0)
        return _cells(busy) + len(tokens) - shared + more <= self._context.cells

    def allocate(
        self, tokens: Sequence[int], label: str | None, salt: str | None = None, reserved: int = 0
    ) -> LlamaSequence:
        free, can_seq_rm = self.num_free_cells - reserved, self._context.can_seq_rm
        # Where cells are short, only those that are in use anyway can be shared.
        has_room = len(tokens) <= free
        idle = self._idle[::-1] if has_room else []
        busy = [sequence for sequence in self._busy if can_seq_rm or len(sequence.tokens) <= free]
        hits = {
            sequence: sequence.num_cached_tokens(tokens)
            for sequence in self._with_salt(idle + busy, salt)
        }
        source = max(hits, key=hits.__getitem__, default=None)
        cached = hits[source] if source else 0
        saved = self._prompt_cache.find(tokens, salt, cached, free) if has_room else None
        if saved or not (source and cached):
            sequence = self._vacant()
        elif source in self._idle and len(source.tokens) - cached <= MIN_REUSE_TOKENS:
            sequence = source
        elif can_seq_rm:
            sequence = self._vacant(but=source)
            sequence.share(source, cached)
        elif source in self._idle:
            # Each turn of a chat may rewrite the reply before it, which then nobody asks for again.
            last_checkpoint = source.num_cached_tokens(source.tokens[:-1])
            if cached < last_checkpoint or not self._finished[source]:
                self._copy_to_host(source)
            sequence = source
        else:
            sequence, saved = self._vacant(), source.save()
        self._idle.remove(sequence)
        self._busy.append(sequence)
        self._keys[sequence] = CacheKey(label, salt)
        if not self._context.ignores_idle:
            for other in self._idle:
                self._evict(other)
        if saved and self.ensure_free(len(saved.tokens)):
            sequence.restore(saved)
        sequence.truncate(sequence.num_cached_tokens(tokens))
        return sequence

    def ensure_free(self, cells: int) -> bool:
        if (
            sum([len(sequence.tokens) for sequence in self._context.sequences]) + cells
            <= self._context.cells
        ):
            return True
        if cells > self.num_free_cells:
            return False
        for sequence in self._idle:
            if _cells(self._context.sequences) + cells <= self._context.cells:
                break
            self._evict(sequence)
        return True

    def free(self, sequence: KVSequence, finished: bool = False) -> None:
        assert isinstance(sequence, LlamaSequence)
        self._finished[sequence] = finished
        self._busy.remove(sequence)
        self._idle.append(sequence)
        sequence.truncate(len(sequence.tokens))

    def discard(self, label: str | None = None) -> None:
        """Drops the sequences with this label, or all. One that is in use will not go to disk."""
        self._prompt_cache.discard(label)
        for sequence, key in self._keys.items():
            if label in (key.label, None):
                self._keys[sequence] = CacheKey(None, key.salt)
                if sequence in self._idle:
                    sequence.truncate(0)

    def flush(self) -> None:
        """Writes all that is worth it to disk, one sequence at a time."""
        self._prompt_cache.flush()
        for sequence in self._idle:
            if not self._is_covered(sequence) and self._prompt_cache.wants(
                sequence.tokens, self._keys[sequence]
            ):
                self._prompt_cache.store(sequence.save(), self._keys[sequence])
            sequence.truncate(0)
        self._prompt_cache.trim_disk()

    def hand_over(self, with_cache: bool) -> SavedCache:
        """Copies out all sequences, none of which may be in use. This spoils the context."""
        cached = [sequence for sequence in self._idle if sequence.tokens and with_cache]
        copies = []
        for index, sequence in enumerate(cached):
            shared, source = max(
                ((sequence.shared.get(other, 0), n) for n, other in enumerate(cached[:index])),
                default=(0, 0),
            )
            saved = sequence.save_tail(cached[source], shared) if shared else sequence.save()
            copies.append(SavedSequence(saved, self._keys[sequence], source, shared))
        return SavedCache(copies, self._prompt_cache.hand_over())

    def take_over(self, cache: SavedCache) -> None:
        """Fills a new context. Sequences that shared cells do so again."""
        # A recurrent target and its draft models can have fewer sequences than before.
        surplus = max(0, len(cache.sequences) - len(self._idle))
        cache.on_host.update(
            (each.saved, each.key) for each in cache.sequences[:surplus] if not each.shared
        )
        for sequence, (saved, key, source, shared) in zip(
            self._idle, cache.sequences[surplus:], strict=False
        ):
            self._keys[sequence] = key
            fits = _cells(self._idle) + len(saved.tokens) - shared <= self._context.cells
            if fits and not shared:
                sequence.restore(saved)
            elif fits and source >= surplus and self._idle[source - surplus].tokens:
                sequence.restore(saved, self._idle[source - surplus], shared)
        cache.sequences.clear()
        for saved, key in cache.on_host.items():
            self._prompt_cache.put(saved, key)

    def _with_salt(
        self, sequences: Iterable[LlamaSequence], salt: str | None
    ) -> list[LlamaSequence]:
        return [sequence for sequence in sequences if self._keys[sequence].salt == salt]

    def _vacant(self, but: LlamaSequence | None = None) -> LlamaSequence:
        others = [sequence for sequence in self._idle if sequence is not but]
        sequence = next((sequence for sequence in others if not sequence.tokens), others[0])
        self._evict(sequence)
        return sequence

    def _evict(self, sequence: LlamaSequence) -> None:
        if sequence.tokens:
            self._copy_to_host(sequence)
            sequence.truncate(0)

    def _copy_to_host(self, sequence: LlamaSequence) -> None:
        if not self._is_covered(sequence):
            self._prompt_cache.put(sequence.save(), self._keys[sequence])

    def _is_covered(self, sequence: LlamaSequence) -> bool:
        key = self._keys[sequence]
        alike = (n for other, n in sequence.shared.items() if self._keys[other] == key)
        return is_covered(len(sequence.tokens), max(alike, default=0))


def _cells(sequences: Iterable[LlamaSequence]) -> int:
    """Shared cells are prefixes, so each sequence adds what it has beyond the longest so far."""
    total, seen = 0, list[LlamaSequence]()
    for sequence in sequences:
        if sequence.tokens:
            total += len(sequence.tokens) - max(
                [sequence.shared.get(other, 0) for other in seen], default=0
            )
            seen.append(sequence)
    return total
