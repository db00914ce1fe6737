"""A lasting pool of threads. Without one or OpenMP, ggml starts threads anew for each graph."""

import ctypes
from ctypes import POINTER, c_bool, c_int, c_uint32, c_void_p
from typing import Any

from localspec.backend.ffi.native import ggml

_MOST_THREADS = 512


class _Params(ctypes.Structure):
    """As `ggml_threadpool_params`."""

    _fields_ = (
        ("cpumask", c_bool * _MOST_THREADS),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


class ThreadPool:
    def __init__(self, threads: int, polls: bool) -> None:
        """Threads that poll wait a few milliseconds for more work before they sleep."""
        params = _Params(n_threads=min(threads, _MOST_THREADS), poll=polls)
        self.handle: int = ggml("ggml_threadpool_new", c_void_p, POINTER(_Params))(params)

    def attach(self, context: Any) -> None:
        attach = ggml("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)
        attach(context, self.handle, self.handle)

    def close(self) -> None:
        ggml("ggml_threadpool_free", None, c_void_p)(self.handle)
