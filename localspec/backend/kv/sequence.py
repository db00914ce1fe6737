"""One sequence in a llama.cpp context: extending it, cutting it, sharing it and saving it."""

from collections.abc import Callable, Sequence
from typing import Any

from localspec.backend.image_chunks import UNPLACED, ImageChunk
from localspec.backend.interface import Outputs, SeqBatch, shared_length
from localspec.backend.kv import states
from localspec.backend.kv.batch import Batch
from localspec.backend.kv.branches import BranchSeqPool
from localspec.backend.kv.head_state import HeadKVState
from localspec.backend.kv.memory import KVMemory
from localspec.backend.kv.state_layout import StateLayout
from localspec.backend.kv.states import SeqState, State
from localspec.backend.rpc.client import RpcConnections


class LlamaSequence:
    """The `KVSequence` of a real model. Between passes the KV cache holds exactly its `tokens`.

    `shared` has, for each other sequence, the number of leading cells that both use. `window` is
    the length of a sliding window, or 0. `head_state` is a draft head's state for the sequence.
    """

    num_to_recompute = 0

    def __init__(
        self,
        context: Any,
        seq_id: int,
        run: Callable[[Sequence[SeqBatch]], list[Outputs]],
        branch_pool: BranchSeqPool,
        can_seq_rm: bool,
        window: int,
        connections: RpcConnections,
        layout: StateLayout,
    ) -> None:
        self.seq_id, self._connections, self._layout = seq_id, connections, layout
        self.tokens: list[int] = []
        self.shared: dict[LlamaSequence, int] = {}
        self.head_state: HeadKVState | None = None
        self._context, self._memory = context, KVMemory(context)
        self._run, self._can_seq_rm, self._window = run, can_seq_rm, window
        self._branch_pool = branch_pool
        self._checkpoints: dict[int, State] = {}
        self._temporary_checkpoint = self._unplaced = 0
        self._tree: Sequence[int] = ()
        self._owners: Sequence[int] = ()
        self._has_branches = False

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> Outputs:
        return self._run([SeqBatch(self, tokens, outputs)])[0]

    def prefill_image(self, cells: Sequence[int]) -> None:
        """Appends one chunk of an image, in passes of its own."""
        chunk = cells[0]
        assert isinstance(chunk, ImageChunk)
        chunk.prefill(self._context, self.seq_id, self._position(len(self.tokens)))
        self.tokens += cells
        self._unplaced += cells.count(UNPLACED)

    def add_to(self, batch: Batch, part: SeqBatch) -> None:
        """Puts tokens that follow this sequence into a batch."""
        position = len(self.tokens) - self._unplaced
        if part.parents:
            self._tree, self._has_branches = part.tokens, True
            self._owners = batch.add_tree(part, self.seq_id, position, self._branch_pool)
        else:
            batch.add(part.tokens, self.seq_id, position, part.outputs)

    def keep(self, path: Sequence[int]) -> None:
        start, tree = len(self.tokens), self._tree
        if (kept := self._owners[path[-1]]) != self.seq_id:
            self._memory.seq_rm(self.seq_id, self._position(start), -1)
            self._memory.seq_cp(kept, self.seq_id, self._position(start), -1)
        self._drop_branches(start)
        self._append_path(path)
        if len(path) < len(tree) and (lost := self.truncate(len(self.tokens))):
            self.feed(lost, 0)

    def catch_up(self) -> None:
        """Runs the tokens that are to be recomputed, in a pass of their own."""

    def truncate(self, length: int) -> list[int]:
        self._drop_branches(length)
        held = length = min(length, len(self.tokens))
        # `llama_memory_seq_rm` would undo a recurrent model's older tokens from stale copies.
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
        if self._checkpoints:
            self._checkpoints = {n: state for n, state in self._checkpoints.items() if n <= held}
        for other, count in self.shared.items():
            if count > held:
                other.shared[self] = self.shared[other] = held
        return lost

    def checkpoint(self, lasting: bool, resume_points: Sequence[int] = ()) -> None:
        length = len(self.tokens)
        if self._can_seq_rm or not length or length in self._checkpoints:
            return
        self._checkpoints.pop(self._temporary_checkpoint, None)
        self._temporary_checkpoint = 0 if lasting else length
        states.make_room(self._checkpoints, [point for point in resume_points if point < length])
        self._checkpoints[length] = self._copy_out(whole=False)

    def num_cached_tokens(self, tokens: Sequence[int]) -> int:
        """The length of the longest prefix of `tokens` that this sequence can be cut to."""
        shared = shared_length(self.tokens, tokens)
        if self.head_state and self.head_state.looks_ahead and 0 < shared < len(self.tokens):
            # The head cached the last shared token's hidden state together with the token after it.
            # That token now differs, and only the target can compute the state again.
            shared -= 1 if self.tokens[shared - 1] >= 0 else 0
        return states.resume_length(shared, len(self.tokens), self._checkpoints, self._can_seq_rm)

    def share(self, source: "LlamaSequence", length: int) -> None:
        """Makes this empty sequence hold a prefix of another, in the same cells."""
        self._memory.seq_cp(source.seq_id, self.seq_id, 0, source._position(length))
        self.tokens, self._unplaced = source.tokens[:length], length - source._position(length)
        if self.head_state and source.head_state:
            self.head_state.share(source.head_state, length)
        self._note_sharing(source, length)

    def save(self) -> SeqState:
        state = self._copy_out(whole=True)
        head_state = self.head_state.save() if self.head_state else b""
        state = b"" if self._connections.loss else state
        return SeqState(list(self.tokens), state, dict(self._checkpoints), head_state)

    def save_tail(self, source: "LlamaSequence", length: int) -> SeqState:
        """Saves all but the first cells, which it shares with `source`, and is spoilt by it."""
        self._memory.seq_rm(self.seq_id, 0, self._position(length))
        if self.head_state and source.head_state:
            self.head_state.drop_shared(source.head_state, length)
        return self.save()

    def restore(
        self, saved: SeqState, source: "LlamaSequence | None" = None, length: int = 0
    ) -> None:
        """Fills this empty sequence, or leaves it empty if llama.cpp refuses the state.

        A state from `save_tail` needs its `source` and `length` again.
        """
        if self._copy_in(saved.state, whole=True):
            self.tokens, self._checkpoints = list(saved.tokens), dict(saved.checkpoints)
            self._unplaced = self.tokens.count(UNPLACED)
            if self.head_state:
                self.head_state.restore(saved.head_state)
            if source:
                self._memory.seq_cp(source.seq_id, self.seq_id, 0, self._position(length))
                if self.head_state and source.head_state:
                    self.head_state.regain_shared(source.head_state, length)
                self._note_sharing(source, length)
        self._temporary_checkpoint = 0
        self.truncate(len(self.tokens))

    def _append_path(self, path: Sequence[int]) -> None:
        start = len(self.tokens)
        self.tokens += [self._tree[index] for index in path]
        if self.head_state:
            self.head_state.keep(start, path)

    def _copy_out(self, whole: bool) -> State:
        return states.copy_out(self._context, self.seq_id, whole)

    def _copy_in(self, state: State, whole: bool) -> bool:
        return states.copy_in(self._context, self.seq_id, state, whole, self._layout)

    def _note_sharing(self, source: "LlamaSequence", length: int) -> None:
        for other, count in (source.shared | {source: length}).items():
            if other is not self:
                other.shared[self] = self.shared[other] = min(count, length)

    def _position(self, length: int) -> int:
        """The position of the token after the first `length`. Only images make the two differ."""
        if not self._unplaced:
            return length
        return length - self._unplaced + self.tokens[length:].count(UNPLACED)

    def _drop_branches(self, length: int) -> None:
        if self._branch_pool.count and (self._has_branches or length < len(self.tokens)):
            self._branch_pool.cut(self.seq_id, self._position(length))
        self._has_branches = False

    def _remove_from(self, position: int) -> bool:
        return bool(self._memory.seq_rm(self.seq_id, position, -1))

    def _cut(self, length: int) -> bool:
        """Removes all but `length` tokens, and says whether the next token has what it needs."""
        end = self._position(length)
        if not self._remove_from(end):
            return False
        # Under M-RoPE all the cells of an image chunk count as lying at its start.
        last = self._memory.seq_pos_max(self.seq_id)
        if last != end - 1 and not (length and self.tokens[length - 1] < 0 <= last):
            return False
        # llama.cpp reuses the cells that have left a window, for any sequence.
        if not self._window:
            return True
        return bool(self._memory.seq_pos_min(self.seq_id) <= max(0, end + 1 - self._window))
