"""ggml's thread pool. Without one, or OpenMP, ggml starts new threads for each graph."""

import ctypes
from ctypes import POINTER, c_bool, c_int, c_uint32, c_void_p
from typing import Any

from localspec.backend.ffi.native import call, ggml

_MAX_THREADS = 512


class _ThreadPoolParams(ctypes.Structure):
    """The layout of `ggml_threadpool_params`."""

    _fields_ = (
        ("cpumask", c_bool * _MAX_THREADS),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


class ThreadPool:
    """A `ggml_threadpool`, which a target's context and its head's can share."""

    def __init__(self, threads: int, polls: bool) -> None:
        """Threads that poll wait a few milliseconds for more work before they sleep."""
        params = _ThreadPoolParams(n_threads=min(threads, _MAX_THREADS), poll=polls)
        self.handle: int = ggml("ggml_threadpool_new", c_void_p, POINTER(_ThreadPoolParams))(params)

    def attach(self, context: Any) -> None:
        call("llama_attach_threadpool", context, self.handle, self.handle)

    def close(self) -> None:
        call("ggml_threadpool_free", self.handle)
