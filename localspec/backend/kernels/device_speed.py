"""Times the same quantised products on a GPU or on the CPU, with no model."""

import contextlib
import ctypes
import time
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_void_p

from localspec.backend.ffi import devices, native
from localspec.backend.ffi.layout import Device
from localspec.backend.ffi.native import call
from localspec.backend.ffi.threads import ThreadPool
from localspec.backend.kernels import Kernels
from localspec.errors import DecodeError

# Together they take 132 MB, which is more than a processor's caches hold.
MATRICES, WIDTH, OUTPUTS = 8, 4096, 7168
_F32, _Q4_K = 0, 12
# In every type, these bytes are numbers of an ordinary size.
_FILL_BYTE = 0x3C
_RUNS = 3


class _InitParams(ctypes.Structure):
    """The layout of `ggml_init_params`."""

    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def on_gpu(gpu: Device, rows: Sequence[int]) -> list[float]:
    """The seconds that the products take, for each number of activation rows."""
    return _time(_start(gpu.handle), call("ggml_backend_dev_buffer_type", gpu.handle), rows)


def on_cpu(kernels: Kernels | None, threads: int, rows: Sequence[int]) -> list[float]:
    named = native.ggml("ggml_backend_dev_by_name", c_void_p, c_char_p)
    device = named(b"localspec") if kernels else devices.cpu().handle
    registry = call("ggml_backend_dev_backend_reg", device)
    set_threads = native.get_proc_address(
        registry, "ggml_backend_set_n_threads", None, c_void_p, c_int
    )
    with contextlib.closing(ThreadPool(threads, polls=False)) as pool:
        with kernels.loading_model(threads) if kernels else contextlib.nullcontext():
            weights_type = call("ggml_backend_dev_buffer_type", device)
        with kernels.creating_context(pool.handle, None) if kernels else contextlib.nullcontext():
            backend = _start(device)
        set_threads(backend, threads)
        return _time(backend, weights_type, rows)


def _time(backend: int, weights_type: int, rows: Sequence[int]) -> list[float]:
    """Times the products, and then frees the back end."""
    new_matrix = native.ggml("ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
    with contextlib.ExitStack() as resources:
        resources.callback(call, "ggml_backend_free", backend)

        def new_context() -> int:
            params = _InitParams(size=1 << 20, no_alloc=True)
            made: int = native.ggml("ggml_init", c_void_p, _InitParams)(params)
            resources.callback(call, "ggml_free", made)
            return made

        def allocate(context: int, buffer_type: int) -> None:
            buffer = call("ggml_backend_alloc_ctx_tensors_from_buft", context, buffer_type)
            if not buffer:
                raise DecodeError(f"There is no memory to time a device: {native.last_error()}.")
            resources.callback(call, "ggml_backend_buffer_free", buffer)
            native.ggml("ggml_backend_buffer_clear", None, c_void_p, c_uint8)(buffer, _FILL_BYTE)

        weights, times = new_context(), []
        matrices = [new_matrix(weights, _Q4_K, WIDTH, OUTPUTS) for _ in range(MATRICES)]
        allocate(weights, weights_type)
        for count in rows:
            context = new_context()
            given, graph = new_matrix(context, _F32, WIDTH, count), call("ggml_new_graph", context)
            for matrix in matrices:
                product = call("ggml_mul_mat", context, matrix, given)
                call("ggml_build_forward_expand", graph, product)
            allocate(context, call("ggml_backend_get_default_buffer_type", backend))
            # The first run also compiles a GPU's shaders.
            times.append(min(_seconds(backend, graph) for _ in range(1 + _RUNS)))
        return times


def _seconds(backend: int, graph: int) -> float:
    compute = native.ggml("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)
    began = time.perf_counter()
    with native.logged() as log:
        status = compute(backend, graph)
    if status or native.gpu_has_failed(log):
        raise DecodeError(f"A device failed while it was timed: {native.last_error(log)}.")
    return time.perf_counter() - began


def _start(device: int) -> int:
    if not (backend := call("ggml_backend_dev_init", device, 0)):
        raise DecodeError(f"A device does not start: {native.last_error()}.")
    return backend
