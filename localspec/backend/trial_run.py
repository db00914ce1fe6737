"""Opens a model on the CPU, and may run one token through it, in a process that can be lost.

It uses only the standard library, to start quickly. So llama.cpp's parameters come as bytes.
"""

import contextlib
import ctypes
import json
import sys
from ctypes import c_char_p, c_int32, c_void_p
from typing import Any

STARTED, FINISHED = "started", "finished"


def _opaque(size: int) -> Any:
    """A structure this large is passed in the same way whatever its fields are."""
    return type("Opaque", (ctypes.Structure,), {"_fields_": [("words", c_void_p * (size // 8))]})


def _structure(hexadecimal: str) -> Any:
    data = bytes.fromhex(hexadecimal)
    return _opaque(len(data)).from_buffer_copy(data)


def _load(library: str, runtime: list[str]) -> ctypes.CDLL:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(library, winmode=0)
    for needed in runtime:
        with contextlib.suppress(OSError):
            ctypes.CDLL(needed)
    return ctypes.CDLL(library, winmode=0)


def main(job: dict[str, Any]) -> None:
    library = _load(job["library"], job["runtime"])

    def call(name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *map(type, arguments))((name, library))(*arguments)

    call("llama_backend_init", None)
    print(STARTED, flush=True)
    params, no_devices, token = _structure(job["model"]), c_void_p(), c_int32(0)
    params.words[job["devices_at"] // 8] = ctypes.addressof(no_devices)
    path = c_char_p(bytes.fromhex(job["path"]))
    model = c_void_p(call("llama_model_load_from_file", c_void_p, path, params))
    context = model and call("llama_init_from_model", c_void_p, model, _structure(job["context"]))
    if context and job["computes"] and not call("llama_model_has_encoder", ctypes.c_bool, model):
        batch = _opaque(job["batch_size"])
        batch = call("llama_batch_get_one", batch, ctypes.pointer(token), c_int32(1))
        call("llama_decode", c_int32, c_void_p(context), batch)
    print(FINISHED, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
