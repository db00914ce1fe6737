"""Builds the test driver for any instruction set: natively, for QEMU, or on SIMDe."""

import functools
import os
import shutil
from pathlib import Path

from localspec.backend import kernels as device
from localspec.backend.kernels import library
from scripts import kernels, native, source, toolchain
from scripts.kernels import SETS, SOURCES
from scripts.toolchain import Toolchain
from tests.support.toolchain import CACHE, need, real_cache

HERE = Path(__file__).parent
ALL_SETS = [name for sets in SETS.values() for name in sets]
_CROSS, _QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
_MISSING = "Emulation needs qemu-user, g++-aarch64-linux-gnu and libsimde-dev."
_SANITIZED = os.environ.get("LOCALSPEC_TEST_SANITIZED", "")
THREADS = 16 if _SANITIZED == "thread" else 3


def tested_sets():
    """All sets share their work among threads alike, so one serves the thread sanitizer."""
    return _native_sets()[:1] if _SANITIZED == "thread" else ALL_SETS


def is_emulated(name):
    """`LOCALSPEC_TEST_EMULATED` makes it emulate an x86 set that the processor has."""
    forced = os.environ.get("LOCALSPEC_TEST_EMULATED") and name in SETS["x86_64"]
    return bool(forced) or name not in _native_sets()


def command_for(name):
    if _SANITIZED == "thread":
        own = next(sets[name] for sets in SETS.values() if name in sets)
        return [
            _driver(name, toolchain.find(), ["-O1", "-g1", "-fsanitize=thread", *own], name),
            name,
        ]
    if not is_emulated(name):
        return [_driver("native", toolchain.find(), kernels.SANITIZERS * bool(_SANITIZED)), name]
    if name in SETS["aarch64"]:
        need(shutil.which(_CROSS) and shutil.which(_QEMU), _MISSING)
        driver = _driver(name, Toolchain([_CROSS], "linux", "aarch64"), ["-static"])
        return [_QEMU, "-cpu", "max", driver, name]
    need(Path("/usr/include/simde").exists(), _MISSING)
    flags = ["-isystem", f"{HERE}/emulated", "-Wno-psabi"]
    return [_driver(name, toolchain.find(), flags, only_set=name), name]


@functools.cache
def _native_sets():
    return device.usable_sets(library.load())


def _driver(label, compiler, flags, only_set=None):
    own = [path for path in sorted(HERE.rglob("*")) if path.suffix in (".cpp", ".h")]
    texts = [path.read_text("utf-8") for path in own]
    key = source.digest(native.sources_digest("kernels"), compiler.identity(), *texts, *flags)
    program = CACHE / "test-drivers" / f"{label}-{key}{'.exe' * (compiler.system == 'win32')}"
    if program.exists():
        return program
    program.parent.mkdir(parents=True, exist_ok=True)
    flags = [*toolchain.STRICT, *flags]
    with real_cache():
        ops = [path for path in SOURCES.glob("ops/*.cpp") if not (only_set and path.stem == "sets")]
        units = [kernels.unit(path, *flags) for path in (HERE / "driver.cpp", *ops)]
        if only_set:
            units.append(kernels.set_unit(only_set, "-O1", *flags))
            units.append(kernels.unit(HERE / "emulated/sets.cpp", f"-DSET={only_set}", *flags))
        else:
            units += kernels.set_units(compiler, *flags)
        compiler.link(units, [*flags, *kernels.system_libraries(compiler)], program)
    return program
