"""Tries each model file once in a child process, since llama.cpp aborts at many header values.

A file that llama.cpp merely refuses passes, and so does any if the child cannot run.
"""

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from localspec.backend import native, trial_run
from localspec.backend.binding import llama_cpp
from localspec.errors import LoadError
from localspec.interrupt import Interrupt, Interrupted
from localspec_registry import cuda_runtime, modelfile
from localspec_registry.storage import Cache

# Windows has no signals, and gives a crash a status above Python's own 1.
_FAULTS = (signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
_STORED = Cache("trials", version=1)
_passed: dict[str, object] = {}


def require_sound(path: Path, threads: int, interrupt: Interrupt, computes: bool) -> None:
    """Only a trial that `computes` reads the weights."""
    size, modified = modelfile.stamp(path)
    # Weights that the system cannot keep in memory would be read from disk twice.
    computes &= size < psutil.virtual_memory().available
    key, stamp = f"{'pass' if computes else 'sizes'} {path}", [native.VERSION, size, modified]
    if _passed.get(key) == stamp or _STORED.read().get(key) == stamp:
        return
    try:
        status, said, log = _run(_job(path, threads, computes), interrupt)
    except OSError:
        return
    if trial_run.FINISHED in said:
        _passed[key] = stamp
        _STORED.update({key: stamp})
    elif trial_run.STARTED in said and (-status in _FAULTS or status > 1):
        stated = re.findall(r"\.(?:c|cpp|h):\d+: (.*)", log)
        cause = stated[-1][:300] if stated else f"status {status}"
        raise LoadError(
            f"llama.cpp crashes on {path} ({cause}). The file is damaged, or is for another "
            "version of llama.cpp. Try another copy of the model."
        )


def _job(path: Path, threads: int, computes: bool) -> dict[str, object]:
    model = llama_cpp.llama_model_default_params()
    model.n_gpu_layers, model.use_extra_bufts, model.no_alloc = 0, False, not computes
    model.load_mode = llama_cpp.LLAMA_LOAD_MODE_MMAP if computes else llama_cpp.LLAMA_LOAD_MODE_NONE
    context = llama_cpp.llama_context_default_params()
    context.n_ctx, context.n_batch, context.n_ubatch = 256, 32, 32
    context.n_threads = context.n_threads_batch = threads
    return {
        "library": llama_cpp.llama_cpp._lib._name,
        "runtime": [str(library) for library in cuda_runtime.libraries()],
        "path": os.fsencode(path).hex(),
        "model": bytes(model).hex(),
        "devices_at": type(model).devices.offset,
        "context": bytes(context).hex(),
        "batch_size": ctypes.sizeof(llama_cpp.llama_batch),
        "computes": computes,
    }


def _run(job: dict[str, object], interrupt: Interrupt) -> tuple[int, str, str]:
    with subprocess.Popen(
        [sys.executable, "-I", "-S", trial_run.__file__, json.dumps(job)],
        env=os.environ | {"GGML_NO_BACKTRACE": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    ) as child:
        try:
            while not interrupt.is_set():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    said, log = child.communicate(timeout=0.05)
                    return child.returncode, said, log
            raise Interrupted
        finally:
            child.kill()
