"""Detects a llama.cpp build that cannot use this machine's GPU, and gives the command to fix it."""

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
    """The environment that localspec runs in. `from_clone` means that a clone's set-up made it."""

    shell: str
    version: str
    from_clone: bool

    def install_command(self, variant: str) -> str:
        """The shell command that installs this variant of the prebuilt llama.cpp."""
        module = (
            "pip install --force-reinstall --no-deps --no-cache-dir --only-binary :all: "
            f"--index-url {INDEX}/{variant} llama-cpp-python=={self.version}"
        )
        if self.from_clone:
            module = "scripts.bootstrap --backend auto"
        if self.shell in ("powershell", "pwsh"):
            return f'& "{sys.executable}" -m {module}'
        python = f'"{sys.executable}"' if self.shell == "cmd" else shlex.quote(sys.executable)
        return f"{python} -m {module}"


@dataclass(frozen=True)
class Finding:
    """A problem with the installation, and the command that fixes it if there is one."""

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
    suitable = {"NVIDIA": "CUDA", "AMD": "ROCm", "Apple": "Metal"}.get(vendor), "Vulkan"
    if backend := next((name for name in backends if name in suitable), None):
        return Finding(f"{found}, but {backend} finds none. Update its driver.", None, True)
    problem = f"{found} that this build cannot use. This installs a prebuilt one that can"
    if vendor == "Apple":
        return Finding(f"{problem}:", here.install_command("metal"), True)
    return Finding(f"{problem}, given a driver with Vulkan:", here.install_command("vulkan"), True)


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
