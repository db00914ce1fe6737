"""A `llama_batch`, whose arrays are allocated once."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.interface import MAX_OUTPUTS, SeqBatch
from localspec.backend.kv.branches import BranchSeqPool
from localspec.backend.step.functions import functions, int32s

# Under M-RoPE, `llama_decode` reads so many positions for an input that has no token.
_SECTIONS = 4


class _BatchPart(Protocol):
    @property
    def outputs(self) -> int: ...

    def __len__(self) -> int: ...


Part = TypeVar("Part", bound=_BatchPart)


def grouped(parts: Sequence[Part], capacity: int) -> Iterator[list[Part]]:
    """Gives as many parts at a time as one batch holds. A part that is too long comes alone."""
    group, tokens, outputs = list[Part](), 0, 0
    for part in parts:
        if group and (tokens + len(part) > capacity or outputs + part.outputs > MAX_OUTPUTS):
            yield group
            group, tokens, outputs = [], 0, 0
        group.append(part)
        tokens, outputs = tokens + len(part), outputs + part.outputs
    if group:
        yield group


def grouped_by_length(parts: Sequence[SeqBatch], capacity: int) -> Iterator[list[SeqBatch]]:
    """The same for a recurrent model, whose pass llama.cpp would split where lengths differ.

    Trees come last, since only the last pass can be undone: another may move the states.
    """
    alike = defaultdict[tuple[bool, int], list[SeqBatch]](list)
    for part in parts:
        alike[bool(part.parents), part.sequence.num_to_recompute + len(part)].append(part)
    for (_, length), group in sorted(alike.items()):
        count = max(1, capacity // max(1, length))
        for start in range(0, len(group), count):
            yield from grouped(group[start : start + count], capacity)


class Batch:
    """A batch of up to `capacity` tokens, each of which may be in `n_seq_max` sequences."""

    def __init__(self, capacity: int, n_seq_max: int) -> None:
        self._tokens = (llama_cpp.llama_token * capacity)()
        self._positions: Any = (llama_cpp.llama_pos * (_SECTIONS * capacity))()
        seq_ids: list[Any] = [(llama_cpp.llama_seq_id * n_seq_max)() for _ in range(capacity)]
        self.native: Any = llama_cpp.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=(ctypes.c_int32 * capacity)(),
            seq_id=(ctypes.POINTER(llama_cpp.llama_seq_id) * capacity)(*seq_ids),
            logits=(ctypes.c_int8 * capacity)(),
        )
        self._address, self._functions = ctypes.addressof(self.native), functions()
        self._capacity = capacity

    def clear(self) -> None:
        self.native.n_tokens = 0

    def add(
        self, tokens: Sequence[int], seq_id: int, position: int, outputs: int, step: int = 1
    ) -> None:
        """Adds tokens that are `step` positions apart, with logits for the last `outputs`."""
        assert self.native.n_tokens + len(tokens) <= self._capacity
        self._functions.add_tokens(
            self._address, int32s(tokens), len(tokens), seq_id, position, step, outputs
        )

    def add_tree(
        self, tree: SeqBatch, seq_id: int, position: int, pool: BranchSeqPool
    ) -> Sequence[int]:
        """Gives a sequence id that holds each token, which is `seq_id` for all that it can be."""
        count = len(tree.tokens)
        assert self.native.n_tokens + count <= self._capacity
        owners: Any = (ctypes.c_int32 * count)()
        arrays = int32s(tree.tokens), int32s(tree.parents)
        fitted = self._functions.add_tree(
            self._address,
            pool.address,
            *arrays,
            count,
            tree.main_chain_len,
            seq_id,
            position,
            owners,
        )
        assert fitted, "A pass has more branches than its context."
        return list(owners[:])


class StateBatch(Batch):
    """A head's batch, in which every input has a token, or a hidden state, or both."""

    def __init__(self, capacity: int, width: int) -> None:
        super().__init__(capacity, 1)
        self._states = np.empty((capacity, width), np.float32)
        self._pointer = ctypes.cast(self._states.ctypes.data, ctypes.POINTER(ctypes.c_float))

    def put(
        self,
        tokens: Sequence[int],
        states: Sequence[NDArray[np.float32]],
        seq_id: int,
        position: int,
        outputs: int,
        step: int = 1,
    ) -> None:
        for index, state in enumerate(states, self.native.n_tokens):
            self._states[index] = state
        self.native.token = self._tokens if tokens else None
        self.native.embd = self._pointer if states else None
        # The cells of an image have negative ids.
        ids = [max(0, token) for token in tokens] or [0] * len(states)
        self.add(ids, seq_id, position, outputs, step)

    def sealed(self) -> "StateBatch":
        """Adds the further positions that M-RoPE needs, once all inputs are in."""
        if not self.native.token:
            count = self.native.n_tokens
            self._positions[count : _SECTIONS * count] = self._positions[:count] * 2 + [0] * count
        return self
