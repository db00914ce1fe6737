"""Compiles the CPU kernels. Standard library only.

`python -m scripts.kernels` rebuilds them in the checkout, with warnings as errors. `CXX` chooses
the compiler.
"""

import argparse
import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from scripts.source import GGML_VERSION, ROOT, BuildError, binding_version, headers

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
# llama.cpp's symbols stay undefined, to be found in whichever copy has been loaded.
LATE_BINDING = ["-fvisibility=hidden", "-DGGML_SHARED", "-shared"]
if sys.platform == "darwin":
    LATE_BINDING.append("-Wl,-undefined,dynamic_lookup")


@dataclass(frozen=True)
class Unit:
    """A source file, and the flags that are its own."""

    source: Path
    flags: Sequence[str] = ()


def sources_digest() -> str:
    files = sorted([Path(__file__), *SOURCES.rglob("*.cpp"), *SOURCES.rglob("*.h")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def is_stale() -> bool:
    """Whether the checkout's library is missing, or is of other sources."""
    record = SOURCES / RECORD
    return not ((SOURCES / LIBRARY).exists() and sources_digest() in record.read_text())


def set_unit(name: str, flags: Sequence[str]) -> Unit:
    return Unit(SOURCES / "compute/set.cpp", (f"-DSET={name}", f"-DSET_{name}", *flags))


def find_compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise BuildError(f"the compiler {compiler[0]} was not found. Install one, then localspec.")
    return compiler


def link(compiler: Sequence[str], units: Sequence[Unit], flags: Sequence[str], to: Path) -> None:
    """Compiles the units side by side, and replaces `to` whole."""
    failure = f"{compiler[0]} could not compile the code (it needs GCC 11 or Clang 14)"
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
    return recorded(
        folder,
        [LIBRARY],
        sources_digest(),
        lambda: {"ggml": _compile(folder / LIBRARY, flags, python)},
    )


def recorded(
    folder: Path, libraries: Iterable[str], sources: str, make: Callable[[], dict[str, str] | None]
) -> str | None:
    """Runs `make`, and records what it gives. If it fails, no library is left."""
    record = {"version": 1, "binding": binding_version(), "sources": sources}
    problem = None
    try:
        record.update(make() or {})
    except BuildError as error:
        for name in libraries:
            (folder / name).unlink(missing_ok=True)
        problem = str(error)
        record["problem"] = problem.partition("\n")[0]
    (folder / RECORD).write_text(json.dumps(record))
    return problem


def _compile(library: Path, flags: Sequence[str], python: str) -> str:
    """Gives the version of ggml that the library is for."""
    machine = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
    if os.name != "posix" or machine not in SETS:
        raise BuildError(f"there are none for {platform.system()} on {machine}.")
    compiler, include = find_compiler(), headers(python)
    units = [Unit(path) for part in ("ops", "device") for path in (SOURCES / part).glob("*.cpp")]
    units += [set_unit(name, own) for name, own in SETS[machine].items()]
    link(compiler, units, ["-isystem", str(include), *LATE_BINDING, *flags], library)
    return (include / GGML_VERSION).read_text()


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
