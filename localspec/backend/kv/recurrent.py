"""The sequences of recurrent models that undo draft tokens without llama.cpp's snapshots.

Both use spare sequence ids. `llama_memory_seq_cp` makes its destination share the source's
recurrent state whatever the range of positions, so with an empty range it copies only that. A
shared state is copied on write.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from localspec.backend.interface import SeqBatch
from localspec.backend.kv.batch import Batch
from localspec.backend.kv.hybrid_kernels import HybridKernels
from localspec.backend.kv.sequence import LlamaSequence
from localspec.backend.kv.states import SeqState, State


class ReplaySequence(LlamaSequence):
    """A sequence on our kernels, where a tree changes the state only once its path is accepted.

    llama.cpp takes the tree for a chain, and so believes the state to be at that chain's end. That
    does no harm, as `llama_decode` checks a batch against the attention layers' last position.
    """

    def __init__(self, kernels: HybridKernels, spare_ids: Sequence[int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._kernels, self._spare_ids = kernels, spare_ids
        # Whether the state has seen all the tokens that the attention layers hold.
        self._state_follows = True

    def prefill_image(self, cells: Sequence[int]) -> None:
        self._state_follows = True
        super().prefill_image(cells)

    def add_to(self, batch: Batch, part: SeqBatch) -> None:
        self._state_follows = not part.parents
        self._tree = part.tokens
        batch.add(part.tokens, self.seq_id, self._position(len(self.tokens)), part.outputs)

    def keep(self, path: Sequence[int]) -> None:
        self._kernels.keep(self.seq_id, path)
        self._append_path(path)
        self._remove_from(self._position(len(self.tokens)))

    def _copy_out(self, whole: bool) -> State:
        self._kernels.flush()
        return super()._copy_out(whole)

    def _copy_in(self, state: State, whole: bool) -> bool:
        self._kernels.flush()
        self._state_follows = False
        return super()._copy_in(state, whole)

    def _remove_from(self, position: int) -> bool:
        memory, own = self._memory, self.seq_id
        if not position:
            return super()._remove_from(0)
        if self._state_follows:
            return bool(memory.seq_pos_max(own) < position)
        # `llama_memory_seq_rm` refuses while the sequence has a state, so that is set aside.
        holder, empty = self._spare_ids
        memory.seq_cp(own, holder, 0, 0)
        memory.seq_cp(empty, own, 0, 0)
        memory.seq_rm(own, position, -1)
        memory.seq_cp(holder, own, 0, 0)
        memory.seq_rm(holder, 0, -1)
        return True


class RecomputingSequence(LlamaSequence):
    """A sequence that goes back to the state before a pass if any draft token in it was wrong.

    The accepted tokens then stay in `tokens` but not in the KV cache, and lead the next tree.
    """

    def __init__(self, spare_id: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._spare_id, self._holds_spare = spare_id, False

    def add_to(self, batch: Batch, part: SeqBatch) -> None:
        if len(part.parents) > 1:
            assert self._memory.seq_pos_min(self._spare_id) < 0, "A step has two drafts."
            self._memory.seq_cp(self.seq_id, self._spare_id, 0, 0)
            self._holds_spare = True
        if count := self.num_to_recompute:
            assert part.parents
            batch.add(self.tokens[-count:], self.seq_id, self._position(self._num_computed), 0)
        super().add_to(batch, part)

    def keep(self, path: Sequence[int]) -> None:
        self._append_path(path)
        all_accepted = len(path) == len(self._tree)
        self.num_to_recompute = 0 if all_accepted else self.num_to_recompute + len(path)
        self._release_spare(go_back=not all_accepted)

    def truncate(self, length: int) -> list[int]:
        self._release_spare(go_back=True)
        computed = self._num_computed
        lost, self.num_to_recompute = self.tokens[computed:length], 0
        del self.tokens[computed:]
        return super().truncate(min(length, computed)) + lost

    def catch_up(self) -> None:
        if self.num_to_recompute:
            self.feed(self.truncate(len(self.tokens)), 0)

    def checkpoint(self, lasting: bool, resume_points: Sequence[int] = ()) -> None:
        self.catch_up()
        super().checkpoint(lasting, resume_points)

    def save(self) -> SeqState:
        """Leaves out the tokens that are to be recomputed, as no pass may run between steps."""
        return dataclasses.replace(super().save(), tokens=self.tokens[: self._num_computed])

    @property
    def _num_computed(self) -> int:
        return len(self.tokens) - self.num_to_recompute

    def _release_spare(self, go_back: bool) -> None:
        if not self._holds_spare:
            return
        if go_back:
            self._memory.seq_cp(self._spare_id, self.seq_id, 0, 0)
            self._remove_from(self._position(self._num_computed))
        self._memory.seq_rm(self._spare_id, 0, -1)
        self._holds_spare = False
