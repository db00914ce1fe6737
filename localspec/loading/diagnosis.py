"""Notices a build of llama.cpp that wastes this machine, and words the command that fixes it."""

import os
import platform
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import psutil

from localspec.loading import hardware

INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
# Each back end's flag, and what compiling it needs besides a C++ compiler.
_COMPILING = {
    "CUDA": ("-DGGML_CUDA=on", "the CUDA toolkit"),
    "Metal": ("-DGGML_METAL=on", "Xcode's command line tools"),
    "Vulkan": ("-DGGML_VULKAN=on", "the Vulkan SDK"),
    "ROCm": ("-DGGML_HIP=on", "ROCm with hipBLAS"),
}


@dataclass(frozen=True)
class Installation:
    """`from_clone` means that the set-up of a clone made this environment, and can change it."""

    shell: str
    version: str
    from_clone: bool

    def prebuilt(self, variant: str) -> str:
        if self.from_clone:
            return self._python("scripts.bootstrap --backend auto")
        return self._pip(f"--only-binary :all: --index-url {INDEX}/{variant}")

    def compiled(self, flags: Sequence[str]) -> str:
        if self.from_clone:
            return self._python("scripts.bootstrap --build source")
        arguments = " ".join([*flags, "-DGGML_RPC=on"])
        install = self._pip("--no-binary llama-cpp-python")
        if self.shell in ("powershell", "pwsh"):
            return f'$env:CMAKE_ARGS = "{arguments}"; {install}'
        if self.shell == "cmd":
            return f'set "CMAKE_ARGS={arguments}" && {install}'
        return f'env CMAKE_ARGS="{arguments}" {install}'

    def _pip(self, options: str) -> str:
        anew = "--force-reinstall --no-deps --no-cache-dir"
        return self._python(f"pip install {anew} {options} llama-cpp-python=={self.version}")

    def _python(self, module: str) -> str:
        if self.shell in ("powershell", "pwsh"):
            return f'& "{sys.executable}" -m {module}'
        python = f'"{sys.executable}"' if self.shell == "cmd" else shlex.quote(sys.executable)
        return f"{python} -m {module}"


@dataclass(frozen=True)
class Finding:
    problem: str
    command: str | None
    about_gpu: bool


def examine() -> list[Finding]:
    from localspec.backend import devices, kernels, native
    from localspec.backend.chat import shim

    here = Installation(_shell(), native.VERSION, Path(sys.prefix, "localspec-setup").exists())
    findings = diagnose(devices.backends(), bool(devices.gpus()), hardware.gpu_vendors(), here)
    if isinstance(ours := kernels.start(), kernels.Absent):
        problem = f"localspec's own CPU kernels, which are faster, are not in use. {ours.reason}"
        findings.append(Finding(problem, None, False))
    try:
        shim.require()
    except shim.Absent as absent:
        findings.append(Finding(f"Tools cannot be used without the shim. {absent}", None, False))
    return findings


def diagnose(
    backends: Sequence[str], has_gpu: bool, vendors: Sequence[str], here: Installation
) -> list[Finding]:
    for_gpu = [backend for backend in backends if backend in _COMPILING]
    if vendors and not has_gpu:
        return [_unused_gpu(vendors[0], for_gpu, here)]
    if "RPC" in backends:
        return []
    tools = " and ".join(["a C++ compiler", *(_COMPILING[backend][1] for backend in for_gpu)])
    problem = (
        "This build has no RPC, which only `worker` and --rpc need. No prebuilt one has it; "
        f"with {tools}, this compiles one:"
    )
    return [Finding(problem, here.compiled([_COMPILING[name][0] for name in for_gpu]), False)]


def _unused_gpu(vendor: str, backends: Sequence[str], here: Installation) -> Finding:
    found = f"This machine has an {vendor} GPU"
    if vendor == "Apple" and platform.machine() == "x86_64":
        problem = f"{found}, but this Python is for Intel. Install localspec with an arm64 Python."
        return Finding(problem, None, True)
    fitting = {"NVIDIA": "CUDA", "AMD": "ROCm", "Apple": "Metal"}.get(vendor), "Vulkan"
    if backend := next((name for name in backends if name in fitting), None):
        return Finding(f"{found}, but {backend} finds none. Update its driver.", None, True)
    problem = f"{found} that this build cannot use. This installs a prebuilt one that can"
    if vendor == "Apple":
        return Finding(f"{problem}:", here.prebuilt("metal"), True)
    return Finding(f"{problem}, given a driver with Vulkan:", here.prebuilt("vulkan"), True)


def _shell() -> str:
    if platform.system() != "Windows":
        return PurePath(os.environ.get("SHELL", "sh")).name
    names = (PurePath(parent.name()).stem.lower() for parent in psutil.Process().parents())
    return next((name for name in names if name in ("cmd", "powershell", "pwsh", "bash")), "pwsh")
