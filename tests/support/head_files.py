"""Keywords for `random_file` that change a generated head's header."""

import dataclasses

import numpy as np

from tests.support.architectures import TINY

WORDS = TINY.vocabulary


def sized(**changes):
    return {"size": dataclasses.replace(TINY, **changes)}


def keyed(**keys):
    return {"keys": {key.replace("__", "."): value for key, value in keys.items()}}


def d2t(dtype=np.int64, last=0):
    return {"tensors": {"d2t": np.array([*range(WORDS * 7 // 8 - 1), last], dtype)}}
