"""Writes a target's hidden states into a block head's KV cache, through a second context."""

from collections.abc import Sequence

import numpy as np

from localspec.backend.context.handle import ContextHandle
from localspec.backend.kv import states
from localspec.backend.kv.batch import StateBatch
from localspec.backend.kv.hidden_states import States
from localspec.backend.kv.memory import KVMemory
from localspec.backend.kv.state_layout import StateLayout
from localspec.errors import DecodeError


class FeatureInjector:
    """A context that runs only the graph which turns hidden states into keys and values.

    A block head needs that graph and the one that drafts in every step, and llama.cpp reuses only a
    context's last graph. Two contexts cannot share a cache, so the new cells are copied to the one
    that drafts. Every pass is padded to `rows` states, which keeps its shape.
    """

    def __init__(
        self,
        context: ContextHandle,
        drafting: ContextHandle,
        spare_seq_id: int,
        layout: StateLayout,
        rows: int,
        width: int,
    ) -> None:
        self.context, self.rows = context, rows
        self._drafting, self._spare_seq_id, self._layout = drafting, spare_seq_id, layout
        self._own_memory, self._drafting_memory = (
            KVMemory(context.handle),
            KVMemory(drafting.handle),
        )
        self._batch, self._padding = StateBatch(rows, width), np.ones(width, np.float32)

    def inject(self, hidden_states: Sequence[States], seq_id: int, start: int) -> None:
        """Appends cells at the positions from `start` on to a sequence of the drafting context."""
        count = len(hidden_states)
        self._own_memory.seq_rm(0, -1, -1)
        self._batch.clear()
        self._batch.put((), [*hidden_states, *[self._padding] * (self.rows - count)], 0, start, 0)
        self.context.run(self._batch.sealed())
        self._own_memory.seq_rm(0, start + count, -1)
        cells = states.copy_out(self.context.handle, 0, whole=True)
        # llama.cpp empties the sequence that it restores, so the cells arrive in a spare one.
        if not states.copy_in(self._drafting.handle, self._spare_seq_id, cells, True, self._layout):
            raise DecodeError("The head's KV cache has no room. Try a larger context.")
        self._drafting_memory.seq_cp(self._spare_seq_id, seq_id, -1, -1)
        self._drafting_memory.seq_rm(self._spare_seq_id, -1, -1)
