"""Downloads or compiles the wheel of a build, and caches it. Standard library only."""

import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts import builds, source
from scripts.builds import Build

INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
INDEX_SECONDS = 8
_TOOLS = {
    "cuda": "the CUDA toolkit",
    "metal": "Xcode's command line tools",
    "vulkan": "the Vulkan SDK",
    "rocm": "ROCm with hipBLAS",
}


class Unusable(Exception):
    """A build cannot be used. The message says why."""


class Unreachable(Unusable):
    """The index cannot be reached, so no other prebuilt wheel can be downloaded either."""


class WrongProcessor(Unusable):
    """The wheel was built for a newer processor."""


def index() -> str:
    return (os.environ.get("LOCALSPEC_WHEEL_INDEX") or INDEX).rstrip("/")


def cmake_args(build: Build) -> str:
    return f"{builds.FLAGS[build.backend]} -DLLAMA_OPENSSL=off {build.flags}".strip()


def folder(build: Build) -> Path:
    """pip's own cache ignores build flags, so ours is keyed by version, flags and processor."""
    if build.variant:
        key = source.digest(source.requirement(), platform.machine())
        return source.cache_folder() / f"prebuilt-{build.variant}-{key}"
    key = source.digest(source.requirement(), cmake_args(build), platform.machine(), _processor())
    return source.cache_folder() / f"{build.backend}-{key}"


def cached(build: Build) -> Path | None:
    return next(folder(build).glob("*.whl"), None)


def obtain(build: Build, python: str) -> Path:
    if wheel := cached(build):
        print(f"Using the {build} that is cached in {wheel.parent}.", flush=True)
        return wheel
    source.cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=source.cache_folder()) as scratch:
        (_download if build.variant else _compile)(build, python, Path(scratch))
        wheel = next(Path(scratch).glob("*.whl"))
        folder(build).mkdir(exist_ok=True)
        return wheel.replace(folder(build) / wheel.name)


def pip(python: str, *arguments: object) -> list[str]:
    return [python, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]


def _download(build: Build, python: str, scratch: Path) -> None:
    print(f"Downloading the {build}.", flush=True)
    # pip would weigh the wheels of all its indexes and folders alike, so this page replaces them.
    page = f"{index()}/{build.variant}/llama-cpp-python/"
    command = pip(python, "download", "--no-index", "--no-deps", "--no-cache-dir", "-d", scratch)
    command += ["--only-binary", ":all:", "--retries", "0", "--timeout", str(INDEX_SECONDS)]
    command += ["--log", str(scratch / "log"), source.requirement()]
    done = subprocess.run(
        command,
        env=os.environ | {"PIP_FIND_LINKS": page},
        stdout=None if sys.stdout.isatty() else subprocess.DEVNULL,  # Its progress bar
        stderr=subprocess.PIPE,
        encoding="locale",
        errors="replace",
    )
    if not done.returncode:
        return
    # Only its log tells a page that cannot be had from one that lacks the wheel.
    log = (scratch / "log").read_text("utf-8", "replace") if (scratch / "log").exists() else ""
    if failure := re.search(r"Could not fetch URL \S+ (?!404)(.*) - skipping", log):
        cause = re.findall(r"\[(?:Errno|WinError) -?\d+\] ([\w ]+)|(timed out)", failure[1])
        words = "".join(cause[-1]) if cause else failure[1]
        raise Unreachable(f"{index()} cannot be reached ({words})")
    if "No matching distribution" in done.stderr:
        raise Unusable(f"{page} has no {source.requirement()} for this system")
    errors = re.findall(r"^(?:ERROR|[\w.]+Error): (.*)", done.stderr, re.MULTILINE)
    raise Unusable(f"the download failed: {errors[-1] if errors else done.stderr.strip()}")


def _compile(build: Build, python: str, scratch: Path) -> None:
    print("Compiling llama.cpp. This takes 5 to 15 minutes, once; CUDA takes longer.", flush=True)
    settings = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count() or 2), **os.environ}
    settings["CMAKE_ARGS"] = cmake_args(build)
    if build.backend == "cuda" and (nvcc := builds.nvcc()):
        settings.setdefault("CUDACXX", nvcc)
    try:
        what = source.unpack(scratch, python) if os.name == "nt" else source.requirement()
    except source.BuildError as error:
        raise Unusable(str(error)) from None
    source_only = ("--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python")
    command = pip(python, "wheel", "--quiet", *source_only, "-w", scratch, what)
    if subprocess.run(command, env=settings).returncode:
        tools = f", {_TOOLS[build.backend]}" if build.backend in _TOOLS else ""
        raise Unusable(
            f"compiling failed; see above. It needs a C++ compiler{tools} and a network connection"
        )


def _processor() -> str:
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, encoding="utf-8").stdout
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text("utf-8").splitlines() if cpuinfo.exists() else []
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")
