"""Builds the test driver for any instruction set: natively, for QEMU, or on SIMDe."""

import functools
import os
import shutil
from pathlib import Path

from filelock import FileLock

from localspec.backend import kernels as device
from localspec.backend.kernels import library
from scripts import kernels, native, source, toolchain
from scripts.kernels import ISAS, SOURCES
from scripts.toolchain import Toolchain
from tests.support.toolchain import CACHE, need, real_cache

HERE = Path(__file__).parent
ALL_ISAS = [name for isas in ISAS.values() for name in isas]
_CROSS, _QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
_MISSING = "Emulation needs qemu-user, g++-aarch64-linux-gnu and libsimde-dev."
_SANITIZED = os.environ.get("LOCALSPEC_TEST_SANITIZED", "")
THREADS = 16 if _SANITIZED == "thread" else 3


def tested_isas():
    """All sets share their work among threads alike, so one serves the thread sanitizer."""
    return _native_isas()[:1] if _SANITIZED == "thread" else ALL_ISAS


def is_emulated(name):
    """`LOCALSPEC_TEST_EMULATED` makes it emulate an x86 set that the processor has."""
    forced = os.environ.get("LOCALSPEC_TEST_EMULATED") and name in ISAS["x86_64"]
    return bool(forced) or name not in _native_isas()


def command_for(name):
    if _SANITIZED == "thread":
        own = next(isas[name] for isas in ISAS.values() if name in isas)
        return [
            _driver(name, toolchain.find(), ["-O1", "-g1", "-fsanitize=thread", *own], name),
            name,
        ]
    if not is_emulated(name):
        return [_driver("native", toolchain.find(), kernels.SANITIZERS * bool(_SANITIZED)), name]
    if name in ISAS["aarch64"]:
        need(shutil.which(_CROSS) and shutil.which(_QEMU), _MISSING)
        driver = _driver(name, Toolchain([_CROSS], "linux", "aarch64"), ["-static"])
        return [_QEMU, "-cpu", "max", driver, name]
    need(Path("/usr/include/simde").exists(), _MISSING)
    flags = ["-isystem", f"{HERE}/emulated", "-Wno-psabi"]
    return [_driver(name, toolchain.find(), flags, only_isa=name), name]


@functools.cache
def _native_isas():
    return device.usable_isas(library.load())


def _driver(label, compiler, flags, only_isa=None):
    own = [path for path in sorted(HERE.rglob("*")) if path.suffix in (".cpp", ".h")]
    texts = [path.read_text("utf-8") for path in own] + _native_isas()
    key = source.digest(native.sources_digest("kernels"), compiler.identity(), *texts, *flags)
    program = CACHE / "test-drivers" / f"{label}-{key}{'.exe' * (compiler.system == 'win32')}"
    program.parent.mkdir(parents=True, exist_ok=True)
    # Several test processes may want it at once.
    with FileLock(f"{program}.lock"), real_cache():
        if not program.exists():
            _build(program, compiler, [*toolchain.STRICT, *flags], only_isa)
    return program


def _build(program, compiler, flags, only_isa):
    """Files are compiled as one, as in the library, since reading the headers takes longest."""
    ops = sorted(SOURCES.glob("cpu/ops/*.cpp"))
    apart = [path for path in ops if path.name in kernels._WITH_SYSTEM_HEADERS]
    together = [path for path in ops if path not in apart]
    if only_isa:
        apart = [path for path in apart if path.stem != "isa"]
        units = [
            kernels.isa_unit(only_isa, "-O1", *flags),
            kernels.unit([HERE / "emulated/isa.cpp"], f"-DISA={only_isa}", *flags),
        ]
    else:
        units = kernels.isa_units(compiler, *flags)
        for index, name in enumerate(ISAS[compiler.machine]):
            if compiler.machine == toolchain.this_machine() and name not in _native_isas():
                units[index] = kernels.unit([HERE / "absent.cpp"], f"-DISA={name}", *flags)
    groups = [*together, HERE / "driver.cpp"], apart
    units += [kernels.unit(group, *flags) for group in groups if group]
    compiler.link(units, [*flags, *kernels.system_libraries(compiler)], program)
