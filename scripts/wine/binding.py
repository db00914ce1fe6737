"""Cross-compiles llama-cpp-python for Windows, in the place of its prebuilt wheel.

The DLLs have the names of the prebuilt ones. They come from GCC, so that our libraries, which come
from zig, meet another compiler's code as they do on a user's machine.
"""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

from scripts import llama, source

_PROJECT = Path(__file__).parent
COMPILER = "x86_64-w64-mingw32-{}-posix"
_RUNTIME = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll")
_FLAGS = (
    "-DCMAKE_SYSTEM_NAME=Windows",
    "-DCMAKE_SYSTEM_PROCESSOR=AMD64",
    "-DCMAKE_BUILD_TYPE=Release",
    f"-DCMAKE_C_COMPILER={COMPILER.format('gcc')}",
    f"-DCMAKE_CXX_COMPILER={COMPILER.format('g++')}",
    *(f"-D{name}=on" for name in ("BUILD_SHARED_LIBS", "LLAMA_BUILD_MTMD")),
    *(f"-DGGML_{name}=on" for name in ("RPC", "SSE42", "AVX", "AVX2", "BMI2", "F16C", "FMA")),
    *(f"-DGGML_{name}=off" for name in ("NATIVE", "OPENMP", "CCACHE")),
    *(f"-DLLAMA_{name}=off" for name in ("SUBPROCESS", "ALL_WARNINGS")),
)
_METADATA = """Metadata-Version: 2.1
Name: llama_cpp_python
Version: {version}
Requires-Dist: diskcache
Requires-Dist: jinja2
Requires-Dist: numpy
Requires-Dist: typing-extensions
"""
_WHEEL = """Wheel-Version: 1.0
Generator: localspec
Root-Is-Purelib: false
Tag: py3-none-win_amd64
"""


def wheel() -> Path:
    version = source.binding_version()
    key = llama.digest(version, (_PROJECT / "CMakeLists.txt").read_text("utf-8"), *_FLAGS)
    folder = source.cache_folder() / f"windows-{key}"
    packed = folder / f"llama_cpp_python-{version}-py3-none-win_amd64.whl"
    if not packed.exists():
        print("Compiling llama.cpp for Windows. This takes some minutes, once.", flush=True)
        tree = llama.source()
        _pack(tree, _compile(tree, folder / "build"), packed)
        shutil.rmtree(folder / "build")
    return packed


def _compile(tree: Path, build: Path) -> list[Path]:
    where = f"-DLLAMA_SOURCE={tree / 'vendor/llama.cpp'}"
    llama.run(["cmake", "-GNinja", "-S", _PROJECT, "-B", build, where, *_FLAGS])
    llama.run(["cmake", "--build", build, "--parallel", str(os.cpu_count() or 2)])
    asking = ([COMPILER.format("g++"), f"-print-file-name={name}"] for name in _RUNTIME)
    runtime = [Path(os.fsdecode(subprocess.check_output(each)).strip()) for each in asking]
    return [*build.rglob("*.dll"), *runtime]


def _pack(tree: Path, libraries: list[Path], packed: Path) -> None:
    version, scratch = source.binding_version(), packed.with_suffix(".new")
    about = f"llama_cpp_python-{version}.dist-info"
    with zipfile.ZipFile(scratch, "w") as archive:
        for module in (tree / "llama_cpp").iterdir():
            archive.write(module, f"llama_cpp/{module.name}")
        for library in libraries:
            archive.write(library, f"llama_cpp/lib/{library.name}")
        archive.writestr(f"{about}/METADATA", _METADATA.format(version=version))
        archive.writestr(f"{about}/WHEEL", _WHEEL)
        names = [*archive.namelist(), f"{about}/RECORD"]
        archive.writestr(names[-1], "".join(f"{name},,\n" for name in names))
    scratch.rename(packed)
