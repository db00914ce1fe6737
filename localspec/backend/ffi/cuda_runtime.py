"""Lets the binding's prebuilt CUDA wheels find NVIDIA's libraries where pip has put them."""

import contextlib
import ctypes
import importlib.util
import os
from pathlib import Path

# Each comes after those that it needs.
_LIBRARIES = ("cudart", "cublasLt", "cublas")


def provide() -> None:
    """Call this before importing llama_cpp. A build that finds a toolkit's libraries keeps them."""
    if not importlib.util.find_spec("nvidia"):
        return
    with contextlib.suppress(OSError, RuntimeError):
        importlib.import_module("llama_cpp")
        return
    # The system's loader takes a library that is already loaded for any other of that name.
    for library in _libraries():
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(library))


def _libraries() -> list[Path]:
    packages = importlib.util.find_spec("nvidia")
    return [
        library
        for name in _LIBRARIES
        for folder in (packages and packages.submodule_search_locations) or ()
        for library in Path(folder).rglob(
            f"{name}64_*.dll" if os.name == "nt" else f"lib{name}.so.*"
        )
    ]
