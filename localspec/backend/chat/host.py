"""The guarded child's side. It imports no binding, so that it can load the wheel's own libllama."""

import contextlib
import ctypes
import functools


@functools.cache
def _shim(folder: str, libraries: tuple[str, ...]) -> ctypes.CDLL:
    for library in libraries:
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    with contextlib.suppress(OSError):
        return ctypes.CDLL(f"{folder}/libchat-old.so")
    return ctypes.CDLL(f"{folder}/libchat.so")


def load(folder: str, libraries: tuple[str, ...]) -> None:
    _shim(folder, libraries)


def ask(folder: str, libraries: tuple[str, ...], request: bytes) -> bytes:
    entry = _shim(folder, libraries).localspec_chat
    entry.restype = ctypes.c_char_p
    return bytes(entry(request))
