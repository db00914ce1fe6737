"""The pool of sequence ids that the branches of draft trees borrow."""

import ctypes
import sys
from ctypes import c_bool, c_int32, c_void_p
from typing import Any

from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.step.functions import functions


class BranchSeqPool(ctypes.Structure):
    """As in `csrc/step/batch.cpp`. Set `n_lent` to 0 before each forward pass.

    A branch shares the cells of its sequence's prefix. `llama_memory_seq_cp` is slow on a long one,
    so with `keeps_prefix` a branch stays in those cells from pass to pass. That cannot be done with
    a sliding window, which could then never free a cell.
    """

    _fields_ = (
        *((name, c_void_p) for name in ("memory", "seq_rm", "seq_cp")),
        *((name, c_int32) for name in ("first", "count", "n_lent")),
        *((name, c_int32 * 16) for name in ("source", "shared")),
        *((name, c_bool) for name in ("keeps_prefix", "microsoft_stl")),
    )

    def __init__(self, context: Any, seq_ids: range, keeps_prefix: bool) -> None:
        super().__init__(
            memory=llama_cpp.llama_get_memory(context),
            seq_rm=native.address("llama_memory_seq_rm"),
            seq_cp=native.address("llama_memory_seq_cp"),
            first=seq_ids.start,
            count=len(seq_ids),
            source=(-1,) * 16,
            keeps_prefix=keeps_prefix,
            microsoft_stl=sys.platform == "win32",
        )
        self.address = ctypes.addressof(self)

    def cut(self, source: int, length: int) -> None:
        """Removes from this sequence's branches their draft tokens, and all beyond `length`."""
        functions().cut_branches(self.address, source, length)
