"""Runs Python for 64-bit Arm under QEMU, with this checkout, llama.cpp and the NEON kernels.

`python -m scripts.arm ARGUMENTS` passes them to it. The tools and the builds are cached.
Standard library only.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from scripts import llama, native, source
from scripts.toolchain import STRICT, Toolchain

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
TOOLS = (COMPILER, QEMU, "micromamba", "cmake", "ninja")
# Debian's cross compiler keeps the C library for Arm here.
_SYSTEM = "/usr/aarch64-linux-gnu"
_PLATFORMS = ("manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 35)))
# Only results are tested, so the build is made as short as can be.
_FLAGS = (
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
    f"-DCMAKE_CXX_COMPILER={COMPILER}",
    "-DCMAKE_C_FLAGS_RELEASE=-O0",
    "-DCMAKE_CXX_FLAGS_RELEASE=-O0",
    "-DGGML_NATIVE=off",
    "-DGGML_OPENMP=off",
    "-DGGML_LLAMAFILE=off",
    "-DLLAMA_BUILD_COMMON=off",
)


def run(*arguments: str | Path) -> int:
    """Runs that Python with these arguments, and gives its status."""
    roots = (source.ROOT / name for name in ("", "tui", "model_registry"))
    settings = {
        "PYTHONPATH": os.pathsep.join(map(str, roots)),
        "LLAMA_CPP_LIB_PATH": str(libraries()),
        "LOCALSPEC_KERNELS_FOLDER": str(kernels()),
    }
    return subprocess.run([python(), *arguments], env=os.environ | settings).returncode


def kernels() -> Path:
    folder = source.cache_folder() / f"arm-kernels-{native.sources_digest('kernels')}"
    if not (folder / native.RECORD).exists():
        native.build("kernels", folder, Toolchain([COMPILER], "linux", "aarch64"), STRICT)
    return folder


def libraries() -> Path:
    folder = source.cache_folder() / f"arm-llama-{llama.digest(source.binding_version(), *_FLAGS)}"
    if not (folder / "done").exists():
        print("Compiling llama.cpp for Arm. This takes some minutes, once.", flush=True)
        llama.build(llama.source(), folder, "cpu", "llama", _FLAGS)
        (folder / "done").touch()
    return folder / "bin"


def python() -> Path:
    """A program that starts the emulator, so that it also serves for child processes."""
    version = "{}.{}".format(*sys.version_info)
    constraints = source.ROOT / "constraints.txt"
    key = source.digest(version, constraints.read_text("utf-8"))
    prefix = source.cache_folder() / f"arm-python-{key}"
    wrapper = prefix / "bin/emulated-python"
    if wrapper.exists():
        return wrapper
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ("--platform", "linux-aarch64", "--override-channels", "-c", "conda-forge")
    create = ("micromamba", "create", "--yes", "--quiet", "-p", str(prefix))
    llama.run([*create, *channel, f"python={version}"])

    project = tomllib.loads((source.ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = [each for each in project["dependencies"] if each != source.requirement()]
    packages = prefix / f"lib/python{version}/site-packages"
    install = (sys.executable, "-m", "pip", "install", "--quiet", "--only-binary", ":all:")
    target = ("--target", str(packages), *(f"--platform={name}" for name in _PLATFORMS))
    # The binding has no wheel: its Python files are copied, and it needs two more packages.
    llama.run([*install, *target, "-c", constraints, *wanted, "diskcache", "jinja2"])
    shutil.copytree(llama.source() / "llama_cpp", packages / "llama_cpp")

    emulator = shlex.join([QEMU, "-cpu", "neoverse-n1", "-L", _SYSTEM])
    real = shlex.quote(str(prefix / f"bin/python{version}"))
    wrapper.write_text(f'#!/bin/sh\nexec {emulator} -0 "$0" {real} "$@"\n', "utf-8")
    wrapper.chmod(0o755)
    return wrapper


if __name__ == "__main__":
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        sys.exit(f"Install {', '.join(missing)}. `make emulators` has those that are Debian's.")
    sys.exit(run(*sys.argv[1:]))
