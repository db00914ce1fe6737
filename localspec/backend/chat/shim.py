"""Sends requests to libchat, in a sandbox that all models share.

llama.cpp can recurse or loop without end on templates and replies that come from outside. In a
sandbox, a crash or a hang costs one request.
"""

import contextlib
import ctypes
import functools
import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from localspec.backend import sandbox
from localspec.backend.ffi.libraries import library_in
from localspec.errors import LoadError

FOLDER = Path(__file__).parent
SECONDS, _LOAD_SECONDS = 5.0, 60.0
process = sandbox.Sandbox()
_built, _library = functools.cache(library_in), functools.cache(ctypes.CDLL)


class ChatLibraryError(sandbox.SandboxError):
    """libchat threw an exception, and its process is still running."""


def require() -> None:
    """Raises `LoadError` unless libchat loads."""
    built = _built(FOLDER)
    try:
        process.call(_LOAD_SECONDS, _load, str(built.path))
    except sandbox.SandboxError as failure:
        raise built.failure(failure.reason) from None


def prepare() -> None:
    """Starts the child in the background, so that the first chat does not wait for it."""

    def start() -> None:
        with contextlib.suppress(LoadError):
            require()

    threading.Thread(target=start, daemon=True).start()


def ask(request: Mapping[str, Any]) -> dict[str, Any] | None:
    """libchat's answer, or None if it no longer has the template or parser that is named."""
    line = json.dumps(request, ensure_ascii=False).encode(errors="replace")
    path = str(_built(FOLDER).path)
    answer: dict[str, Any] = json.loads(process.call(SECONDS, _ask, path, line))
    if "error" in answer:
        raise ChatLibraryError(answer["error"].rpartition("parser generation failed: ")[2])
    return None if "missing" in answer else answer


# These two run in the sandbox, which needs no llama.cpp: libchat holds all that it uses.
def _load(path: str) -> None:
    _library(path)


def _ask(path: str, request: bytes) -> bytes:
    entry = _library(path).localspec_chat
    entry.restype = ctypes.c_char_p
    return bytes(entry(request))
