"""This module describes the machine's CUDA toolkit to CMake, with only the standard library."""

import os
import re
import subprocess
import sys
from pathlib import Path

from scripts import builds


def flags() -> list[str]:
    """Returns CMake's flags, which make up for a toolkit without cuBLAS or the driver's stub."""
    if not (nvcc := os.environ.get("CUDACXX") or builds.nvcc()):
        sys.exit("nvcc was not found. Put it on the PATH, or choose another --backend.")
    toolkit = _toolkit(nvcc)
    # NCCL is for several cards.
    found = [f"-DCMAKE_CUDA_COMPILER={Path(nvcc).resolve()}", "-DGGML_CUDA_NCCL=off"]
    found.append(f"-DCMAKE_BUILD_RPATH={toolkit / 'lib64'};{toolkit / 'lib'}")
    if not any(toolkit.glob("lib*/**/stubs/libcuda.so")):
        found.append("-DGGML_CUDA_NO_VMM=on")
    wheels = (each for path in sys.path for each in Path(path).glob("nvidia/*/include/cublas_v2.h"))
    if not (toolkit / "include/cublas_v2.h").exists() and (header := next(wheels, None)):
        found.append(f"-DCMAKE_CUDA_FLAGS=-Xcompiler=-idirafter,{header.parent}")
        for library in header.parent.parent.glob("lib/libcublas*.so.*"):
            name = library.name.removeprefix("lib").partition(".")[0]
            found.append(f"-DCUDA_{name}_LIBRARY={library}")
    return found


def _toolkit(nvcc: str) -> Path:
    """Asks nvcc for its toolkit, since the nvcc on the PATH may be a script that lies elsewhere."""
    command = [os.path.realpath(nvcc), "--dryrun", "-x", "cu", "-c", os.devnull]
    top = re.search(
        r"^#\$ TOP=(.+)", subprocess.run(command, capture_output=True).stderr.decode(), re.M
    )
    return Path(top[1]).resolve() if top else Path(nvcc).resolve().parent.parent
