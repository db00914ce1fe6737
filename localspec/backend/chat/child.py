"""The guarded child's side. It loads no llama.cpp, as the library holds all that it needs."""

import ctypes
import functools

_library = functools.cache(ctypes.CDLL)


def load(path: str) -> None:
    _library(path)


def ask(path: str, request: bytes) -> bytes:
    entry = _library(path).localspec_chat
    entry.restype = ctypes.c_char_p
    return bytes(entry(request))
