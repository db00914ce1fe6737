"""Reads the state of the clone's `.venv`, and installs into it. Standard library only."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path

from scripts import source, toolchain, wheels
from scripts.builds import Build
from scripts.source import ROOT
from scripts.wheels import Unusable, WrongProcessor

CONSTRAINTS = ROOT / "constraints.txt"
# A driver may first have to compile the kernels for a new card.
CHECK_SECONDS = 120
# The probe's status if the fault is in localspec's own libraries, which no other build can mend.
OWN_FAULT = 78
# Windows's status for an illegal instruction. ctypes catches it, and puts it in an error's text.
_ILLEGAL = 0xC000001D


@dataclass(frozen=True)
class State:
    """The record of what `.venv` holds.

    `wheel` names the wheel's cache folder, and is empty while the wheel is being replaced.
    """

    build: Build
    wheel: str = ""
    inputs: str = ""


class Environment:
    """A virtual environment. With `develop` it gets the development tools, and keeps them."""

    def __init__(self, folder: Path = ROOT / ".venv", develop: bool = False) -> None:
        self.folder = folder
        self._programs = folder / ("Scripts" if os.name == "nt" else "bin")
        self.python = str(self._programs / ("python.exe" if os.name == "nt" else "python"))
        self._marker = folder / "localspec-setup"
        self._develop = develop
        self.has_project = False

    @property
    def lacks_tools(self) -> bool:
        return self._develop and not self._has_tools()

    def state(self) -> State | None:
        try:
            saved = json.loads(self._marker.read_bytes())
            return State(Build(**saved["build"]), saved["wheel"], saved["inputs"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None

    def record(self, state: State) -> None:
        self._marker.write_text(json.dumps({"version": 1, **asdict(state)}), "utf-8")

    def create(self) -> None:
        has_pip = shutil.which(self.python) and self._pip("--version", quiet=True)
        if not has_pip and subprocess.run([sys.executable, "-m", "venv", self.folder]).returncode:
            sys.exit("Cannot create .venv. On Debian or Ubuntu, install python3-venv first.")

    def put(self, build: Build, wheel: Path) -> None:
        if not self._pip("install", "--force-reinstall", "--no-deps", "--no-index", wheel):
            raise Unusable(f"pip cannot install {wheel}")
        if build.runtime:
            print("Installing NVIDIA's libraries.", flush=True)
            if not self._pip("install", *build.runtime):
                raise Unusable("pip cannot install NVIDIA's libraries")

    def install_project(self) -> None:
        """The binding must be installed first, or pip would compile one."""
        if self.has_project:
            return
        self.install_packages()
        self.compile()
        if not self._pip("install", "--no-deps", "--no-build-isolation", "-e", ROOT):
            sys.exit("Set-up failed: pip cannot install localspec, for the reason above.")
        self._spell_paths_in_ascii()
        self.has_project = True

    def install_packages(self) -> None:
        print("Installing the other packages.", flush=True)
        described = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
        project = described["project"]
        packages = [*project["dependencies"], *described["build-system"]["requires"], "editables"]
        if self._develop or self._has_tools():
            packages += project["optional-dependencies"]["dev"]
        if self._pip("install", "--only-binary", ":all:", "-c", CONSTRAINTS, *packages):
            return
        # A Python that is newer than a pinned version has no wheel of it.
        print("The tested versions cannot all be had here. Trying others.", flush=True)
        if not self._pip("install", "--prefer-binary", *packages):
            sys.exit(
                "Set-up failed: pip cannot install the packages, for the reason above. Check the "
                "network connection. If a package has no wheel for this Python, use an earlier one."
            )

    def compile(self) -> None:
        if toolchain.needs_zig():
            print("Installing a C++ compiler into .venv.", flush=True)
            if not self._pip("install", "--no-compile", source.requirement("ziglang")):
                sys.exit("Set-up failed: pip cannot install the compiler, for the reason above.")
        print("Compiling localspec's own code. The first time takes some minutes.", flush=True)
        if subprocess.run([self.python, "-m", "scripts.native"], cwd=ROOT).returncode:
            sys.exit("Set-up failed: localspec's own code was not compiled, for the reason above.")

    def check(self, gpu: bool) -> None:
        settings = {name: os.environ[name] for name in os.environ if name != "LLAMA_CPP_LIB_PATH"}
        try:
            done = subprocess.run(
                [self.python, "-m", "scripts.probe", *(["--gpu"] if gpu else [])],
                cwd=ROOT,
                env=settings | {"PYTHONIOENCODING": "utf-8"},
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=CHECK_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Unusable(f"it gave no answer in {CHECK_SECONDS} seconds") from None
        if done.returncode == OWN_FAULT:
            sys.exit(f"Set-up failed: {done.stderr.strip()}")
        if done.returncode:
            raise failure(done.returncode, done.stderr)
        print(done.stdout, end="", flush=True)

    def drop_runtime(self, build: Build) -> None:
        if names := [pin.partition("==")[0] for pin in build.runtime]:
            self._pip("uninstall", "--yes", *names, quiet=True)

    def _spell_paths_in_ascii(self) -> None:
        """The clone's paths are stored in UTF-8, which Python 3.11 reads as Windows's code page."""
        for listing in self.folder.glob("Lib/site-packages/*localspec.pth"):
            if not (paths := listing.read_text("utf-8")).isascii():
                listing.write_text(f"import sys; sys.path += {paths.splitlines()!a}\n", "ascii")

    def _has_tools(self) -> bool:
        return bool(shutil.which("pytest", path=self._programs))

    def _pip(self, *arguments: object, quiet: bool = False) -> bool:
        command = wheels.pip(self.python, "--quiet", *arguments)
        return not subprocess.run(command, capture_output=quiet).returncode


def failure(status: int, stderr: str) -> Unusable:
    """Why the probe failed."""
    words = stderr.strip().rpartition("\n")[2].rstrip(".")
    spellings = f"{_ILLEGAL:#x}", f"WinError {_ILLEGAL - 2**32}"
    if status in (-signal.SIGILL, _ILLEGAL) or any(each in words for each in spellings):
        return WrongProcessor("it uses instructions that this processor lacks")
    if status == 1 and words:
        return Unusable(words)
    death = signal.strsignal(-status) if status < 0 else None
    return Unusable(f"it crashes ({death or f'status {status:#x}'}) {words}".strip())
