"""Notices a build of llama.cpp that wastes this machine, and words the command that fixes it."""

import contextlib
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
    from localspec.backend import kernels
    from localspec.backend.chat import shim
    from localspec.backend.ffi import devices, native

    here = Installation(_shell(), native.VERSION, Path(sys.prefix, "localspec-setup").exists())
    findings = diagnose(devices.backends(), bool(devices.gpus()), hardware.gpu_vendors(), here)
    shim.require()
    if not kernels.start():
        problem = (
            "localspec's own CPU kernels, which are faster, are not in use. This processor has "
            "neither AVX2 nor NEON with dot product."
        )
        findings.append(Finding(problem, None, False))
    return findings


def diagnose(
    backends: Sequence[str], has_gpu: bool, vendors: Sequence[str], here: Installation
) -> list[Finding]:
    return [_unused_gpu(vendors[0], backends, here)] if vendors and not has_gpu else []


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
    # A parent may have ended, or may not be ours to look at.
    with contextlib.suppress(OSError, psutil.Error):
        for parent in psutil.Process().parents():
            name = PurePath(parent.name()).stem.lower()
            if name in ("cmd", "powershell", "pwsh", "bash"):
                return name
    return "pwsh"
