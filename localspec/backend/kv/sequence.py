"""One text in a llama.cpp context: its sequence, and going back in it."""

from collections.abc import Callable, Sequence
from typing import Any

from localspec.backend.image_chunks import UNPLACED, ImageChunk
from localspec.backend.interface import Outputs, SeqBatch
from localspec.backend.kv import states
from localspec.backend.kv.branches import BranchSeqPool
from localspec.backend.kv.head_state import HeadKVState
from localspec.backend.kv.memory import KVMemory
from localspec.backend.kv.state_layout import StateLayout
from localspec.backend.kv.states import SeqState, State
from localspec.backend.rpc.client import RpcConnections

# llama.cpp keeps a row's sequences in a hash set, which in libstdc++ starts with so many buckets.
_BUCKETS = 13


class LlamaSequence:
    """Between passes its sequence holds exactly `tokens`.

    `shared` has, for each other slot, the number of leading cells that both use. `window` is the
    length of a sliding window, or 0. `head_state` is what a head has of the text.
    """

    def __init__(
        self,
        context: Any,
        sequence: int,
        run: Callable[[Sequence[SeqBatch]], list[Outputs]],
        branch_pool: BranchSeqPool,
        can_seq_rm: bool,
        window: int,
        connections: RpcConnections,
        layout: StateLayout,
    ) -> None:
        self.sequence, self._connections, self._layout = sequence, connections, layout
        self.tokens: list[int] = []
        self.shared: dict[LlamaSequence, int] = {}
        self.head_state: HeadKVState | None = None
        self._context, self._cells = context, KVMemory(context)
        self._run, self._can_seq_rm, self._window = run, can_seq_rm, window
        self._branch_pool = branch_pool
        self._checkpoints: dict[int, State] = {}
        self._passing = self._unplaced = 0
        self._tree: Sequence[int] = ()
        self._owners: list[list[int]] = []

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> Outputs:
        return self._run([SeqBatch(self, tokens, outputs)])[0]

    def see(self, cells: Sequence[int]) -> None:
        """Appends one tile of an image, in passes of its own."""
        tile = cells[0]
        assert isinstance(tile, ImageChunk)
        tile.read(self._context, self.sequence, self._position(len(self.tokens)))
        self.tokens += cells
        self._unplaced += cells.count(UNPLACED)

    def place(self, rows: SeqBatch) -> tuple[Sequence[int], list[list[int]]]:
        """Each row's position and sequences."""
        start, count = self._position(len(self.tokens)), len(rows.tokens)
        if not rows.parents:
            return range(start, start + count), [[self.sequence]] * count
        positions = [start]
        for parent in rows.parents[1:]:
            positions.append(positions[parent] + 1)
        if rows.trunk:
            tips = list(range(rows.trunk - 1, count))
        else:
            tips = sorted(set(range(count)) - set(rows.parents))
        sequences = [
            self.sequence,
            *(self._branch_pool.lend(self.sequence, start) for _ in tips[1:]),
        ]
        # Each tip has a sequence, and a row belongs to those of all the tips below it.
        self._tree, self._owners = rows.tokens, [[] for _ in range(count)]
        for row, sequence in zip(tips[::-1], sequences[::-1], strict=True):
            while row >= 0:
                self._owners[row].append(sequence)
                row = rows.parents[row]
        # With samplers, a graph is reused only if each row has the same first sequence as before.
        # That is the one named last, provided that any others of its bucket come just before it.
        alike = {each for each in sequences if (each - self.sequence) % _BUCKETS == 0}
        for owners in self._owners[: rows.trunk] if len(alike) > 1 else ():
            owners.sort(key=alike.__contains__)
        return positions, self._owners

    def keep(self, path: Sequence[int]) -> None:
        start, tree = len(self.tokens), self._tree
        if (kept := self._owners[path[-1]][-1]) != self.sequence:
            self._cells.remove(self.sequence, self._position(start), -1)
            self._cells.copy(kept, self.sequence, self._position(start), -1)
        self._drop_branches(start)
        self.tokens += [tree[row] for row in path]
        if self.head_state:
            self.head_state.keep(start, path)
        if len(path) < len(tree) and (lost := self.truncate(len(self.tokens))):
            self.feed(lost, 0)

    def truncate(self, length: int) -> list[int]:
        self._drop_branches(length)
        held = length = min(length, len(self.tokens))
        # llama.cpp would also undo a recurrent model's older rows, from copies that may be stale.
        direct = self._can_seq_rm or self._window or length == len(self.tokens)
        if not (direct and self._cut(length)):
            # A checkpoint restores only what cannot be cut, so the rest must still be.
            held = max((saved for saved in self._checkpoints if saved <= length), default=0)
            state = self._checkpoints.get(held, b"")
            if not (self._copy_in(state, whole=False) and self._cut(held)):
                held = 0
                self._cut(0)
        lost = self.tokens[held:length]
        self._unplaced = held - self._position(held)
        del self.tokens[held:]
        if self.head_state:
            self.head_state.cut(held)
        self._checkpoints = {n: state for n, state in self._checkpoints.items() if n <= held}
        for other, count in self.shared.items():
            other.shared[self] = self.shared[other] = min(count, held)
        return lost

    def checkpoint(self, lasting: bool) -> None:
        length = len(self.tokens)
        if self._can_seq_rm or not length or length in self._checkpoints:
            return
        self._checkpoints.pop(self._passing, None)
        self._passing = 0 if lasting else length
        self._checkpoints[length] = states.copy_out(self._context, self.sequence, False)
        states.thin(self._checkpoints)

    def reach(self, text: Sequence[int]) -> int:
        """How much of `text` need not be read again."""
        return states.reach(self.tokens, self._checkpoints, text, self._can_seq_rm)

    def share(self, source: "LlamaSequence", length: int) -> None:
        """Makes this empty slot hold the start of another's text, in the same cells."""
        self._cells.copy(source.sequence, self.sequence, 0, source._position(length))
        self.tokens, self._unplaced = source.tokens[:length], length - source._position(length)
        if self.head_state and source.head_state:
            self.head_state.share(source.head_state, length)
        self._note_sharing(source, length)

    def save(self) -> SeqState:
        state = states.copy_out(self._context, self.sequence, True)
        head_state = self.head_state.save() if self.head_state else b""
        state = b"" if self._connections.loss else state
        return SeqState(list(self.tokens), state, dict(self._checkpoints), head_state)

    def save_tail(self, source: "LlamaSequence", length: int) -> SeqState:
        """Leaves out the first cells, which it shares with `source`. The slot is spoilt by that."""
        self._cells.remove(self.sequence, 0, self._position(length))
        if self.head_state and source.head_state:
            self.head_state.drop_shared(source.head_state, length)
        return self.save()

    def restore(
        self, snapshot: SeqState, source: "LlamaSequence | None" = None, length: int = 0
    ) -> None:
        """Fills this empty slot, or leaves it empty if llama.cpp refuses the state.

        A snapshot from `save_tail` needs its `source` and `length` again.
        """
        if self._copy_in(snapshot.state, whole=True):
            self.tokens, self._checkpoints = list(snapshot.tokens), dict(snapshot.checkpoints)
            self._unplaced = self.tokens.count(UNPLACED)
            if self.head_state:
                self.head_state.restore(snapshot.head_state)
            if source:
                self._cells.copy(source.sequence, self.sequence, 0, self._position(length))
                if self.head_state and source.head_state:
                    self.head_state.regain_shared(source.head_state, length)
                self._note_sharing(source, length)
        self._passing = 0
        self.truncate(len(self.tokens))

    def _copy_in(self, state: State, whole: bool) -> bool:
        return states.copy_in(self._context, self.sequence, state, whole, self._layout)

    def _note_sharing(self, source: "LlamaSequence", length: int) -> None:
        for other, count in (source.shared | {source: length}).items():
            if other is not self:
                other.shared[self] = self.shared[other] = min(count, length)

    def _position(self, length: int) -> int:
        """Of the token that follows the first `length`. Only an image makes the two differ."""
        return length - (self._unplaced and self._unplaced - self.tokens[length:].count(UNPLACED))

    def _drop_branches(self, length: int) -> None:
        if length < len(self.tokens) or (self._owners and len(self._owners[0]) > 1):
            self._branch_pool.cut(self.sequence, self._position(length))
        self._owners = []

    def _cut(self, length: int) -> bool:
        """Whether the memory now holds just what the next token needs of the first `length`."""
        end = self._position(length)
        if not self._cells.remove(self.sequence, end, -1):
            return False
        # Under M-RoPE all the cells of a tile count as lying at its start.
        last = self._cells.last(self.sequence)
        if last != end - 1 and not (length and self.tokens[length - 1] < 0 <= last):
            return False
        # llama.cpp reuses the cells that have left a window, for any text.
        oldest = self._window and self._cells.first(self.sequence)
        return oldest <= max(0, end + 1 - self._window)
