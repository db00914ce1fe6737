"""Starts llama.cpp, captures its log, and binds the functions that llama-cpp-python does not."""

import collections
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backend.ffi.binding import llama_cpp, load_shared_library
from localspec.errors import LoadError

VERSION: str = llama_cpp.__version__

_NO_DEVICES = ctypes.c_void_p()
_tail = collections.deque[str](maxlen=20)
_thread = threading.local()
listeners: list[Callable[[int, str], object]] = []
"""Functions that get the level and text of each line that llama.cpp logs, on any thread."""


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def log(level: int, text: bytes, data: object) -> None:
    line = text.decode(errors="replace")
    _tail.append(line)
    for listener in listeners:
        listener(level, line)
    if (lines := getattr(_thread, "lines", None)) is not None:
        lines.append(line)


@functools.cache
def start() -> None:
    llama_cpp.llama_log_set(log, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def load_on_cpu(path: Path, **settings: object) -> Any:
    """A `llama_model` that uses no GPU, or None. `settings` are fields of `llama_model_params`."""
    start()
    params = llama_cpp.llama_model_default_params()
    params.devices, params.n_gpu_layers = ctypes.addressof(_NO_DEVICES), 0
    for name, value in settings.items():
        setattr(params, name, value)
    return llama_cpp.llama_model_load_from_file(os.fsencode(path), params)


class logged:
    """Collects what llama.cpp logs on this thread.

    Every forward pass uses it, and a class is several times quicker than `contextmanager`.
    """

    def __enter__(self) -> list[str]:
        self._outer, _thread.lines = getattr(_thread, "lines", None), []
        lines: list[str] = _thread.lines
        return lines

    def __exit__(self, *_: object) -> None:
        if self._outer is not None:
            self._outer += _thread.lines
        _thread.lines = self._outer


def gpu_has_failed(lines: list[str]) -> bool:
    """Whether the log shows a failed Metal command buffer.

    `ggml_metal_synchronize` only logs such a failure. The results are then stale, and the back end
    refuses all further work.
    """
    return any("command buffer" in line and "fail" in line for line in lines)


def last_error(lines: list[str] | None = None) -> str:
    """The cause of a failure, from these lines of llama.cpp's log or else from its latest."""
    words = ("error", "failed", "invalid", "unable", "requires", "does not")
    causes = [line for line in lines or list(_tail) if any(word in line.lower() for word in words)]
    return "; ".join(line.strip()[:300] for line in causes[:2]) or "llama.cpp gave no reason"


def address(name: str) -> int | None:
    return ctypes.cast(ggml(name, None), ctypes.c_void_p).value  # type: ignore[arg-type]


def ggml(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Binds a function of ggml or llama.cpp, given the types of its result and arguments."""
    return ctypes.CFUNCTYPE(result, *arguments)(_symbol(name))


def call(name: str, *pointers: int) -> int:
    """Calls a ggml function that takes only pointers. A null result is 0."""
    return int(ggml(name, ctypes.c_void_p, *[ctypes.c_void_p] * len(pointers))(*pointers) or 0)


def get_proc_address(registry: int, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Binds a function that a ggml back end offers by name."""
    pointer = ctypes.c_void_p
    find = ggml("ggml_backend_reg_get_proc_address", pointer, pointer, ctypes.c_char_p)
    return ctypes.CFUNCTYPE(result, *arguments)(find(registry, name.encode()))


@functools.cache
def bind_holding_gil(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Binds a very short function so that it keeps the GIL, which can take 5 ms to get back."""
    return ctypes.PYFUNCTYPE(result, *arguments)(_symbol(name))


def _symbol(name: str) -> tuple[str, ctypes.CDLL]:
    for library in _libraries():
        if hasattr(library, name):
            return name, library
    raise LoadError(f"This build of llama.cpp lacks {name}. Install llama-cpp-python's own.")


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    """The libraries to look symbols up in.

    llama-cpp-python holds several copies of ggml, each with its own devices. A look-up in libllama
    reaches the copy that it uses, except on Windows, which has only one.
    """
    start()
    folder = Path(llama_cpp.llama_cpp._lib._name).parent
    linked = ("ggml", "ggml-base", "ggml-cpu") if os.name == "nt" else ()
    names = [name for name in linked if any(folder.glob(f"*{name}.dll"))]
    return [llama_cpp.llama_cpp._lib, *(load_shared_library(name, folder) for name in names)]


@functools.lru_cache(256)
def floats(address: int, rows: int, width: int) -> NDArray[np.float32]:
    """A view of llama.cpp's own buffer, which its next forward pass overwrites."""
    buffer: Any = (ctypes.c_float * (rows * width)).from_address(address)
    return np.frombuffer(buffer, np.float32).reshape(rows, width)
