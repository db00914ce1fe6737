"""llama.cpp's `llama_memory_seq_*` functions, bound to one context."""

from ctypes import c_bool, c_int32, c_void_p
from functools import partial
from typing import Any

from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.ffi.native import bind_holding_gil


class KVMemory:
    """A context's KV cache. A range of positions has a start, and an end that is -1 for all."""

    def __init__(self, context: Any) -> None:
        memory = llama_cpp.llama_get_memory(context)

        def method(name: str, result: Any, numbers: int) -> Any:
            arguments = c_void_p, *[c_int32] * numbers
            return partial(bind_holding_gil(f"llama_memory_{name}", result, *arguments), memory)

        self.seq_rm = method("seq_rm", c_bool, 3)
        self.seq_cp = method("seq_cp", None, 4)
        self.seq_pos_min = method("seq_pos_min", c_int32, 1)
        self.seq_pos_max = method("seq_pos_max", c_int32, 1)
