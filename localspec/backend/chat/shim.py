"""Puts requests to the chat library in a guarded process that all models share.

llama.cpp recurses and loops on templates and replies that come from outside. In a child,
a crash or a hang costs one request.
"""

import contextlib
import functools
import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from localspec.backend import sandbox
from localspec.backend.chat import child
from localspec.backend.ffi.libraries import library_in
from localspec.errors import LoadError

FOLDER = Path(__file__).parent
SECONDS, _LOAD_SECONDS = 5.0, 60.0
process = sandbox.Sandbox()
_built = functools.cache(library_in)


class ChatLibraryError(sandbox.SandboxError):
    """llama.cpp threw, and its process lives on."""


def require() -> None:
    built = _built(FOLDER)
    try:
        process.call(_LOAD_SECONDS, child.load, str(built.path))
    except sandbox.SandboxError as failure:
        raise built.failure(failure.reason) from None


def prepare() -> None:
    """Starts the child in the background, so that the first chat does not wait for it."""

    def start() -> None:
        with contextlib.suppress(LoadError):
            require()

    threading.Thread(target=start, daemon=True).start()


def ask(request: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if the child no longer has the template or the parser that the request names."""
    line = json.dumps(request, ensure_ascii=False).encode(errors="replace")
    path = str(_built(FOLDER).path)
    answer: dict[str, Any] = json.loads(process.call(SECONDS, child.ask, path, line))
    if "error" in answer:
        raise ChatLibraryError(answer["error"].rpartition("parser generation failed: ")[2])
    return None if "missing" in answer else answer
