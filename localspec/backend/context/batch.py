"""The arrays that `llama_decode` reads, allocated once."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.interface import MAX_ROWS

# A row without a token has so many positions, for M-RoPE.
_SECTIONS = 4


class _Part(Protocol):
    @property
    def outputs(self) -> int: ...

    def __len__(self) -> int: ...


Part = TypeVar("Part", bound=_Part)


def grouped(parts: Sequence[Part], most: int) -> Iterator[list[Part]]:
    """As many parts at a time as a batch of `most` rows holds. One that is longer comes alone."""
    group, rows, outputs = list[Part](), 0, 0
    for part in parts:
        if group and (rows + len(part) > most or outputs + part.outputs > MAX_ROWS):
            yield group
            group, rows, outputs = [], 0, 0
        group.append(part)
        rows, outputs = rows + len(part), outputs + part.outputs
    if group:
        yield group


class Batch:
    def __init__(self, rows: int, sequences: int) -> None:
        self._tokens: Any = (llama_cpp.llama_token * rows)()
        self._positions: Any = (llama_cpp.llama_pos * (_SECTIONS * rows))()
        self._counts = (ctypes.c_int32 * rows)()
        self._outputs: Any = (ctypes.c_int8 * rows)()
        self._owners: list[Any] = [(llama_cpp.llama_seq_id * sequences)() for _ in range(rows)]
        self._owner_pointers = (ctypes.POINTER(llama_cpp.llama_seq_id) * rows)(*self._owners)
        self.native: Any = llama_cpp.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=self._counts,
            seq_id=self._owner_pointers,
            logits=self._outputs,
        )

    def clear(self) -> None:
        self.native.n_tokens = 0

    def add(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        owners: Sequence[Sequence[int]],
        outputs: int,
    ) -> None:
        """`owners` are each row's sequences. Asks for the logits of the last `outputs` rows."""
        start = self.native.n_tokens
        end = self.native.n_tokens = start + len(tokens)
        self._tokens[start:end] = tokens
        self._positions[start:end] = positions
        self._outputs[start:end] = [0] * (len(tokens) - outputs) + [1] * outputs
        self._counts[start:end] = [len(sequences) for sequences in owners]
        for row, sequences in enumerate(owners, start):
            self._owners[row][: len(sequences)] = sequences


class StateBatch(Batch):
    """For a head. The rows of a pass all have a token, or a state, or both."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, 1)
        self._states = np.empty((rows, width), np.float32)
        self._pointer = ctypes.cast(self._states.ctypes.data, ctypes.POINTER(ctypes.c_float))

    def put(
        self,
        tokens: Sequence[int],
        states: Sequence[NDArray[np.float32]],
        positions: Sequence[int],
        sequence: int,
        outputs: int,
    ) -> None:
        for row, state in enumerate(states, self.native.n_tokens):
            self._states[row] = state
        self.native.token = self._tokens if tokens else None
        self.native.embd = self._pointer if states else None
        # The cells of an image have negative ids.
        ids = [max(0, token) for token in tokens] or [0] * len(positions)
        self.add(ids, positions, [[sequence]] * len(ids), outputs)

    def sealed(self) -> "StateBatch":
        if not self.native.token:
            count = self.native.n_tokens
            self._positions[count : _SECTIONS * count] = self._positions[:count] * 2 + [0] * count
        return self
