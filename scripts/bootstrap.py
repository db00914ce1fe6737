"""Creates `.venv` with the best build of llama.cpp that works here. Standard library only.

A `.venv` keeps its build until another is asked for. `docs/install.md` has the order of trying.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("localspec needs Python 3.11 or later. Try: make PYTHON=python3.12 chat")

from scripts import builds, chat, kernels, wheels
from scripts.builds import Build
from scripts.source import ROOT
from scripts.wheels import Unreachable, Unusable

CONSTRAINTS = ROOT / "constraints.txt"
# A driver may first have to compile the kernels for a new card.
CHECK_SECONDS = 120
_CHOICES = {"backend": ("auto", *builds.FLAGS), "build": ("prebuilt", "source")}


@dataclass(frozen=True)
class Wish:
    """What is asked for; empty where anything will do."""

    backend: str = ""
    build: str = ""
    flags: str = ""
    develop: bool = False


@dataclass(frozen=True)
class State:
    """What `.venv` holds. `wheel` names its cache folder, and is empty while that may change."""

    build: Build
    wheel: str = ""
    inputs: str = ""


class Environment:
    def __init__(self, folder: Path = ROOT / ".venv") -> None:
        self.folder = folder
        self.python = str(folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
        self._marker = folder / "localspec-setup"
        self.has_project = False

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
        """Only once a binding is there, or pip would compile one."""
        if self.has_project:
            return
        print("Installing the other packages, and compiling localspec's own code.", flush=True)
        if not self._pip("install", "-c", CONSTRAINTS, "-e", f"{ROOT}[dev]"):
            sys.exit("Set-up failed; see above. It needs a network connection.")
        self.has_project = True

    def check(self, gpu: bool) -> None:
        settings = {name: os.environ[name] for name in os.environ if name != "LLAMA_CPP_LIB_PATH"}
        try:
            done = subprocess.run(
                [self.python, "-m", "scripts.probe", *(["--gpu"] if gpu else [])],
                cwd=ROOT,
                env=settings,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=CHECK_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Unusable(f"it gave no answer in {CHECK_SECONDS} seconds") from None
        if done.returncode:
            death = signal.strsignal(-done.returncode) if done.returncode < 0 else None
            words = done.stderr.strip().rpartition("\n")[2].rstrip(".")
            crash = f"it crashes ({death or f'status {done.returncode:#x}'}) {words}".strip()
            raise Unusable(words if done.returncode == 1 and words else crash)
        print(done.stdout, end="", flush=True)

    def drop_runtime(self, build: Build) -> None:
        if names := [pin.partition("==")[0] for pin in build.runtime]:
            self._pip("uninstall", "--yes", *names, quiet=True)

    def _pip(self, *arguments: object, quiet: bool = False) -> bool:
        command = wheels.pip(self.python, "--quiet", *arguments)
        return not subprocess.run(command, capture_output=quiet).returncode


def choices(wish: Wish, present: Build | None) -> list[Build]:
    """The builds to try in turn."""
    backend, build = wish.backend, wish.build or ("source" if wish.flags else "")
    if not (build or present) and wish.develop:
        build = "source"
    if not backend and present:
        backend = present.backend
    found = builds.candidates("" if backend == "auto" else backend, wish.flags)
    if build:
        found = [each for each in found if bool(each.variant) == (build == "prebuilt")]
    if present and found and present.backend == found[0].backend:
        fits = not build or bool(present.variant) == (build == "prebuilt")
        if fits and wish.flags in ("", present.flags):
            return [present, *(each for each in found if each != present)]
    ordered: list[Build] = []
    for each in found:
        # One that is already compiled is as quick to install, is tuned, and has RPC.
        compiled = Build(each.backend)
        ordered += [compiled, each] if not build and wheels.cached(compiled) else [each]
    return list(dict.fromkeys(ordered))


def set_up(venv: Environment, wish: Wish) -> None:
    before = venv.state()
    uses_nvidia = not before or before.build.backend == "cuda" or wish.backend in ("auto", "cuda")
    if complaint := uses_nvidia and builds.nvidia_complaint():
        print(f"nvidia-smi fails: {complaint}\nRestart the machine, or fix NVIDIA's driver.")
        if before and before.build.backend == "cuda" and wish.backend == "auto":
            sys.exit("The CUDA build is kept.")
    found = choices(wish, before.build if before else None)
    if before and found[:1] == [before.build] and before.wheel == _state(before.build).wheel:
        _refresh(venv, before)
        return
    venv.create()
    venv.has_project = bool(before and before == _state(before.build) and not _stale_parts())
    if not _try_each(venv, found, before, insist_on_gpu=wish.backend in ("", "auto")):
        if before and venv.state() != before and (wheel := wheels.cached(before.build)):
            venv.put(before.build, wheel)
            venv.record(before)
        kept = f" The {before.build} is kept." if before and venv.state() == before else ""
        sys.exit(f"Set-up failed: no build of llama.cpp worked.{kept} See docs/install.md.")


def _try_each(
    venv: Environment, found: list[Build], before: State | None, insist_on_gpu: bool
) -> bool:
    reachable = True
    for build in found:
        if build.variant and not (reachable or wheels.cached(build)):
            continue
        try:
            wheel = wheels.obtain(build, venv.python)
            if before:
                venv.record(State(before.build))
            venv.put(build, wheel)
            venv.install_project()
            # One may compile for a GPU by name on a machine that does not have it yet.
            venv.check(build.backend != "cpu" and (insist_on_gpu or bool(build.variant)))
        except Unusable as error:
            print(f"Passing over the {build}: {error}.", flush=True)
            reachable &= not isinstance(error, Unreachable)
            if build.variant and not (before and before.build == build):
                shutil.rmtree(wheels.folder(build), ignore_errors=True)
                venv.drop_runtime(build)
            continue
        venv.record(_state(build))
        if before and before.build.runtime != build.runtime:
            venv.drop_runtime(before.build)
        print(f"localspec is set up with the {build}.", flush=True)
        return True
    return False


def _refresh(venv: Environment, before: State) -> None:
    if before != _state(before.build):
        venv.install_project()
        venv.record(_state(before.build))
        return
    for name, part in _stale_parts().items():
        print(f"Compiling localspec's {name}.", flush=True)
        if problem := part.build(part.SOURCES, python=venv.python):
            print("That failed, as", problem)


def _stale_parts() -> dict[str, ModuleType]:
    parts = {"CPU kernels": kernels, "shim for tool calls": chat}
    return {name: part for name, part in parts.items() if part.is_stale()}


def _state(build: Build) -> State:
    folder = wheels.folder(build)
    pins = (ROOT / "pyproject.toml").read_text("utf-8"), CONSTRAINTS.read_text("utf-8")
    return State(build, folder.name, wheels.digest(str(ROOT), str(folder), *pins))


def read_wish(arguments: list[str]) -> Wish:
    parser = argparse.ArgumentParser(prog="python -m scripts.bootstrap", description=__doc__)
    for name, values in _CHOICES.items():
        variable = f"LOCALSPEC_{name.upper()}"
        if (asked := os.environ.get(variable, "").lower()) and asked not in values:
            sys.exit(f"{variable} is {asked}. Choose from: {', '.join(values)}.")
        parser.add_argument(f"--{name}", choices=values, default=asked, help=f"or {variable}")
    parser.add_argument(
        "--develop",
        action="store_true",
        default=os.environ.get("CI", "").lower() not in ("", "0", "false"),
        help="compile for a new .venv, as the tests use RPC; or CI=true",
    )
    wish = Wish(flags=os.environ.get("CMAKE_ARGS", ""), **vars(parser.parse_args(arguments)))
    if wish.flags and wish.build == "prebuilt":
        sys.exit("CMAKE_ARGS cannot change a prebuilt llama.cpp. Unset it, or let it be compiled.")
    return wish


if __name__ == "__main__":
    set_up(Environment(), read_wish(sys.argv[1:]))
