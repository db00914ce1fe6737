"""Finds the largest logits of a row, whether it is whole or a GPU's top-k."""

import ctypes
from ctypes import c_double, c_float, c_int32

import numpy as np

from localspec.backend.interface import Ids, Logits, Row, TopKLogits
from localspec.backend.step.functions import functions


class BestLogits(ctypes.Structure):
    """A copy of a row's `count` largest logits, in descending order."""

    _fields_ = (("count", c_int32), ("ids", c_int32 * 16), ("logits", c_float * 16))


class DraftProbs(ctypes.Structure):
    """A draft model's `count` likeliest tokens, in descending order."""

    _fields_ = (
        ("count", c_int32),
        ("ids", c_int32 * 5),
        ("probs", c_double * 5),
        ("entropy", c_double),
    )


def row_arguments(row: Row, count: int) -> tuple[object, int, bool]:
    """A row that has its `count` largest logits, as the native functions take it."""
    if isinstance(row, TopKLogits) and count <= row.k:
        return row.address, row.k, True
    whole = np.ascontiguousarray(row, np.float32)
    return whole.ctypes, len(whole), False


def top(row: Row, count: int) -> tuple[Ids, Logits]:
    """The `count` largest finite logits, in descending order."""
    ids, logits = np.empty(count, np.int64), np.empty(count, np.float32)
    found = functions().top_k(*row_arguments(row, count), count, ids.ctypes, logits.ctypes)
    return ids[:found], logits[:found]


def best_logits(row: Row, count: int, id_limit: int = 2**31 - 1) -> BestLogits:
    """A quicker `top` for up to 16 logits, which then drops the ids from `id_limit` on."""
    best = BestLogits()
    functions().best_logits(*row_arguments(row, count), count, id_limit, ctypes.byref(best))
    return best
