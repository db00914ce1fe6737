"""What a head has of one text. It goes wherever the target's slot goes, in the same sequence.

The target cannot give back the states of tokens that it has cached. So a trail takes them from
every pass, whether or not the head is drafting, and is shared, saved and cut with its slot.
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

# States wait until there are so many, since a head reads them far more cheaply together.
_MOST_WAITING = 128
# So many stay after they are fed, to be fed again as padding or beside another token.
RECENT = 16
_HEADER = struct.Struct("<3q")


class HeadKVState:
    """Positions are the head's. `states` lead up to `end`, and its cache is right up to `fed`.

    A text that comes without states, such as an image, makes the head start afresh after it.
    """

    def __init__(
        self,
        context: Any,
        sequence: int,
        head_spec: HeadSpec,
        width: int,
        feed: Callable[[Sequence["HeadKVState"]], None],
        layout: StateLayout,
    ) -> None:
        self._layout = layout
        self.sequence, self._head_spec, self._width = sequence, head_spec, width
        self._context, self._cells, self._feed = context, KVMemory(context), feed
        self.states: list[States] = []
        self.end = self.fed = self._held = 0
        self._tree = np.empty((0, width), np.float32)

    def covers(self, length: int) -> bool:
        """Whether it has the last state of a text of this length."""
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

    def offer(self, tree: States) -> None:
        self._tree = tree

    def keep(self, start: int, path: Sequence[int]) -> None:
        """Takes these rows of the tree that was last offered."""
        self.add(start, self._tree[path])

    def cut(self, length: int) -> None:
        """Follows the target back to so many tokens.

        A last state that is no longer at hand stays in the cache beside the token that used to
        follow it. That is one row among many, and no draft starts from it.
        """
        end = min(self.end, length + self._head_spec.lead if length else 0)
        del self.states[max(0, len(self.states) - (self.end - end)) :]
        self.end = end
        self.occupy(min(self.fed, end - (self._head_spec.paired and bool(self.states))), 0)

    def occupy(self, start: int, count: int) -> None:
        """Makes way for a pass with so many rows from `start` on."""
        if not self._head_spec.cached:
            self.fed = self.end
            return
        if self._held > start:
            self._cells.remove(self.sequence, start, -1)
        self.fed, self._held = min(self.fed, start), start + count

    def restart(self, end: int) -> None:
        self.occupy(0, 0)
        self.states, self.end, self.fed = [], end, end

    def share(self, source: "HeadKVState", length: int) -> None:
        """Fed first, the common part takes the head's cells only once, as it does the target's."""
        if self._head_spec.cached:
            self._feed([source])
            self._cells.copy(source.sequence, self.sequence, 0, source.fed)
        self.states, self.end = list(source.states), source.end
        self.fed = self._held = source.fed
        self.cut(length)

    def save(self) -> bytes:
        self.occupy(self.fed, 0)
        cache = (
            states.copy_out(self._context, self.sequence, True) if self._head_spec.cached else b""
        )
        header = _HEADER.pack(self.end, self.fed, len(self.states))
        return b"".join([header, *(row.tobytes() for row in self.states), cache])

    def restore(self, saved: bytes) -> None:
        """Fills this empty trail. If llama.cpp refuses the cache, the states still serve."""
        if saved:
            self.end, self.fed, count = _HEADER.unpack_from(saved)
            rows = np.frombuffer(saved, np.float32, count * self._width, _HEADER.size)
            self.states, self._held = list(rows.reshape(count, self._width).copy()), self.fed
            cache = saved[_HEADER.size + rows.nbytes :]
            states.copy_in(self._context, self.sequence, cache, True, self._layout)

    def drop_shared(self, source: "HeadKVState", length: int) -> None:
        """Before `save`, for a text whose first `length` tokens are saved with `source`."""
        if self._head_spec.cached:
            self._cells.remove(self.sequence, 0, self._rows_shared(source, length))

    def regain_shared(self, source: "HeadKVState", length: int) -> None:
        """Undoes `drop_shared` after `restore`."""
        if self._head_spec.cached:
            self._cells.copy(source.sequence, self.sequence, 0, self._rows_shared(source, length))

    def _rows_shared(self, source: "HeadKVState", length: int) -> int:
        """A row of the head may depend on the token after its own."""
        return max(0, min(length - 1, self.fed, source.fed))
