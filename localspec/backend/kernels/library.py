"""Loads libkernels, and links it to the llama.cpp that is already loaded."""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_void_p
from pathlib import Path

from localspec.backend.ffi import native
from localspec.backend.ffi.libraries import NativeLibrary, library_in
from localspec.errors import LoadError


class _Import(ctypes.Structure):
    """The layout of `Import` in `csrc/ggml_backend/imports.h`."""


_Import._fields_ = (("name", c_char_p), ("address", c_void_p), ("next", POINTER(_Import)))


def built() -> NativeLibrary:
    return library_in(Path(os.environ.get("LOCALSPEC_KERNELS_FOLDER") or Path(__file__).parent))


@functools.cache
def load() -> ctypes.CDLL:
    """The library uses ggml's internal interface, so it needs the version that it was built for."""
    ours, ggml = built(), native.ggml("ggml_version", c_char_p)().decode()
    if (ours.binding, ours.ggml) != (native.VERSION, ggml):
        or_unset = ", or unset LLAMA_CPP_LIB_PATH" if "LLAMA_CPP_LIB_PATH" in os.environ else ""
        raise LoadError(
            f"localspec was built for llama-cpp-python {ours.binding} with ggml {ours.ggml}, and "
            f"this is {native.VERSION} with ggml {ggml}. Install that version{or_unset}."
        )
    try:
        library = ctypes.CDLL(str(ours.path))
        library.localspec_imports.restype = POINTER(_Import)
        library.localspec_rpc.restype = c_void_p
    except (OSError, AttributeError) as error:
        raise ours.failure(error) from error
    link = library.localspec_imports()
    while link:
        wanted = link.contents
        wanted.address, link = native.address(wanted.name.decode()), wanted.next
    return library
