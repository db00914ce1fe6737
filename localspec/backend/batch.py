"""The arrays that `llama_decode` reads, allocated once."""

import ctypes
from collections.abc import Sequence
from typing import Any

from localspec.backend.binding import llama_cpp


class Batch:
    def __init__(self, rows: int, sequences: int) -> None:
        self._tokens: Any = (llama_cpp.llama_token * rows)()
        self._positions: Any = (llama_cpp.llama_pos * rows)()
        self._counts = (ctypes.c_int32 * rows)()
        self._outputs: Any = (ctypes.c_int8 * rows)()
        self._owners: list[Any] = [(llama_cpp.llama_seq_id * sequences)() for _ in range(rows)]
        self._owner_pointers = (ctypes.POINTER(llama_cpp.llama_seq_id) * rows)(*self._owners)
        self.native = llama_cpp.llama_batch(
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
