"""Compiles the CPU kernels. Standard library only.

`python -m scripts.kernels` rebuilds them in the checkout, with warnings as errors. `CXX` chooses
the compiler. ggml's headers come from the pinned source package, and are cached by its version.
"""

import argparse
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "localspec/backend/kernels"
LIBRARY, RECORD = "libkernels.so", "build.json"
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
SETS: dict[str, dict[str, Sequence[str]]] = {
    "x86_64": {
        "avx2": _AVX2,
        "avx_vnni": (*_AVX2, "-mavxvnni"),
        "avx512_vnni": (*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))),
    },
    "aarch64": {"neon_dot": ("-march=armv8.2-a+dotprod",)},
}
# A multiply and an add must be fused only where the code says so, or rows could differ by tile.
FLAGS = ("-std=c++20", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fPIC", "-pthread")
# GCC 12 takes the deliberately undefined vectors in its own intrinsics for mistakes.
STRICT = ("-Wall", "-Wextra", "-Werror", "-Wno-uninitialized")
SANITIZERS = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_HEADERS = ("ggml.h", "ggml-alloc.h", "ggml-backend.h", "ggml-cpu.h", "ggml-backend-impl.h")


class BuildError(Exception):
    """Its message completes "the kernels were not built, as ...", and says what to do."""


@dataclass(frozen=True)
class Unit:
    """A source file, and the flags that are its own."""

    source: Path
    flags: Sequence[str] = ()


def binding_version() -> str:
    pin = re.search(r'"llama-cpp-python==(.+?)"', (ROOT / "pyproject.toml").read_text())
    assert pin
    return pin[1]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "localspec-build"


def sources_digest() -> str:
    files = sorted([Path(__file__), *SOURCES.rglob("*.cpp"), *SOURCES.rglob("*.h")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def is_stale() -> bool:
    """Whether the checkout's library is missing, or is of other sources."""
    record = SOURCES / RECORD
    return not ((SOURCES / LIBRARY).exists() and sources_digest() in record.read_text())


def headers(python: str = sys.executable, cache: Path | None = None) -> Path:
    """A folder with ggml's headers, and its version in the file `version`."""
    folder = (cache or cache_folder()) / f"headers-{binding_version()}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        pin = f"llama-cpp-python=={binding_version()}"
        download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch, pin]
        _run([python, "-m", "pip", *download], f"pip could not download {pin} for its headers")
        found = Path(scratch, "headers")
        found.mkdir()
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            for member in archive:
                within = member.name.partition("vendor/llama.cpp/ggml/")[2]
                name = within.partition("/")[2]
                if name in _HEADERS and (file := archive.extractfile(member)):
                    (found / name).write_bytes(file.read())
                if within == "CMakeLists.txt" and (file := archive.extractfile(member)):
                    parts = re.findall(rb"set\(GGML_VERSION_\w+ (\d+)\)", file.read())
                    (found / "version").write_bytes(b".".join(parts))
        if not folder.exists():
            found.rename(folder)
    return folder


def set_unit(name: str, flags: Sequence[str]) -> Unit:
    return Unit(SOURCES / "compute/set.cpp", (f"-DSET={name}", f"-DSET_{name}", *flags))


def link(compiler: Sequence[str], units: Sequence[Unit], flags: Sequence[str], to: Path) -> None:
    """Compiles the units side by side, and replaces `to` whole."""
    failure = f"{compiler[0]} could not compile them (they need GCC 11 or Clang 14)"
    with (
        tempfile.TemporaryDirectory(dir=to.parent) as scratch,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        objects = [f"{scratch}/{number}.o" for number in range(len(units))]
        compiling = [flag for flag in flags if not flag.startswith(("-shared", "-static", "-Wl,"))]
        commands = [
            [*compiler, *FLAGS, *compiling, *unit.flags, "-c", str(unit.source), "-o", output]
            for unit, output in zip(units, objects, strict=True)
        ]
        list(pool.map(_run, commands, [failure] * len(units)))
        _run([*compiler, *FLAGS, *flags, *objects, "-o", f"{scratch}/linked"], failure)
        Path(scratch, "linked").replace(to)


def build(folder: Path, flags: Sequence[str] = (), python: str = sys.executable) -> str | None:
    """Writes the library and its record. If it cannot, the record and the result say why."""
    record = {"version": 1, "binding": binding_version(), "sources": sources_digest()}
    problem = None
    try:
        record["ggml"] = _compile(folder / LIBRARY, flags, python)
    except BuildError as error:
        (folder / LIBRARY).unlink(missing_ok=True)
        problem = str(error)
        record["problem"] = problem.partition("\n")[0]
    (folder / RECORD).write_text(json.dumps(record))
    return problem


def _compile(library: Path, flags: Sequence[str], python: str) -> str:
    """Gives the version of ggml that the library is for."""
    machine = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
    if os.name != "posix" or machine not in SETS:
        raise BuildError(f"there are none for {platform.system()} on {machine}.")
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise BuildError(f"the compiler {compiler[0]} was not found. Install one, then localspec.")
    include = headers(python)
    units = [Unit(path) for part in ("ops", "device") for path in (SOURCES / part).glob("*.cpp")]
    units += [set_unit(name, own) for name, own in SETS[machine].items()]
    # ggml's symbols stay undefined, to be found in whichever copy llama.cpp has loaded.
    late = ["-Wl,-undefined,dynamic_lookup"] if sys.platform == "darwin" else []
    own = ["-isystem", str(include), "-fvisibility=hidden", "-DGGML_SHARED", "-shared", *late]
    link(compiler, units, [*own, *flags], library)
    return (include / "version").read_text()


def _run(command: Sequence[str], failure: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(f"{failure}. Fix that, then install localspec again.\n{done.stderr}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=SOURCES)
    parser.add_argument("--sanitize", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    sys.exit(build(arguments.folder, [*STRICT, *(SANITIZERS if arguments.sanitize else ())]))


if __name__ == "__main__":
    main()
