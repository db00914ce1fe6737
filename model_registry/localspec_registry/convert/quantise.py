"""Runs llama.cpp's quantiser in a child process, which can be watched and cancelled."""

import collections
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

from localspec_registry import children, cuda_runtime
from localspec_registry.errors import ConversionError
from localspec_registry.progress import Progress, Report

QUANTS = ("f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")
_COUNTER = re.compile(r"\[\s*(\d+)/\s*(\d+)\]")


def require_quant(quant: str) -> None:
    if quant not in QUANTS:
        raise ConversionError(f"Cannot build {quant}. Choose from: {', '.join(QUANTS)}.")


def quantise(source: Path, path: Path, quant: str, title: str, report: Report) -> None:
    script = f"from {__name__} import _run; _run()"
    command = [sys.executable, "-P", "-c", script, str(source), str(path), quant]
    last_lines = collections.deque[str](maxlen=2)
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        **children.options(shielded=False),
    ) as child:
        assert child.stderr
        try:
            for line in child.stderr:
                last_lines.append(line.strip())
                if counter := _COUNTER.match(line):
                    report(Progress("quantise", title, int(counter[1]), int(counter[2])))
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise ConversionError(
            f"Quantising to {quant} failed: {' '.join(last_lines)} "
            "Check the free disk space, or ask for f16."
        )


def _run() -> None:
    children.crash_quietly()
    cuda_runtime.provide()
    import llama_cpp

    source, path, quant = sys.argv[1:]
    log = llama_cpp.llama_log_callback(lambda level, text, data: os.write(2, text))
    llama_cpp.llama_log_set(log, ctypes.c_void_p())
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}")
    params.max_buf_size = 256 << 20
    # On Windows llama.cpp takes the output's path, and only that one, in the system's code page.
    paths = os.fsencode(os.path.abspath(source)), os.fsencode(os.path.basename(path))
    os.chdir(Path(path).parent)
    sys.exit(llama_cpp.llama_model_quantize(*paths, ctypes.pointer(params)))
