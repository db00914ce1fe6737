"""Creates `.venv` with the best build of llama.cpp that works here. Standard library only.

A `.venv` keeps its build until another is asked for. `docs/install.md` has the order of trying.
"""

import argparse
import os
import shutil
import sys
from dataclasses import dataclass

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("localspec needs Python 3.11 or later. Try: make PYTHON=python3.12 chat")

from scripts import builds, native, source, wheels
from scripts.builds import Build
from scripts.environment import CONSTRAINTS, Environment, State
from scripts.source import ROOT
from scripts.wheels import Unreachable, Unusable, WrongProcessor

_CHOICES = {"backend": ("auto", *builds.FLAGS), "build": ("prebuilt", "source")}


@dataclass(frozen=True)
class SetupOptions:
    """The options of one set-up. An empty field means that anything will do."""

    backend: str = ""
    build: str = ""
    flags: str = ""
    develop: bool = False


def choices(options: SetupOptions, present: Build | None) -> list[Build]:
    """The builds to try in turn."""
    backend, build = options.backend, options.build or ("source" if options.flags else "")
    if not backend and present:
        backend = present.backend
    found = builds.candidates("" if backend == "auto" else backend, options.flags)
    if build:
        found = [each for each in found if bool(each.variant) == (build == "prebuilt")]
    if present and found and present.backend == found[0].backend:
        fits = not build or bool(present.variant) == (build == "prebuilt")
        if fits and options.flags in ("", present.flags):
            return [present, *(each for each in found if each != present)]
    ordered: list[Build] = []
    for each in found:
        # One that is already compiled is as quick to install, is tuned, and has RPC.
        compiled = Build(each.backend)
        ordered += [compiled, each] if not build and wheels.cached(compiled) else [each]
    return list(dict.fromkeys(ordered))


def set_up(venv: Environment, options: SetupOptions) -> None:
    before = venv.state()
    uses_nvidia = (
        not before or before.build.backend == "cuda" or options.backend in ("auto", "cuda")
    )
    if driver_error := uses_nvidia and builds.nvidia_error():
        print(f"nvidia-smi fails: {driver_error}\nRestart the machine, or fix NVIDIA's driver.")
        if before and before.build.backend == "cuda" and options.backend == "auto":
            sys.exit("The CUDA build is kept.")
    found = choices(options, before.build if before else None)
    if before and found[:1] == [before.build] and before.wheel == _state(before.build).wheel:
        _refresh(venv, before)
        return
    if missing := builds.missing_windows_libraries():
        sys.exit(
            f"llama.cpp needs {' and '.join(missing)}, which come with Microsoft's Visual C++ "
            "Redistributable. Install that with `winget install Microsoft.VCRedist.2015+.x64`, or "
            "from https://aka.ms/vc14/vc_redist.x64.exe, and run this again."
        )
    venv.create()
    is_current = before and before == _state(before.build)
    venv.has_project = bool(is_current and not (venv.lacks_tools or native.stale()))
    if not _try_each(venv, found, before, insist_on_gpu=options.backend in ("", "auto")):
        if before and venv.state() != before and (wheel := wheels.cached(before.build)):
            venv.put(before.build, wheel)
            venv.record(before)
        kept = f" The {before.build} is kept." if before and venv.state() == before else ""
        sys.exit(f"Set-up failed: no build of llama.cpp worked.{kept} See docs/install.md.")


def _try_each(
    venv: Environment, found: list[Build], before: State | None, insist_on_gpu: bool
) -> bool:
    reachable, waiting = True, list(found)
    while waiting:
        build = waiting.pop(0)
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
            if isinstance(error, WrongProcessor) and build.neighbour:
                waiting.insert(0, build.neighbour)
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
    if before != _state(before.build) or venv.lacks_tools:
        venv.install_project()
        venv.record(_state(before.build))
    elif native.stale():
        venv.compile()


def _state(build: Build) -> State:
    folder = wheels.folder(build)
    pins = (ROOT / "pyproject.toml").read_text("utf-8"), CONSTRAINTS.read_text("utf-8")
    return State(build, folder.name, source.digest(str(ROOT), str(folder), *pins))


def read_options(arguments: list[str]) -> SetupOptions:
    parser = argparse.ArgumentParser(prog="python -m scripts.bootstrap", description=__doc__)
    for name, values in _CHOICES.items():
        variable = f"LOCALSPEC_{name.upper()}"
        if (asked := os.environ.get(variable, "").lower()) and asked not in values:
            sys.exit(f"{variable} is {asked}. Choose from: {', '.join(values)}.")
        parser.add_argument(f"--{name}", choices=values, default=asked, help=f"or {variable}")
    parser.add_argument("--develop", action="store_true", help="add the tools for tests and lint")
    options = SetupOptions(
        flags=os.environ.get("CMAKE_ARGS", ""), **vars(parser.parse_args(arguments))
    )
    if options.flags and options.build == "prebuilt":
        sys.exit("CMAKE_ARGS cannot change a prebuilt llama.cpp. Unset it, or let it be compiled.")
    return options


if __name__ == "__main__":
    options = read_options(sys.argv[1:])
    set_up(Environment(develop=options.develop), options)
