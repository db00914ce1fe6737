"""Notices a build of llama.cpp that wastes this machine, and words the command that mends it."""

import os
import platform
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import psutil

from localspec.loading import hardware

# A maker's own back end, its flag and what compiling it needs.
_BUILDS = {
    "NVIDIA": ("CUDA", "-DGGML_CUDA=on", "the CUDA toolkit"),
    "Apple": ("Metal", "-DGGML_METAL=on", "Xcode's command line tools and an arm64 Python"),
    "AMD": ("Vulkan", "-DGGML_VULKAN=on", "the Vulkan SDK"),
    "Intel": ("Vulkan", "-DGGML_VULKAN=on", "the Vulkan SDK"),
}
_FLAGS = {backend: flag for backend, flag, _ in _BUILDS.values()} | {"ROCm": "-DGGML_HIP=on"}


@dataclass(frozen=True)
class Finding:
    problem: str
    command: str | None
    about_gpu: bool


def examine() -> list[Finding]:
    from localspec.backend import devices, kernels, native

    findings = diagnose(
        devices.backends(), bool(devices.gpus()), hardware.gpu_vendors(), _shell(), native.VERSION
    )
    if isinstance(ours := kernels.start(), kernels.Absent):
        problem = f"localspec's own CPU kernels, which are faster, are not in use. {ours.reason}"
        findings.append(Finding(problem, None, False))
    return findings


def diagnose(
    backends: Sequence[str], has_gpu: bool, vendors: Sequence[str], shell: str, version: str
) -> list[Finding]:
    if vendors and not has_gpu:
        backend, flag, needs = _BUILDS[vendors[0]]
        found = f"This machine has an {vendors[0]} GPU"
        if backend in backends:
            return [Finding(f"{found}, but {backend} finds none. Update its driver.", None, True)]
        problem = f"{found} that this build cannot use. Install {needs}, then rebuild:"
        return [Finding(problem, _rebuild([flag], shell, version), True)]
    if "RPC" not in backends:
        flags = [_FLAGS[backend] for backend in backends if backend in _FLAGS]
        problem = "This build has no RPC, which only `worker` and --rpc need. To add it:"
        return [Finding(problem, _rebuild(flags, shell, version), False)]
    return []


def _rebuild(flags: Sequence[str], shell: str, version: str) -> str:
    arguments = " ".join([*flags, "-DGGML_RPC=on", "-DLLAVA_BUILD=OFF"])
    install = (
        "-m pip install --force-reinstall --no-deps --no-cache-dir "
        f"--no-binary llama-cpp-python llama-cpp-python=={version}"
    )
    if shell in ("powershell", "pwsh"):
        return f'$env:CMAKE_ARGS = "{arguments}"; & "{sys.executable}" {install}'
    if shell == "cmd":
        return f'set "CMAKE_ARGS={arguments}" && "{sys.executable}" {install}'
    return f'env CMAKE_ARGS="{arguments}" {shlex.quote(sys.executable)} {install}'


def _shell() -> str:
    if platform.system() != "Windows":
        return PurePath(os.environ.get("SHELL", "sh")).name
    names = (PurePath(parent.name()).stem.lower() for parent in psutil.Process().parents())
    return next((name for name in names if name in ("cmd", "powershell", "pwsh", "bash")), "pwsh")
