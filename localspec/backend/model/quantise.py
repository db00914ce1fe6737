"""Runs llama.cpp's quantiser in a sandbox, where it can be cancelled.

Only the child loads llama.cpp, so a pull that builds nothing does not wait for that.
"""

import ctypes
import os
import re
from pathlib import Path

from localspec.backend import sandbox
from localspec_registry.errors import ConversionError
from localspec_registry.progress import Progress, Report


def quantise(source: Path, path: Path, quant: str, title: str, report: Report) -> None:
    """The registry's `Quantiser`."""

    def on_progress(tensors: tuple[int, int] | None) -> None:
        if tensors:
            report(Progress("quantise", title, *tensors))

    process = sandbox.Sandbox()
    try:
        process.call(sandbox.UNLIMITED, _quantise, source, path, quant, on_progress=on_progress)
    except sandbox.SandboxError as failure:
        raise ConversionError(
            f"Quantising to {quant} failed: {failure.reason}. "
            "Check the free disk space, or ask for f16."
        ) from None
    finally:
        process.stop()


def _quantise(source: Path, path: Path, quant: str) -> None:
    from localspec.backend.ffi import native
    from localspec.backend.ffi.binding import llama_cpp

    def count_tensors(level: int, line: str) -> None:
        if counter := re.match(r"\[\s*(\d+)/\s*(\d+)\]", line):
            sandbox.report((int(counter[1]), int(counter[2])))

    native.start()
    native.listeners.append(count_tensors)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}")
    params.max_buf_size = 256 << 20
    # On Windows `llama_model_quantize` takes the output's path in the system's code page.
    paths = os.fsencode(source.absolute()), os.fsencode(path.name)
    os.chdir(path.parent)
    with native.logged() as log:
        if llama_cpp.llama_model_quantize(*paths, ctypes.pointer(params)):
            raise ConversionError(native.last_error(log[-2:]))
