"""Opens a model and its other files on the CPU, and may run a token, in a process that can be lost.

It uses only the standard library, to start quickly. So llama.cpp's parameters come as bytes.
"""

import contextlib
import ctypes
import json
import os
import sys
from ctypes import c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p
from typing import Any

STARTED, FINISHED = "started", "finished"
# The places of `token`, `embd` and `pos` among the words of a `llama_batch`.
_TOKENS, _STATES, _POSITIONS = 1, 2, 3
_ABORTED = 3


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
        try:
            return ctypes.CFUNCTYPE(result, *map(type, arguments))((name, library))(*arguments)
        except OSError:  # On Windows, ctypes makes this of a crash.
            os._exit(_ABORTED)

    call("llama_backend_init", None)
    print(STARTED, flush=True)
    no_devices, zeros, kind = c_void_p(), (c_int32 * 4)(), job.get("kind")

    def load(path: str, mtp: bool) -> c_void_p:
        params = _structure(job["model"])
        params.words[job["devices_at"] // 8] = ctypes.addressof(no_devices)
        if mtp:
            c_bool.from_buffer(params, job["mtp_at"]).value = True
        name = c_char_p(bytes.fromhex(path))
        return c_void_p(call("llama_model_load_from_file", c_void_p, name, params))

    def run(context: int, tokens: int = 1, state: Any = None, how: str = "decode") -> None:
        batch = _opaque(job["batch_size"])
        batch = call("llama_batch_get_one", batch, ctypes.pointer(zeros), c_int32(tokens or 1))
        batch.words[_STATES] = state and ctypes.addressof(state)
        if not tokens:
            batch.words[_TOKENS], batch.words[_POSITIONS] = None, ctypes.addressof(zeros)
        call(f"llama_{how}", c_int32, c_void_p(context), batch)

    def run_head(context: int) -> None:
        """Each graph of a head has tensors that no other uses."""
        state = ctypes.create_string_buffer(job["state_size"])
        call("llama_set_embeddings_nextn", None, c_void_p(context), c_bool(True), c_bool(False))
        if job["encodes"]:
            run(context, 0, state, "encode")
        if job["paired"]:
            run(context, 1, state)
        else:
            run(context, 0, state)
            run(context, 2)

    model, params = load(job["path"], job.get("built_in", False)), _structure(job["context"])
    adapters = [
        call("llama_adapter_lora_init", c_void_p, model, c_char_p(bytes.fromhex(path)))
        for path in (job.get("adapters", ()) if model else ())
    ]
    context = model and call("llama_init_from_model", c_void_p, model, params)
    if context and adapters and all(adapters):
        count = len(adapters)
        chosen = (c_void_p * count)(*adapters), c_size_t(count), (c_float * count)(*[1] * count)
        call("llama_set_adapters_lora", c_int32, c_void_p(context), *chosen)
    if context and job["computes"] and not call("llama_model_has_encoder", c_bool, model):
        run(context)
    if context and kind:
        head = model if job["built_in"] else load(job["head"], kind == "mtp")
        params.words[job["other_at"] // 8] = context
        if job["nextn"]:
            c_int32.from_buffer(params, job["type_at"]).value = job["mtp_type"]
        context = head and call("llama_init_from_model", c_void_p, head, params)
        if context and job["computes"]:
            run_head(context)
    if model and "projector" in job:
        library, params = _load(job["mtmd"], job["runtime"]), _structure(job["mtmd_params"])
        params.words[job["marker_at"] // 8] = call("mtmd_default_marker", c_void_p)
        path = c_char_p(bytes.fromhex(job["projector"]))
        call("mtmd_init_from_file", c_void_p, path, model, params)
    print(FINISHED, flush=True)


if __name__ == "__main__":
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    main(json.loads(sys.argv[1]))
