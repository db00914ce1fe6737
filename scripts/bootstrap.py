"""Creates `.venv` with a llama.cpp that is compiled for this machine. Standard library only.

`LOCALSPEC_BACKEND` (cpu, cuda, metal, vulkan or rocm) overrides the choice of back end, and
`CMAKE_ARGS` adds flags.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("localspec needs Python 3.11 or later. Try: make PYTHON=python3.12 chat")

from scripts import kernels, source

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
MARKER = VENV / "localspec-setup"
CONSTRAINTS = ROOT / "constraints.txt"
FLAGS = {
    "cpu": "-DGGML_METAL=off",
    "cuda": "-DGGML_CUDA=on",
    "metal": "-DGGML_METAL=on",
    "vulkan": "-DGGML_VULKAN=on",
    "rocm": "-DGGML_HIP=on",
}


def choose_backend(before: str) -> tuple[str, str]:
    """The back end, and why. `before` is that of the present build, if any."""
    if asked := os.environ.get("LOCALSPEC_BACKEND", "").lower():
        if asked not in FLAGS:
            sys.exit(f"LOCALSPEC_BACKEND is {asked}. Choose from: {', '.join(FLAGS)}.")
        return asked, "as LOCALSPEC_BACKEND asks"
    if before in ("vulkan", "rocm"):
        return before, "as before"
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return "metal", "this is Apple Silicon"
    listing = _run("nvidia-smi", "-L")
    if listing and listing.returncode:
        # An upgraded driver fails so until the next boot, which is no reason to rebuild.
        print("nvidia-smi fails:", *(listing.stdout + listing.stderr).split())
        print("Restart the machine, or mend NVIDIA's driver.", flush=True)
        return ("cuda", "as before") if before == "cuda" else ("cpu", "NVIDIA's driver fails")
    if not (listing and "GPU" in listing.stdout):
        return "cpu", "no NVIDIA GPU or Apple Silicon was found"
    if not _nvcc():
        return "cpu", "there is an NVIDIA GPU, but the CUDA toolkit (nvcc) is not installed"
    return "cuda", "an NVIDIA GPU and the CUDA toolkit were found"


def cmake_args(backend: str) -> str:
    extra = os.environ.get("CMAKE_ARGS", "")
    return f"{FLAGS[backend]} -DGGML_RPC=on -DLLAVA_BUILD=OFF {extra}".strip()


def wheel_folder(backend: str) -> Path:
    """pip's own cache ignores build flags, so ours is keyed by version, flags and processor."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    brand = None if features else _run("sysctl", "-n", "machdep.cpu.brand_string")
    processor = brand.stdout if brand else features
    key = _digest(_requirement(), cmake_args(backend), platform.machine(), processor)
    return source.cache_folder() / f"{backend}-{key}"


def build_wheel(backend: str) -> Path:
    folder = wheel_folder(backend)
    if wheel := next(folder.glob("*.whl"), None):
        print("Using the build of llama.cpp that is cached in", folder, flush=True)
        return wheel
    print("Compiling llama.cpp. This takes 5 to 15 minutes, once; CUDA takes longer.", flush=True)
    settings = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count() or 2), **os.environ}
    settings["CMAKE_ARGS"] = cmake_args(backend)
    if backend == "cuda" and (nvcc := _nvcc()):
        settings.setdefault("CUDACXX", nvcc)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source_only = ("--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python")
        _pip("wheel", *source_only, "-w", scratch, _requirement(), env=settings)
        built = next(Path(scratch).glob("*.whl"))
        return built.replace(folder / built.name)


def present() -> tuple[str, str]:
    """The back end of `.venv` and the digest of its inputs, which are empty if there is none."""
    backend, _, inputs = (MARKER.read_text() if MARKER.exists() else "").partition(" ")
    return backend, inputs


def main() -> None:
    made_with, made_from = present()
    backend, reason = choose_backend(made_with)
    pins = (ROOT / "pyproject.toml").read_text(), CONSTRAINTS.read_text()
    inputs = _digest(str(ROOT), str(wheel_folder(backend)), *pins)
    if made_from != inputs:
        install(backend, reason)
        MARKER.write_text(f"{backend} {inputs}")
    elif kernels.is_stale():
        print("Compiling localspec's CPU kernels.", flush=True)
        if problem := kernels.build(kernels.SOURCES, python=str(PYTHON)):
            print("They were not built, as", problem)


def install(backend: str, reason: str) -> None:
    print(f"Setting up localspec with the {backend.upper()} back end: {reason}.", flush=True)
    if subprocess.run([sys.executable, "-m", "venv", str(VENV)]).returncode:
        sys.exit("Cannot create .venv. On Debian or Ubuntu, install python3-venv first.")
    _pip("install", "--force-reinstall", "--no-deps", str(build_wheel(backend)))
    print("Installing the other packages, and compiling the CPU kernels.", flush=True)
    _pip("install", "-c", str(CONSTRAINTS), "-e", f"{ROOT}[dev]")


def _requirement() -> str:
    return next(pin for pin in CONSTRAINTS.read_text().split() if pin.startswith("llama-cpp"))


def _nvcc() -> str | None:
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin:/opt/cuda/bin")


def _pip(*arguments: str, env: dict[str, str] | None = None) -> None:
    command = [str(PYTHON), "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    if subprocess.run(command, env=env).returncode:
        sys.exit("Set-up failed; see above. It needs a C++ compiler and a network connection.")


def _run(*command: str) -> subprocess.CompletedProcess[str] | None:
    found = shutil.which(command[0])
    return subprocess.run(command, capture_output=True, text=True) if found else None


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


if __name__ == "__main__":
    main()
