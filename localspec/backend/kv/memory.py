"""Which sequences the cells of a context's cache belong to."""

from ctypes import c_bool, c_int32, c_void_p
from functools import partial
from typing import Any

from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.ffi.native import bind_holding_gil


class KVMemory:
    """A range of positions has a start, and an end that is -1 for all the rest."""

    def __init__(self, context: Any) -> None:
        memory = llama_cpp.llama_get_memory(context)

        def method(name: str, result: Any, numbers: int) -> Any:
            return partial(
                bind_holding_gil(f"llama_memory_{name}", result, c_void_p, *[c_int32] * numbers),
                memory,
            )

        self.remove = method("seq_rm", c_bool, 3)
        self.copy = method("seq_cp", None, 4)
        self.first = method("seq_pos_min", c_int32, 1)
        self.last = method("seq_pos_max", c_int32, 1)
