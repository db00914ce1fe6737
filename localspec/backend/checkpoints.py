"""Saved states of a recurrent or hybrid model, whose memory cannot be cut at any position."""

import ctypes
from typing import Any

import llama_cpp

_KEPT = 4
_RECURRENT_PART = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Checkpoints:
    """Keeps the last few lasting states, such as the ends of prompts, and one passing one."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._states: dict[int, ctypes.Array[ctypes.c_uint8]] = {}
        self._passing: int | None = None

    def save(self, length: int, lasting: bool) -> None:
        if length in self._states or not length:
            return
        if self._passing is not None:
            self._states.pop(self._passing, None)
        self._passing = None if lasting else length
        size = llama_cpp.llama_state_seq_get_size_ext(self._context, 0, _RECURRENT_PART)
        state = (ctypes.c_uint8 * size)()
        if llama_cpp.llama_state_seq_get_data_ext(self._context, state, size, 0, _RECURRENT_PART):
            self._states[length] = state
        if len(self._states) > _KEPT:
            del self._states[min(self._states)]

    def drop_after(self, length: int) -> None:
        for later in [saved for saved in self._states if saved > length]:
            del self._states[later]

    def restore_latest(self) -> int:
        """The number of tokens that the restored state has seen; 0 if there is none."""
        if not self._states:
            return 0
        length = max(self._states)
        state = self._states[length]
        read = llama_cpp.llama_state_seq_set_data_ext(
            self._context, state, len(state), 0, _RECURRENT_PART
        )
        return length if read else 0
