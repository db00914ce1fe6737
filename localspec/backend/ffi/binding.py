"""Imports llama-cpp-python, which loads llama.cpp's libraries, and explains any failure."""

import os
from typing import Any

from localspec.backend.ffi import cuda_runtime
from localspec.errors import LoadError

try:
    cuda_runtime.provide()
    import llama_cpp
    from llama_cpp._ctypes_extensions import load_shared_library
except (ImportError, OSError, RuntimeError, AttributeError) as error:
    remedy = (
        "Correct or unset LLAMA_CPP_LIB_PATH."
        if "LLAMA_CPP_LIB_PATH" in os.environ
        else "Install the GPU driver that it was built for, or let `make setup` find a build that "
        "works, after deleting .venv. For pip, docs/install.md lists the prebuilt ones."
    )
    if os.name == "nt":
        remedy += " It also needs a recent Microsoft Visual C++ Redistributable."
    raise LoadError(f"llama.cpp does not load: {str(error).rstrip('.')}. {remedy}") from error

__all__ = ["llama_cpp", "load_shared_library", "mtmd"]


def mtmd() -> Any:
    """The binding of llama.cpp's library for images, which a build may lack."""
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError, AttributeError) as error:
        raise LoadError(
            f"This build of llama.cpp cannot read images: {str(error).rstrip('.')}. Delete .venv "
            "and run `make setup`, or install llama-cpp-python without -DLLAVA_BUILD=OFF."
        ) from error
    return mtmd_cpp
