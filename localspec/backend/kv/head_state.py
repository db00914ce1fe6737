"""A draft head's KV cache and pending hidden states for one sequence.

The target cannot give back the hidden states of tokens that it has cached. So they are collected
here from every pass, whether or not the head is drafting. This state is shared, saved and cut
together with the target's sequence, and has the same sequence id.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from localspec.backend.kv import states
from localspec.backend.kv.hidden_states import States
from localspec.backend.kv.memory import KVMemory
from localspec.backend.kv.state_layout import StateLayout
from localspec.backend.model.head_spec import HeadSpec

# Hidden states wait until there are so many, since a head prefills them far more cheaply together.
_MOST_WAITING = 128
# So many stay after they are fed, to be fed again as padding or beside another token.
RECENT = 16
_HEADER = struct.Struct("<3q")


class HeadKVState:
    """A head's state for one sequence, in the head's own positions.

    `states` are the target's hidden states up to `end`, and the KV cache is right up to `fed`.
    Tokens that come without hidden states, such as an image's, make the head start afresh.
    """

    def __init__(
        self,
        context: Any,
        seq_id: int,
        head_spec: HeadSpec,
        width: int,
        feed: Callable[[Sequence["HeadKVState"]], None],
        layout: StateLayout,
    ) -> None:
        self._layout = layout
        # Whether each cached cell also depends on the token after its own.
        self.looks_ahead = head_spec.paired and head_spec.cached
        self.seq_id, self._head_spec, self._width = seq_id, head_spec, width
        self._context, self._memory, self._feed = context, KVMemory(context), feed
        self.states: list[States] = []
        self.end = self.fed = self._held = 0
        self._tree = np.empty((0, width), np.float32)

    def covers(self, length: int) -> bool:
        """Whether it has the last hidden state of a sequence of this length."""
        return bool(self.states) and self.end == length + self._head_spec.lead

    def add(self, start: int, rows: States) -> None:
        """Takes the target's states for its positions from `start` on."""
        lead = self._head_spec.lead
        if not start or start + lead != self.end:
            self.restart(start + lead)
        if lead and not start:
            self.states, self.fed = [np.zeros(self._width, np.float32)], 0
        self.states.extend(rows)
        self.end += len(rows)
        if not self._head_spec.cached:
            self.fed = self.end
        elif self.end - self.fed > _MOST_WAITING:
            self._feed([self])
            # Views would keep the states of the whole pass alive.
            self.states = [row.copy() for row in self.states[-RECENT:]]
        del self.states[: -max(RECENT, self.end - self.fed)]

    def set_tree(self, tree: States) -> None:
        """Holds the hidden states of a draft tree until `keep` says which are accepted."""
        self._tree = tree

    def keep(self, start: int, path: Sequence[int]) -> None:
        """Appends the hidden states at these indices of the last tree."""
        self.add(start, self._tree[path])

    def cut(self, length: int) -> None:
        """Follows the target back to so many tokens."""
        end = min(self.end, length + self._head_spec.lead if length else 0)
        del self.states[max(0, len(self.states) - (self.end - end)) :]
        self.end = end
        self.occupy(min(self.fed, end - (self._head_spec.paired and bool(self.states))), 0)

    def occupy(self, start: int, count: int) -> None:
        """Clears the cache for a pass with so many tokens from `start` on."""
        if not self._head_spec.cached:
            self.fed = self.end
            return
        if self._held > start:
            self._memory.seq_rm(self.seq_id, start, -1)
        self.fed, self._held = min(self.fed, start), start + count

    def restart(self, end: int) -> None:
        self.occupy(0, 0)
        self.states, self.end, self.fed = [], end, end

    def share(self, source: "HeadKVState", length: int) -> None:
        """Shares a prefix of `source`, which is fed first so that its cells are used only once."""
        if self._head_spec.cached:
            self._feed([source])
            self._memory.seq_cp(source.seq_id, self.seq_id, 0, source.fed)
        self.states, self.end = list(source.states), source.end
        self.fed = self._held = source.fed
        self.cut(length)

    def save(self) -> bytes:
        self.occupy(self.fed, 0)
        cache = states.copy_out(self._context, self.seq_id, True) if self._head_spec.cached else b""
        header = _HEADER.pack(self.end, self.fed, len(self.states))
        return b"".join([header, *(row.tobytes() for row in self.states), cache])

    def restore(self, saved: bytes) -> None:
        """Fills this empty state. If llama.cpp refuses the cache, the states still serve."""
        if saved:
            self.end, self.fed, count = _HEADER.unpack_from(saved)
            rows = np.frombuffer(saved, np.float32, count * self._width, _HEADER.size)
            self.states, self._held = list(rows.reshape(count, self._width).copy()), self.fed
            cache = saved[_HEADER.size + rows.nbytes :]
            states.copy_in(self._context, self.seq_id, cache, True, self._layout)

    def drop_shared(self, source: "HeadKVState", length: int) -> None:
        """Before `save`, this drops the cells that are saved with `source`."""
        if self._head_spec.cached:
            self._memory.seq_rm(self.seq_id, 0, self._cells_shared(source, length))

    def regain_shared(self, source: "HeadKVState", length: int) -> None:
        """Undoes `drop_shared` after `restore`."""
        if self._head_spec.cached:
            self._memory.seq_cp(source.seq_id, self.seq_id, 0, self._cells_shared(source, length))

    def _cells_shared(self, source: "HeadKVState", length: int) -> int:
        """A cell of the head may depend on the token after its own."""
        return max(0, min(length - 1, self.fed, source.fed))
