"""The signatures of the functions in `csrc/step/`, and of those of a hybrid's kernels."""

import array
import ctypes
import functools
from collections.abc import Iterable
from ctypes import c_bool, c_double, c_int32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

from localspec.backend.kernels import library

_POINTER, _INT, _COUNTER = c_void_p, c_int32, c_uint64
# The address of a row of logits, its size, and whether its ids follow it.
_ROW = _POINTER, _INT, c_bool
# Each function's result, and then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "top_k": (_INT, *_ROW, _INT, _POINTER, _POINTER),
    "best_logits": (None, *_ROW, _INT, _INT, _POINTER),
    "draft_probs": (None, _POINTER, _COUNTER, c_double, c_double, c_double, _POINTER),
    "uniform": (c_double, _COUNTER),
    "draw": (_INT, _POINTER, _POINTER, _INT, _COUNTER, c_double),
    "walk_tree": (_INT, _POINTER, _COUNTER, *_ROW, _POINTER, _POINTER, _INT, _POINTER, _POINTER),
    "add_tokens": (None, _POINTER, _POINTER, _INT, _INT, _INT, _INT, _INT),
    "add_tree": (c_bool, _POINTER, _POINTER, _POINTER, _POINTER, _INT, _INT, _INT, _INT, _POINTER),
    "cut_branches": (None, _POINTER, _INT, _INT),
    "is_set": (c_bool, _POINTER),
    "ngram_new": (_POINTER,),
    "ngram_free": (None, _POINTER),
    "ngram_extend": (None, _POINTER, _POINTER, _INT),
    "ngram_find": (_INT, _POINTER, _POINTER, _INT, _POINTER, _INT),
    "hybrid_new": (_POINTER,),
    "hybrid_free": (None, _POINTER),
    "hybrid_start": (c_bool, _POINTER),
    "hybrid_begin_trees": (None, _POINTER, _POINTER, _INT, _INT),
    "hybrid_end_trees": (None, _POINTER),
    "hybrid_keep": (c_bool, _POINTER, _INT, _POINTER, _INT),
    "hybrid_flush": (None, _POINTER),
}


@functools.cache
def functions() -> SimpleNamespace:
    """The functions keep the GIL, as they are brief and a busy thread would hold it for 5 ms."""
    bound = {
        name: ctypes.PYFUNCTYPE(*signature)((f"localspec_{name}", library.load()))
        for name, signature in _SIGNATURES.items()
    }
    return SimpleNamespace(**bound)


def int32s(values: Iterable[int]) -> bytes:
    """An array to pass to a function that only reads it."""
    return array.array("i", values).tobytes()
