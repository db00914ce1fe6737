"""Tries each model file once in a child process, since llama.cpp aborts at many header values.

A file that llama.cpp merely refuses passes, and so does any if the child cannot run.
"""

import contextlib
import ctypes
import itertools
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from localspec.backend.ffi import host_memory, native
from localspec.backend.ffi.binding import llama_cpp, mtmd
from localspec.backend.model import preflight_child
from localspec.backend.model.head_spec import HEAD_SPECS
from localspec.errors import LoadError
from localspec.interrupt import Interrupt, Interrupted
from localspec_registry import children, cuda_runtime
from localspec_registry.metadata import model_arch, modelfile
from localspec_registry.storage import Cache

# Windows has no signals, and gives a crash a status above Python's own 1.
_FAULTS = (signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
_STORED = Cache("trials", version=1)
_passed: dict[str, object] = {}


def check_loadable(
    path: Path,
    threads: int,
    interrupt: Interrupt,
    computes: bool,
    head: Path | None = None,
    adapters: Sequence[Path] = (),
    projector: Path | None = None,
) -> None:
    """Only a trial that `computes` reads the weights. The other files are tried with `path`."""
    files = [file for file in (path, head, *adapters, projector) if file]
    stamps = [modelfile.stamp(file) for file in files]
    # Weights that the system cannot keep in memory would be read from disk twice.
    computes &= sum(size for size, _ in stamps) < host_memory.available()
    key = " ".join(["pass" if computes else "sizes", *map(str, files)])
    stamp = [native.VERSION, *itertools.chain(*stamps)]
    if _passed.get(key) == stamp or _STORED.read().get(key) == stamp:
        return
    job = _job(path, threads, computes) | (_head_job(path, head) if head else {})
    job |= _projector_job(projector) if projector else {}
    job["adapters"] = [os.fsencode(adapter).hex() for adapter in adapters]
    try:
        status, said, log = _run(job, interrupt)
    except OSError:
        return
    if preflight_child.FINISHED in said:
        _passed[key] = stamp
        _STORED.update({key: stamp})
    elif preflight_child.STARTED in said and (-status in _FAULTS or status > 1):
        stated = re.findall(r"\.(?:c|cpp|h):\d+: (.*)", log)
        cause = stated[-1].strip()[:300] if stated else f"status {status}"
        culprit = f"the head in {head}" if head else " or ".join(map(str, files[1:] or files))
        raise LoadError(
            f"llama.cpp crashes on {culprit} ({cause}). The file is damaged, or is for another "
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


def _head_job(target: Path, head: Path) -> dict[str, object]:
    own, context = model_arch.describe(head), vars(llama_cpp.llama_context_params)
    return vars(HEAD_SPECS[own.kind]) | {
        "head": os.fsencode(head).hex(),
        "built_in": head == target,
        "kind": own.kind,
        "state_size": 4 * max(own.width, own.target_width) * max(1, len(own.target_layers)),
        "mtp_at": vars(llama_cpp.llama_model_params)["load_mtp"].offset,
        "other_at": context["ctx_other"].offset,
        "type_at": context["ctx_type"].offset,
        "mtp_type": llama_cpp.LLAMA_CONTEXT_TYPE_MTP,
    }


def _projector_job(projector: Path) -> dict[str, object]:
    """Its warm-up builds a graph, and computes nothing."""
    params = mtmd().mtmd_context_params_default()
    params.use_gpu = params.print_timings = False
    return {
        "projector": os.fsencode(projector).hex(),
        "mtmd": mtmd()._libmtmd._name,
        "mtmd_params": bytes(params).hex(),
        "marker_at": type(params).media_marker.offset,
    }


def _run(job: dict[str, object], interrupt: Interrupt) -> tuple[int, str, str]:
    with subprocess.Popen(
        [sys.executable, "-I", "-S", preflight_child.__file__, json.dumps(job)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        **children.options(variables={"GGML_NO_BACKTRACE": "1"}),
    ) as child:
        try:
            while not interrupt.is_set():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    said, log = child.communicate(timeout=0.05)
                    return child.returncode, said, log
            raise Interrupted
        finally:
            child.kill()
