"""Builds the test driver for any instruction set: natively, for QEMU, or on SIMDe."""

import functools
import hashlib
import os
import shutil
from pathlib import Path

from localspec.backend import kernels as device
from scripts import kernels, source
from scripts.kernels import SETS, SOURCES, Unit
from tests.support.toolchain import CACHE, need

HERE = Path(__file__).parent
ALL_SETS = [name for sets in SETS.values() for name in sets]
_CROSS, _QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
_MISSING = "Emulation needs qemu-user, g++-aarch64-linux-gnu and libsimde-dev."
_SANITIZED = bool(os.environ.get("LOCALSPEC_TEST_SANITIZED"))


def is_emulated(name):
    """`LOCALSPEC_TEST_EMULATED` makes it emulate an x86 set that the processor has."""
    forced = os.environ.get("LOCALSPEC_TEST_EMULATED") and name in SETS["x86_64"]
    return bool(forced) or name not in _native_sets()


def command_for(name):
    if not is_emulated(name):
        own = next(sets for sets in SETS.values() if name in sets)
        flags = kernels.SANITIZERS if _SANITIZED else ()
        return [_driver("native", os.environ.get("CXX", "c++"), _units(own), flags), name]
    if name in SETS["aarch64"]:
        need(shutil.which(_CROSS) and shutil.which(_QEMU), _MISSING)
        driver = _driver(name, _CROSS, _units(SETS["aarch64"]), ["-static"])
        return [_QEMU, "-cpu", "max", driver, name]
    need(Path("/usr/include/simde").exists(), _MISSING)
    units = [kernels.set_unit(name, ["-O1"]), Unit(HERE / "emulated/sets.cpp", [f"-DSET={name}"])]
    return [_driver(name, "c++", units, ["-isystem", f"{HERE}/emulated", "-Wno-psabi"]), name]


@functools.cache
def _native_sets():
    return device.usable_sets(device.start().library)


def _units(sets):
    return [Unit(SOURCES / "ops/sets.cpp"), *(kernels.set_unit(*each) for each in sets.items())]


def _driver(label, compiler, units, flags):
    own = b"".join(
        path.read_bytes() for path in sorted(HERE.rglob("*")) if path.suffix in (".cpp", ".h")
    )
    key = hashlib.sha256(repr((kernels.sources_digest(), own, compiler, units, flags)).encode())
    program = CACHE / "test-drivers" / f"{label}-{key.hexdigest()[:12]}"
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        shared = [Unit(path) for path in (SOURCES / "ops").glob("*.cpp") if path.stem != "sets"]
        includes = ["-isystem", str(source.headers(cache=CACHE)), "-I", str(SOURCES)]
        everything = [Unit(HERE / "driver.cpp"), *shared, *units]
        kernels.link([compiler], everything, [*includes, *kernels.STRICT, *flags], program)
    return program
