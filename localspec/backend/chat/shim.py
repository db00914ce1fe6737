"""Finds the shim, and puts requests to it in a guarded process that all models share.

llama.cpp recurses and loops on templates and replies that come from outside. In a child,
a crash or a hang costs one request.
"""

import contextlib
import functools
import json
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from localspec.backend import guarded, native
from localspec.backend.binding import llama_cpp
from localspec.backend.chat import host
from localspec_registry import cuda_runtime

FOLDER = Path(__file__).parent
SECONDS, _LOAD_SECONDS = 5.0, 60.0
process = guarded.Guarded()


class Absent(Exception):
    """The shim cannot be used here. The message is a sentence that says why."""


class Refused(guarded.Failure):
    """llama.cpp threw, and its process lives on."""


def require() -> None:
    try:
        process.call(_LOAD_SECONDS, host.load, *_files(FOLDER))
    except guarded.Failure as failure:
        raise Absent(f"It does not load ({failure}). Install localspec again.") from None


def prepare() -> None:
    """Starts the child in the background, so that the first chat does not wait for it."""

    def start() -> None:
        with contextlib.suppress(Absent):
            require()

    if not process.life:
        threading.Thread(target=start, daemon=True).start()


def ask(request: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if the child no longer has the template or the parser that the request names."""
    line = json.dumps(request, ensure_ascii=False).encode(errors="replace")
    answer: dict[str, Any] = json.loads(process.call(SECONDS, host.ask, *_files(FOLDER), line))
    if "error" in answer:
        raise Refused(answer["error"].rpartition("parser generation failed: ")[2])
    return None if "missing" in answer else answer


@functools.cache
def _files(folder: Path) -> tuple[str, tuple[str, ...]]:
    try:
        built = json.loads((folder / "build.json").read_text())
    except (OSError, ValueError):
        raise Absent("It has not been built. Install localspec again.") from None
    if "problem" in built:
        raise Absent(f"It was not built, as {built['problem']}")
    if built["binding"] != native.VERSION:
        raise Absent(
            f"It is for llama-cpp-python {built['binding']}, and this is {native.VERSION}. "
            "Install that version."
        )
    return str(folder), tuple(map(str, _libraries()))


def _libraries() -> list[Path]:
    """In the order of loading. The wheel's own come first: the shim was built for their source."""
    own = Path(llama_cpp.__file__).with_name("lib")
    homes = [(own, own.parents[1] / "lib"), (own, own.parents[1] / "lib64"), (own, own)]
    if other := os.environ.get("LLAMA_CPP_LIB_PATH"):
        homes.append((Path(other), Path(other)))
    suffix = ".dylib" if sys.platform == "darwin" else ".so"
    for base, common in homes:
        pair = [base / f"libllama{suffix}", common / f"libllama-common{suffix}"]
        if all(map(Path.exists, pair)):
            return [*(cuda_runtime.libraries() if any(base.glob("*ggml-cuda*")) else ()), *pair]
    raise Absent("This build of llama.cpp lacks libllama-common. Install llama-cpp-python's own.")
