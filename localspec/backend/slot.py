"""One text in a llama.cpp context: its sequence, and going back in it."""

from collections.abc import Callable, Sequence
from typing import Any

from localspec.backend import states
from localspec.backend.cells import Cells
from localspec.backend.rpc import Links
from localspec.backend.spares import Spares
from localspec.backend.states import Snapshot, State
from localspec.passes.context import Outputs, Rows

# llama.cpp keeps a row's sequences in a hash set, which in libstdc++ starts with so many buckets.
_BUCKETS = 13


class LlamaSlot:
    """Between passes its sequence holds exactly `tokens`.

    `shared` has, for each other slot, the number of leading cells that both use. `window` is the
    length of a sliding window, or 0.
    """

    def __init__(
        self,
        context: Any,
        sequence: int,
        run: Callable[[Sequence[Rows]], list[Outputs]],
        spares: Spares,
        cuttable: bool,
        window: int,
        links: Links,
    ) -> None:
        self.sequence, self._links = sequence, links
        self.tokens: list[int] = []
        self.shared: dict[LlamaSlot, int] = {}
        self._context, self._cells = context, Cells(context)
        self._run, self._cuttable, self._window = run, cuttable, window
        self._spares = spares
        self._checkpoints: dict[int, State] = {}
        self._passing = 0
        self._tree: Sequence[int] = ()
        self._owners: list[list[int]] = []

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> Outputs:
        return self._run([Rows(self, tokens, outputs)])[0]

    def place(self, rows: Rows) -> tuple[Sequence[int], list[list[int]]]:
        """Each row's position and sequences."""
        start, count = len(self.tokens), len(rows.tokens)
        if not rows.parents:
            return range(start, start + count), [[self.sequence]] * count
        positions = [start]
        for parent in rows.parents[1:]:
            positions.append(positions[parent] + 1)
        if rows.trunk:
            tips = list(range(rows.trunk - 1, count))
        else:
            tips = sorted(set(range(count)) - set(rows.parents))
        sequences = [self.sequence, *(self._spares.lend(self.sequence, start) for _ in tips[1:])]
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
            self._cells.remove(self.sequence, start, -1)
            self._cells.copy(kept, self.sequence, start, -1)
        self._drop_branches(start)
        self.tokens += [tree[row] for row in path]
        if len(path) < len(tree) and (lost := self.truncate(len(self.tokens))):
            self.feed(lost, 0)

    def truncate(self, length: int) -> list[int]:
        self._drop_branches(length)
        held = length = min(length, len(self.tokens))
        # llama.cpp would also undo a recurrent model's older rows, from copies that may be stale.
        direct = self._cuttable or self._window or length == len(self.tokens)
        if not (direct and self._cut(length)):
            # A checkpoint restores only what cannot be cut, so the rest must still be.
            held = max((saved for saved in self._checkpoints if saved <= length), default=0)
            state = self._checkpoints.get(held, b"")
            if not (states.copy_in(self._context, self.sequence, state, False) and self._cut(held)):
                held = 0
                self._cut(0)
        lost = self.tokens[held:length]
        del self.tokens[held:]
        self._checkpoints = {n: state for n, state in self._checkpoints.items() if n <= held}
        for other, count in self.shared.items():
            other.shared[self] = self.shared[other] = min(count, held)
        return lost

    def checkpoint(self, lasting: bool) -> None:
        length = len(self.tokens)
        if self._cuttable or not length or length in self._checkpoints:
            return
        self._checkpoints.pop(self._passing, None)
        self._passing = 0 if lasting else length
        self._checkpoints[length] = states.copy_out(self._context, self.sequence, False)
        states.thin(self._checkpoints)

    def reach(self, text: Sequence[int]) -> int:
        """How much of `text` need not be read again."""
        return states.reach(self.tokens, self._checkpoints, text, self._cuttable)

    def share(self, source: "LlamaSlot", length: int) -> None:
        """Makes this empty slot hold the start of another's text, in the same cells."""
        self._cells.copy(source.sequence, self.sequence, 0, length)
        self.tokens = source.tokens[:length]
        for other, count in (source.shared | {source: length}).items():
            if other is not self:
                other.shared[self] = self.shared[other] = min(count, length)

    def save(self) -> Snapshot:
        state = states.copy_out(self._context, self.sequence, True)
        state = b"" if self._links.loss else state
        return Snapshot(list(self.tokens), state, dict(self._checkpoints))

    def restore(self, snapshot: Snapshot) -> None:
        """Fills this empty slot, or leaves it empty if llama.cpp refuses the state."""
        if states.copy_in(self._context, self.sequence, snapshot.state, True):
            self.tokens, self._checkpoints = list(snapshot.tokens), dict(snapshot.checkpoints)
        self._passing = 0
        self.truncate(len(self.tokens))

    def _drop_branches(self, length: int) -> None:
        if length < len(self.tokens) or (self._owners and len(self._owners[0]) > 1):
            self._spares.cut(self.sequence, length)
        self._owners = []

    def _cut(self, length: int) -> bool:
        """Whether the memory now holds just what the next token needs of the first `length`."""
        if not self._cells.remove(self.sequence, length, -1):
            return False
        if self._cells.last(self.sequence) != length - 1:
            return False
        # llama.cpp reuses the cells that have left a window, for any text.
        oldest = self._window and self._cells.first(self.sequence)
        return oldest <= max(0, length + 1 - self._window)
