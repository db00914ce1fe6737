"""The stage that runs the tests with the `gpu` marker."""

import subprocess
import sys

from benchmarks.gpu.workplace import ROOT, Workplace


def run(place: Workplace) -> None:
    print("## Tests against the CPU\n")
    if place.backend == "cpu":
        print("None were run, since they need a GPU back end.")
        return
    # The other tests import packages that the bundle leaves out.
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", *sorted(files)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace")
    print(done.stdout, file=sys.stderr)
    print(done.stdout.strip().rpartition("\n")[2])
    sys.exit(done.returncode)
