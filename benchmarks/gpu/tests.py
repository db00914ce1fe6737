"""The stage that runs the tests with the `gpu` marker."""

import subprocess
import sys

from benchmarks.gpu.workplace import ROOT, Workplace


def pytest_arguments() -> list[str]:
    """They name the files, since the other tests import packages that the bundle leaves out."""
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    return ["-q", "-m", "gpu", "--tb=short", *map(str, sorted(files))]


def run(place: Workplace) -> None:
    print("## Tests against the CPU\n")
    if place.backend == "cpu":
        print("None were run, since they need a GPU back end.")
        return
    command = [sys.executable, "-m", "pytest", *pytest_arguments()]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace")
    print(done.stdout, file=sys.stderr)
    print(done.stdout.strip().rpartition("\n")[2])
    sys.exit(done.returncode)
