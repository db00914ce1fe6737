"""The arrays that `llama_decode` reads, allocated once."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp


class Batch:
    def __init__(self, rows: int, sequences: int) -> None:
        self._tokens: Any = (llama_cpp.llama_token * rows)()
        self._positions: Any = (llama_cpp.llama_pos * rows)()
        self._counts = (ctypes.c_int32 * rows)()
        self._outputs: Any = (ctypes.c_int8 * rows)()
        self._owners: list[Any] = [(llama_cpp.llama_seq_id * sequences)() for _ in range(rows)]
        self._owner_pointers = (ctypes.POINTER(llama_cpp.llama_seq_id) * rows)(*self._owners)
        self._tagged = 0
        self._batch = llama_cpp.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=self._counts,
            seq_id=self._owner_pointers,
            logits=self._outputs,
        )

    def fill(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        outputs: int,
        owners: Sequence[Sequence[int]] = (),
    ) -> llama_cpp.llama_batch:
        """Asks for the last `outputs` rows' logits. Without `owners`, rows join sequence 0."""
        rows = self._batch.n_tokens = len(tokens)
        self._tokens[:rows] = tokens
        self._positions[:rows] = positions
        self._outputs[:rows] = [0] * (rows - outputs) + [1] * outputs
        self._counts[:rows] = [len(sequences) for sequences in owners] or [1] * rows
        for row in range(self._tagged):
            self._owners[row][0] = 0
        for row, sequences in enumerate(owners):
            self._owners[row][: len(sequences)] = sequences
        self._tagged = len(owners)
        return self._batch
