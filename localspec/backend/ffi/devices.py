"""Lists and describes the devices that ggml can compute on."""

from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p

from localspec.backend.ffi.layout import Device
from localspec.backend.ffi.native import call, ggml

_CPU, _GPU, _INTEGRATED_GPU = 0, 1, 2
_BACKEND_NAMES = {"MTL": "Metal"}


def backends() -> list[str]:
    """The back ends of llama.cpp that were compiled in and started, such as CUDA."""
    count = ggml("ggml_backend_reg_count", c_size_t)
    get = ggml("ggml_backend_reg_get", c_void_p, c_size_t)
    names = (_backend_name(get(index)) for index in range(count()))
    return [name for name in names if name != "localspec"]


def gpus() -> list[Device]:
    """This machine's GPUs. As in llama.cpp, integrated ones count only if there is no other."""
    return [describe(handle) for handle in _of_type(_GPU) or _of_type(_INTEGRATED_GPU)]


def cpu() -> Device:
    return describe(_of_type(_CPU)[0])


def describe(handle: int) -> Device:
    free, total = c_size_t(), c_size_t()
    memory = ggml("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
    memory(handle, byref(free), byref(total))
    backend = _backend_name(call("ggml_backend_dev_backend_reg", handle))
    return Device(
        name=_text("ggml_backend_dev_name", handle),
        description=_text("ggml_backend_dev_description", handle),
        free=free.value,
        total=total.value,
        unified=backend == "Metal" or _type(handle) == _INTEGRATED_GPU,
        remote=backend.startswith("RPC"),
        handle=handle,
        metal=backend == "Metal",
    )


def _of_type(wanted: int) -> list[int]:
    count = ggml("ggml_backend_dev_count", c_size_t)
    get = ggml("ggml_backend_dev_get", c_void_p, c_size_t)
    return [handle for handle in map(get, range(count())) if _type(handle) == wanted]


def _type(handle: int) -> int:
    return int(ggml("ggml_backend_dev_type", c_int, c_void_p)(handle))


def _backend_name(handle: int) -> str:
    name = _text("ggml_backend_reg_name", handle)
    return _BACKEND_NAMES.get(name, name)


def _text(function: str, handle: int) -> str:
    return str(ggml(function, c_char_p, c_void_p)(handle).decode(errors="replace"))
