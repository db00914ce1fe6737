"""This script builds llama.cpp from the bundle, and then tests and benchmarks the GPU.

It needs no network, and only the standard library. A build that is stopped goes on at the next
call. The exit status is 1 if any step fails.
"""

import argparse
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.gpu import cuda
from scripts import llama, source
from scripts.source import ROOT

BUNDLE = ROOT / "build/gpu-bundle"
STEPS = ("build", "tests", "doctor", "race")
_LLAMA_SERVER_SETTINGS = (
    "--spec-type none",
    *(f"--spec-draft-n-max {n}" for n in (2, 3, 5)),
    "--spec-draft-n-max 7 --spec-draft-p-min 0.75",
    "--spec-draft-n-max 3 --backend-sampling",
)
_REQUIRE_GPU = """from localspec.backend.ffi import devices
raise SystemExit(None if devices.gpus() else "llama.cpp sees no GPU. Check the driver.")"""


def manifest(python: str, machine: str) -> dict[str, object]:
    """Returns what a bundle says about the machine that it was made for."""
    return {"version": 2, "binding": source.binding_version(), "python": python, "machine": machine}


def check_bundle() -> None:
    python, machine = ".".join(platform.python_version_tuple()[:2]), platform.machine()
    remedy = (
        f"Where there is a network, run `make gpu-bundle ARGS='--python {python} "
        f"--machine {machine}'`, and copy {BUNDLE.relative_to(ROOT)} here."
    )
    try:
        found = json.loads((BUNDLE / "manifest.json").read_bytes())
    except (OSError, ValueError):
        sys.exit(f"There is no bundle. {remedy}")
    for name, wanted in manifest(python, machine).items():
        if found.get(name) != wanted:
            sys.exit(f"The bundle is for {name} {found.get(name)}, not {wanted}. {remedy}")


def unpack(folder: Path) -> None:
    """Makes a virtual environment from the bundle's wheels, without pip, and unpacks the source."""
    if (folder / "unpacked").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    venv.create(folder / "python", symlinks=True)
    [packages] = folder.glob("python/lib/*/site-packages")
    for wheel in BUNDLE.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    with tarfile.open(BUNDLE / "source.tar.xz") as sources:
        sources.extractall(folder, filter="data")
    (folder / "unpacked").touch()


def build_llama_cpp(folder: Path, backend: str, targets: Sequence[str]) -> None:
    flags = ["-DGGML_NATIVE=on"]  # This compiles for the card at hand alone, which is far quicker.
    if targets and backend == "cuda":
        flags += cuda.flags()
    flags += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    for target in targets:
        llama.build(folder / "source", folder / "llama", backend, target, flags)


def run_logged(command: Sequence[object], environment: Mapping[str, str], log: Path) -> bool:
    """Runs a command, shows its output and keeps it. Returns whether the command succeeded."""
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    with process, log.open("wb", buffering=0) as file:
        for line in process.stdout or ():
            file.write(line)
            print(line.decode(errors="replace"), end="", flush=True)
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"some of {', '.join(STEPS)}")
    parser.add_argument("--backend", choices=llama.BACKENDS, default="cuda")
    parser.add_argument("--llama-server", type=os.path.abspath, help="one that is already built")
    race = "generated:qwen3-8b --max-tokens 128"
    parser.add_argument("--race", default=race, help="the race's model, and any of its options")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}. Choose from {', '.join(STEPS)}.")
    check_bundle()
    unpack(folder := ROOT / f"build/gpu-check-{arguments.backend}")
    python, built = folder / "python/bin/python", folder / "llama/bin"
    libraries = os.environ.get("LLAMA_CPP_LIB_PATH")
    roots = [ROOT, ROOT / "tui", ROOT / "model_registry", folder / "source"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, roots)),
        "PYTHONUNBUFFERED": "1",
        "LLAMA_CPP_LIB_PATH": os.path.abspath(libraries or built),
        "XDG_CACHE_HOME": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
    }
    # The other test files import packages that the bundle leaves out.
    tests = [p for p in sorted(ROOT.glob("tests/*/**/test_*.py")) if b"mark.gpu" in p.read_bytes()]
    model, *race_options = shlex.split(arguments.race)
    # A laptop's card has room for only one server at a time.
    race_options = ["--max-servers=1", *race_options]
    race_options += [f"--flags={flags}" for flags in _LLAMA_SERVER_SETTINGS]
    server = arguments.llama_server or built / "llama-server"
    commands: dict[str, list[object]] = {
        "build": [python, "-m", "scripts.native"],
        "tests": [python, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", *tests],
        "doctor": [python, "-m", "localspec_tui", "doctor", "--report", folder / "doctor.md"],
        "race": [python, "-m", "benchmarks.serving.race", model, server, *race_options],
    }
    steps = [step for step in STEPS if step in (arguments.steps or STEPS)]
    if arguments.backend == "cpu" and not arguments.steps:
        steps.remove("tests")
    failed = []
    for step in steps:
        print(f"\n# {step}", flush=True)
        log = folder / f"{step}.log"
        # Without a GPU, a step would quietly measure the CPU.
        needs_gpu = step != "build" and arguments.backend != "cpu"
        if needs_gpu and not run_logged([python, "-c", _REQUIRE_GPU], environment, log):
            sys.exit(1)
        if step == "build":
            given = {"llama": libraries, "llama-server": arguments.llama_server}
            build_llama_cpp(folder, arguments.backend, [t for t, path in given.items() if not path])
        if step == "doctor":
            (folder / "doctor.md").unlink(missing_ok=True)
        if not run_logged(commands[step], environment, log):
            failed.append(step)
            if step == "build":
                break
    print(f"\nThe logs and the doctor's report are in {folder}.")
    if failed:
        sys.exit(f"These steps failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
