"""Finds a C++ compiler, and runs it. Standard library only.

It is `CXX` if that is set, or else the system's if that is good enough, or else zig's Clang, which
comes from PyPI with the headers and the C++ library of every system.
"""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from scripts.source import BuildError, cache_folder, requirement

# GCC 12 takes the deliberately undefined vectors in its own intrinsics for mistakes.
STRICT = ("-Wall", "-Wextra", "-Werror", "-Wno-uninitialized")
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_SUFFIXES = {"win32": ".dll", "darwin": ".dylib"}
_OLDEST_MACOS, _OLDEST_GLIBC = "13.0", "2.28"
# GCC 11 and Clang 14 pass this, if their C++ library is installed.
_TRIAL = """#include <bit>
#include <span>
struct Name { char first; };
template <Name> int named = std::bit_cast<int>(0.f);
"""


@dataclass(frozen=True)
class Unit:
    """Files that are compiled as one, which reads their headers once, and their flags."""

    sources: Sequence[Path]
    flags: Sequence[str] = ()


@dataclass(frozen=True)
class Toolchain:
    """A compiler, and what it compiles for. `system` is named as in `sys.platform`."""

    command: Sequence[str]
    system: str = sys.platform
    machine: str = ""

    @property
    def is_zig(self) -> bool:
        return Path(self.command[0]).stem == "zig"

    def identity(self) -> str:
        """Changes with the compiler's version or target, but not with the place of zig."""
        if self.is_zig:  # For macOS, `zig c++ --version` leaves an a.o in the current folder.
            return " ".join([*self.command[1:], Toolchain(self.command[:1])._run("version")])
        return " ".join([*self.command, self._run("--version").partition("\n")[0]])

    def library_name(self, name: str) -> str:
        return f"lib{name}{_SUFFIXES.get(self.system, '.so')}"

    def compile(self, units: Sequence[Unit], folder: Path) -> list[Path]:
        """Compiles the units side by side, and gives their objects in `folder`."""

        def one(number: int, unit: Unit) -> Path:
            source, output = folder / f"{number}.cpp", folder / f"{number}.o"
            lines = (f'#include "{path.as_posix()}"\n' for path in unit.sources)
            source.write_text("".join(lines), "utf-8")
            position = () if self.system == "win32" else ("-fPIC", "-pthread")
            hidden = "-fvisibility=hidden", "-fvisibility-inlines-hidden"
            self._run("-g0", *position, *hidden, *unit.flags, "-c", source, "-o", output)
            return output

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(one, range(len(units)), units))

    def link(self, inputs: Sequence[Unit | Path], flags: Sequence[str], to: Path) -> None:
        """Links units and objects, and replaces `to` whole."""
        with tempfile.TemporaryDirectory(dir=to.parent) as scratch:
            units = [each for each in inputs if isinstance(each, Unit)]
            objects = [each for each in inputs if isinstance(each, Path)]
            objects += self.compile(units, Path(scratch))
            threads = () if self.system == "win32" else ("-pthread",)
            # zig builds its C++ library at the first link, in the mode that these choose.
            mode = ("-O2", "-s") if self.is_zig else ()
            self._run(*objects, *mode, *threads, *flags, "-o", linked := Path(scratch, to.name))
            try:
                linked.replace(to)
            except PermissionError as error:
                raise BuildError(
                    f"Cannot replace {to}: {error.strerror}. Close localspec, and install again."
                ) from None

    def link_library(self, inputs: Sequence[Unit | Path], flags: Sequence[str], to: Path) -> None:
        """The library may need nothing but the system. Only ELF's linkers have to be told so."""
        closed = () if self.system in _SUFFIXES else ("-Wl,-z,defs",)
        self.link(inputs, ["-shared", *closed, *flags], to)

    def _run(self, *arguments: str | Path) -> str:
        cache = str(cache_folder() / "zig")
        settings = {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache, **os.environ}
        try:
            done = subprocess.run(
                [*self.command, *arguments],
                env=settings,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise self._failure(str(error)) from None
        if done.returncode:
            raise self._failure(done.stderr.strip() or f"Its status was {done.returncode}.")
        return done.stdout

    def _failure(self, words: str) -> BuildError:
        remedy = (
            "Check that the disk has 1 GB free, and install again. If that does not help, report "
            "the lines above; meanwhile CXX can name GCC 11 or Clang 14, or a later one."
            if self.is_zig
            else "Set CXX=zig and install again, and a compiler from PyPI is used in its place."
        )
        return BuildError(
            f"{words}\n\n{self.command[0]} could not compile localspec's C++. {remedy}"
        )


def this_machine() -> str:
    """That of this Python, which on Windows for Arm may be an emulated one."""
    name = sysconfig.get_platform()[4:] if os.name == "nt" else platform.machine()
    return _MACHINES.get(name, name)


def needs_zig() -> bool:
    asked = os.environ.get("CXX")
    return asked == "zig" if asked else not _has_own_compiler()


def find() -> Toolchain:
    if needs_zig():
        return zig(sys.platform, this_machine())
    asked = os.environ.get("CXX") or "c++"
    command = [asked] if shutil.which(asked) else shlex.split(asked)
    if not (command and shutil.which(command[0])):
        raise BuildError(
            f"CXX names {asked}, which was not found. Unset it, and a compiler is found or fetched."
        )
    return Toolchain(command, sys.platform, this_machine())


def zig(system: str, machine: str) -> Toolchain:
    """It compiles for any system on any other."""
    package = importlib.util.find_spec("ziglang")
    if not (package and package.origin):
        raise BuildError(
            "There is no C++ compiler. Install GCC or Clang, or run "
            f"`pip install {requirement('ziglang')}`, and install localspec again."
        )
    if system == "darwin":
        target = f"macos.{os.environ.get('MACOSX_DEPLOYMENT_TARGET') or _OLDEST_MACOS}"
    elif system == "win32":
        target = "windows-gnu"
    else:
        has_musl = "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or "")
        target = "linux-musl" if has_musl else f"linux-gnu.{_OLDEST_GLIBC}"
    program = Path(package.origin).with_name("zig.exe" if os.name == "nt" else "zig")
    return Toolchain([str(program), "c++", "-target", f"{machine}-{target}"], system, machine)


def _has_own_compiler() -> bool:
    # What one of Windows's compilers builds needs that compiler's own DLLs.
    program = os.name == "posix" and shutil.which("c++")
    if not program:
        return False
    # A Mac without the command line tools has a c++ that only opens a dialog.
    if sys.platform == "darwin" and program == "/usr/bin/c++" and not _passes("xcode-select", "-p"):
        return False
    vnni = ["-mavxvnni"] if this_machine() == "x86_64" else []
    return _passes(program, "-std=c++20", *vnni, "-fsyntax-only", "-x", "c++", "-")


def _passes(*command: str) -> bool:
    try:
        return not subprocess.run(command, input=_TRIAL.encode(), capture_output=True).returncode
    except OSError:
        return False
