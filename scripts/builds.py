"""Lists the builds of llama.cpp that may suit this machine, best first. Standard library only."""

import ctypes
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

FLAGS = {
    "cpu": "-DGGML_METAL=off",
    "cuda": "-DGGML_CUDA=on",
    "metal": "-DGGML_METAL=on",
    "vulkan": "-DGGML_VULKAN=on",
    "rocm": "-DGGML_HIP=on",
}
CARDS = Path("/sys/class/drm")
_GPU_VENDORS = ("0x10de", "0x1002", "0x8086")  # NVIDIA, AMD and Intel
# The CUDA wheels leave out these libraries. cuBLAS 12.8 is the first to know Blackwell cards.
_RUNTIMES = {
    "cu130": ("nvidia-cuda-runtime==13.0.*", "nvidia-cublas==13.1.*", "nvidia-cuda-nvrtc"),
    "cu132": ("nvidia-cuda-runtime==13.2.*", "nvidia-cublas==13.4.*", "nvidia-cuda-nvrtc"),
    **dict.fromkeys(
        ("cu125", "cu124"),
        (
            "nvidia-cuda-runtime-cu12==12.8.*",
            "nvidia-cublas-cu12==12.8.*",
            "nvidia-cuda-nvrtc-cu12",
        ),
    ),
}
# A CUDA wheel has the instructions of whichever machine built it, and these were built apart.
_NEIGHBOURS = {"cu130": "cu132", "cu125": "cu124"}
# Microsoft's C++ and OpenMP libraries. No wheel for Windows brings them, and nor does Python.
_WINDOWS_LIBRARIES = ("msvcp140.dll", "vcomp140.dll")
# The least driver and compute capability of each.
_CUDA_NEEDS = {"cu130": (580, 7.5), "cu125": (525, 6.0)}


@dataclass(frozen=True)
class Build:
    """A build of llama.cpp: prebuilt, from the index named `variant`, or compiled with `flags`."""

    backend: str
    variant: str = ""
    flags: str = ""

    def __str__(self) -> str:
        name = self.backend.title() if self.backend in ("metal", "vulkan") else self.backend.upper()
        return f"{'prebuilt' if self.variant else 'compiled'} llama.cpp for {name}"

    @property
    def runtime(self) -> tuple[str, ...]:
        return _RUNTIMES.get(self.variant, ())

    @property
    def neighbour(self) -> "Build | None":
        """What to try next, if this processor lacks instructions that the wheel uses."""
        variant = _NEIGHBOURS.get(self.variant)
        return Build(self.backend, variant) if variant else None


def candidates(backend: str = "", flags: str = "") -> list[Build]:
    """With no `backend`, every way to a GPU comes before the CPU, even one that compiles."""
    if backend:
        return [*_prebuilt(backend), Build(backend, flags=flags)]
    gpu = []
    if platform.system() == "Darwin":
        if platform.machine() == "arm64":
            gpu = candidates("metal", flags)
    elif nvidia_cards():
        compiled = [Build("cuda", flags=flags)] if nvcc() else []
        gpu = [*_prebuilt("cuda"), *_prebuilt("vulkan"), *compiled]
    elif platform.system() == "Windows" or _has_card():
        gpu = _prebuilt("vulkan")
    return [*gpu, *candidates("cpu", flags)]


def nvidia_cards() -> list[tuple[int, float]]:
    """The driver's version and the compute capability of each NVIDIA card."""
    listing = _nvidia_smi()[1]
    found = re.findall(r"^(\d+)[\d.]*, (\d+\.\d+)", listing, re.MULTILINE)
    return [(int(driver), float(capability)) for driver, capability in found]


def nvidia_error() -> str:
    """What `nvidia-smi` says if it fails, as it does from a driver's upgrade to the next boot."""
    failed, words = _nvidia_smi()
    return " ".join(words.split()) if failed else ""


def missing_windows_libraries() -> list[str]:
    return [name for name in _WINDOWS_LIBRARIES if platform.system() == "Windows" and _lacks(name)]


def nvcc() -> str | None:
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin:/opt/cuda/bin")


def _prebuilt(backend: str) -> list[Build]:
    if backend == "cuda":
        cards = nvidia_cards()
        fitting = (
            Build(backend, variant)
            for variant, (min_driver, min_capability) in _CUDA_NEEDS.items()
            if all(
                driver >= min_driver and capability >= min_capability
                for driver, capability in cards
            )
        )
        return list(fitting)[:1]  # Each is a download of a gigabyte or so.
    if backend == "metal":  # The binding turns Metal on in all its builds for macOS.
        return [Build(backend, "metal"), Build(backend, "cpu")]
    if backend == "rocm":
        return [Build(backend, "hip-radeon" if platform.system() == "Windows" else "rocm72")]
    if backend == "cpu" and platform.system() == "Windows":
        # Its CPU wheel too has its builder's instructions. That for Vulkan needs only AVX2.
        return [Build(backend, "cpu"), Build(backend, "vulkan")]
    return [Build(backend, backend)]


def _lacks(library: str) -> bool:
    try:
        ctypes.CDLL(library, winmode=0)  # As the binding searches.
    except OSError:
        return True
    return False


def _has_card() -> bool:
    vendors = CARDS.glob("card*/device/vendor")
    return any(vendor.read_text("ascii").strip() in _GPU_VENDORS for vendor in vendors)


def _nvidia_smi() -> tuple[bool, str]:
    if not (program := shutil.which("nvidia-smi")):
        return False, ""
    query = [program, "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        done = subprocess.run(
            query, capture_output=True, encoding="locale", errors="replace", timeout=20
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return True, str(error)
    return bool(done.returncode), done.stdout + done.stderr
