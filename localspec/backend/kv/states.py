"""Copies of a sequence's state in main memory: whole ones, and checkpoints along the way."""

import ctypes
import itertools
import mmap
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.kv.state_layout import StateLayout

State = bytes | bytearray | mmap.mmap

# A chat needs a checkpoint before its last user's message, after it, and before its latest reply.
# A fourth serves the next chat. There are more of small ones, and no fourth of very large ones.
_LEAST_CHECKPOINTS, _USUAL_CHECKPOINTS = 3, 4
_SMALL_CHECKPOINTS_BYTES, _LARGE_CHECKPOINTS_BYTES = 200 << 20, 640 << 20


@dataclass(frozen=True, eq=False)
class SeqState:
    """A saved sequence, with its checkpoints by their lengths, and any draft head's state."""

    tokens: list[int]
    state: State
    checkpoints: Mapping[int, State]
    head_state: bytes = b""

    @property
    def size(self) -> int:
        return len(self.state) + len(self.head_state) + sum(map(len, self.checkpoints.values()))


def resume_length(shared: int, length: int, checkpoints: Iterable[int], can_seq_rm: bool) -> int:
    """How many tokens can be reused of a sequence of this length, of which `shared` match."""
    if can_seq_rm or shared == length:
        return shared
    return max((checkpoint for checkpoint in checkpoints if checkpoint <= shared), default=0)


def make_room(checkpoints: dict[int, State], resume_points: Iterable[int]) -> None:
    """Drops checkpoints until one more is allowed.

    Those that follow most closely on another go first, then the latest, and then the one before
    each of the `resume_points`, from the last of those to the first.
    """
    size = max(map(len, checkpoints.values()), default=0)
    usual = min(_USUAL_CHECKPOINTS, _LARGE_CHECKPOINTS_BYTES // max(1, size))
    most = max(_LEAST_CHECKPOINTS, usual, _SMALL_CHECKPOINTS_BYTES // max(1, size))
    if len(checkpoints) < most:
        return
    needed = [max((n for n in checkpoints if n <= point), default=0) for point in resume_points]
    kept = [n for n in dict.fromkeys([*needed, max(checkpoints)]) if n][: most - 1]
    while len(checkpoints) >= most:
        pairs = itertools.pairwise([0, *sorted(checkpoints)])
        _, closest = min((later - earlier, later) for earlier, later in pairs if later not in kept)
        del checkpoints[closest]


def copy_out(context: Any, seq_id: int, whole: bool) -> State:
    """Saves a `whole` sequence, or only its recurrent state or window. Empty on failure."""
    flags = _flags(whole)
    try:
        size = llama_cpp.llama_state_seq_get_size_ext(context, seq_id, flags)
        state = _pages(size) if whole and size else bytearray(size)
    except (MemoryError, OSError):
        return b""
    done = llama_cpp.llama_state_seq_get_data_ext(
        context, _address(state), len(state), seq_id, flags
    )
    return state if done else b""


def copy_in(context: Any, seq_id: int, state: State, whole: bool, layout: StateLayout) -> bool:
    """A state that was saved before the context grew may have to be converted to its `layout`."""
    return _set(context, seq_id, state, whole) or _set(
        context, seq_id, layout.convert(state, whole), whole
    )


def _set(context: Any, seq_id: int, state: State, whole: bool) -> bool:
    return bool(state) and bool(
        llama_cpp.llama_state_seq_set_data_ext(
            context, _address(state), len(state), seq_id, _flags(whole)
        )
    )


def _pages(size: int) -> mmap.mmap:
    """Memory that goes back to the system when it is freed.

    Saved sequences come and go in all sizes, and would leave ever more holes in malloc's arenas.
    """
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def _flags(whole: bool) -> int:
    return 0 if whole else int(llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)


def _address(state: State) -> Any:
    """The caller keeps the state alive. `data_as` would tie it into a cycle, to be freed late."""
    return ctypes.cast(np.frombuffer(state, np.uint8).ctypes.data, ctypes.POINTER(ctypes.c_uint8))
