"""Checks that the installed llama.cpp computes on the CPU, and with `--gpu` on every GPU.

A build for another processor or card ends the process, so the set-up runs this in one of its own.
"""

import contextlib
import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

import gguf
import numpy as np

import localspec
from scripts.environment import OWN_FAULT

_WIDTH, _OUTPUTS, _ROWS = 256, 32, 2
_F32, _Q8_0 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q8_0


class _Arena(ctypes.Structure):
    """The layout of `ggml_init_params`."""

    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def multiplies(device: int) -> bool:
    """Whether quantised weights times some rows come out on the device as they do in NumPy."""
    from localspec.backend.ffi.native import call, ggml

    random = np.random.default_rng(0)
    weights = gguf.quantize(random.standard_normal((_OUTPUTS, _WIDTH), np.float32), _Q8_0)
    rows = random.standard_normal((_ROWS, _WIDTH), np.float32)
    product = np.zeros((_ROWS, _OUTPUTS), np.float32)

    # On macOS 15 and later, Metal aborts the process at its exit if a buffer is left.
    with contextlib.ExitStack() as resources:
        backend = ggml("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)(device, None)
        if not backend:
            return False
        resources.callback(call, "ggml_backend_free", backend)
        arena = ggml("ggml_init", c_void_p, _Arena)(_Arena(1 << 20, None, True))
        resources.callback(call, "ggml_free", arena)
        matrix = ggml("ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
        left, right = matrix(arena, _Q8_0, _WIDTH, _OUTPUTS), matrix(arena, _F32, _WIDTH, _ROWS)
        result, graph = call("ggml_mul_mat", arena, left, right), call("ggml_new_graph", arena)
        call("ggml_build_forward_expand", graph, result)
        if not (buffer := call("ggml_backend_alloc_ctx_tensors", arena, backend)):
            return False
        resources.callback(call, "ggml_backend_buffer_free", buffer)
        copying = (None, c_void_p, c_void_p, c_size_t, c_size_t)
        ggml("ggml_backend_tensor_set", *copying)(left, weights.ctypes.data, 0, weights.nbytes)
        ggml("ggml_backend_tensor_set", *copying)(right, rows.ctypes.data, 0, rows.nbytes)
        call("ggml_backend_graph_compute", backend, graph)
        ggml("ggml_backend_tensor_get", *copying)(result, product.ctypes.data, 0, product.nbytes)
    expected = rows @ gguf.dequantize(weights, _Q8_0).T
    return bool(np.linalg.norm(product - expected) < 0.05 * np.linalg.norm(expected))


def main() -> None:
    from localspec.backend import kernels
    from localspec.backend.chat import shim
    from localspec.backend.ffi import devices, native

    gpus = devices.gpus()
    if "--gpu" in sys.argv and not gpus:
        sys.exit("it finds no GPU, so the driver may be missing or too old")
    for device in (devices.cpu(), *gpus):
        if not multiplies(device.handle):
            sys.exit(f"it computes wrongly on {device.description}: {native.last_error()}")
    print("It computes on", " and ".join(gpu.description for gpu in gpus) or "the CPU", end=".\n")
    try:
        kernels.start()
        shim.require()
    except localspec.LoadError as error:
        print(error, file=sys.stderr)
        sys.exit(OWN_FAULT)


if __name__ == "__main__":
    try:
        main()
    except localspec.LoadError as error:
        sys.exit(f"it does not load: {error.__cause__ or error}")
