"""Builds libkernels: the CPU kernels, top-k on a GPU, the native parts of a step, and RPC.

Standard library only.
"""

from collections.abc import Sequence
from pathlib import Path

from scripts import vendored
from scripts.source import ROOT
from scripts.toolchain import Toolchain, Unit

SOURCES = ROOT / "localspec/csrc"
FOLDERS = ("cpu", "ggml_backend", "step")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
ISAS: dict[str, dict[str, Sequence[str]]] = {
    "x86_64": {
        "avx2": _AVX2,
        "avx_vnni": (*_AVX2, "-mavxvnni"),
        "avx512_vnni": (*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))),
    },
    "aarch64": {"neon_dot": ("-march=armv8.2-a+dotprod",)},
}
# zig has names of its own for processors.
_ZIG_FLAGS = {"-march=armv8.2-a+dotprod": "-mcpu=baseline+v8_2a+dotprod"}
# A multiply and an add must be fused only where the code says so, or rows could differ by tile.
FLAGS = ("-std=c++20", "-O3", "-ffp-contract=off", "-fno-trapping-math")
# A folder's files are compiled as one, but for these, as Windows's headers define common names.
_WITH_SYSTEM_HEADERS = ("isa.cpp", "pages.cpp")
SANITIZERS = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def unit(sources: Sequence[Path], *flags: str) -> Unit:
    """Files that are compiled as one, and may include our headers and llama.cpp's."""
    includes = "-isystem", str(vendored.folder()), "-I", str(SOURCES)
    return Unit(sources, [*FLAGS, *includes, *flags])


def isa_unit(name: str, *flags: str) -> Unit:
    return unit([SOURCES / "cpu/compute/isa_kernels.cpp"], f"-DISA={name}", f"-DISA_{name}", *flags)


def isa_units(toolchain: Toolchain, *flags: str) -> list[Unit]:
    """A unit for each instruction set of the toolchain's architecture."""
    spellings = _ZIG_FLAGS if toolchain.is_zig else {}
    return [
        isa_unit(name, *(spellings.get(flag, flag) for flag in own), *flags)
        for name, own in ISAS.get(toolchain.machine, {}).items()
    ]


def system_libraries(toolchain: Toolchain) -> Sequence[str]:
    """Windows has sockets, and waiting on an address, in libraries of their own."""
    return ("-lws2_32", "-lapi-ms-win-core-synch-l1-2-0") if toolchain.system == "win32" else ()


def link(toolchain: Toolchain, library: Path, flags: Sequence[str]) -> None:
    imports = SOURCES / "ggml_backend/imports.h"
    own = isa_units(toolchain, *flags)
    folders = {"cpu/ops": (), "ggml_backend": ("-include", str(imports)), "step": ()}
    for folder, more in folders.items():
        files = sorted(SOURCES.glob(f"{folder}/*.cpp"))
        apart = [path for path in files if path.name in _WITH_SYSTEM_HEADERS]
        together = [path for path in files if path not in apart]
        own += [unit(group, *more, *flags) for group in (together, apart) if group]
    rpc = [vendored.folder() / f"ggml-rpc/{name}.cpp" for name in ("ggml-rpc", "log", "transport")]
    objects = vendored.objects(toolchain, [Unit([imports, *rpc], ["-std=c++20", "-O2"])])
    toolchain.link_library([*own, *objects], [*flags, *system_libraries(toolchain)], library)
