"""Builds a back end from the bundle, tests and measures it, and writes a report.

Standard library only, and no network. Its status is 0 if all stages have passed, 1 if any has
failed, and 75 if time ran out: the same command then goes on.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu import cuda
from benchmarks.gpu.workplace import ROOT, Workplace, open_bundle
from scripts import llama, native

# A stage is `run` of the module that its first word names, and the other word is its argument.
# Nothing can go on without the first few, and a build that is stopped loses little.
NEEDED = ("build-kernels", "build-libraries", "pairs")
BUILDS = ("build-libraries", "build-server")
STAGES = (
    *NEEDED,
    "doctor",
    "tests",
    "loop-qwen3",
    "ballast-qwen3",
    "build-server",
    "plain-qwen3",
    "loop-llama",
    "plain-llama",
    "guessing-models",
    "guessing-head",
    "guessing-draft",
)
UNFINISHED = 75
_ENTRY = """import importlib, json, sys
from benchmarks.gpu.workplace import Workplace
module = importlib.import_module("benchmarks.gpu." + sys.argv[2])
module.run(Workplace(*json.loads(sys.argv[1])), *sys.argv[3:])"""


@dataclasses.dataclass
class Stage:
    """What a stage prints is its part of the report, and its errors go to its log."""

    place: Workplace
    name: str

    def file(self, suffix: str) -> Path:
        return self.place.folder / "stages" / f"{self.name}.{suffix}"

    def read(self) -> tuple[str, float]:
        """Its state, and the seconds of all tries."""
        record = self.file("json")
        return tuple(json.loads(record.read_text())) if record.exists() else ("waiting", 0.0)

    def write(self, state: str, seconds: float) -> None:
        self.file("json").write_text(json.dumps([state, seconds]))

    def run(self, seconds: float) -> str:
        """Gives its new state, which is `waiting` if the time was too short."""
        place, began = self.place, time.monotonic()
        command = [place.python, "-c", _ENTRY, json.dumps(dataclasses.astuple(place))]
        command += self.name.split("-")
        own = {"cwd": ROOT, "env": place.environment(), "process_group": 0}
        with (
            self.file("md").open("w") as text,
            self.file("log").open("w") as log,
            subprocess.Popen(command, stdout=text, stderr=log, **own) as process,
        ):
            try:
                status = process.wait(seconds)
                state = "passed" if status == 0 else "failed"
                print(f"The stage ended with status {status}.", file=log)
            except subprocess.TimeoutExpired:
                state = "waiting"
                print(f"The stage was stopped after {seconds:.0f} s.", file=log)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
        self.write(state, self.read()[1] + time.monotonic() - began)
        return state


def advance(stages: list[Stage], deadline: float) -> None:
    first = True
    for stage in stages:
        state = stage.read()[0]
        if state == "passed" or (state == "failed" and stage.name not in NEEDED):
            continue
        print(f"{stage.name}...", file=sys.stderr, flush=True)
        state = stage.run(deadline - time.monotonic())
        if state == "waiting" and first and stage.name not in BUILDS:
            # It had all the time that there is, and would only be stopped again.
            stage.write("failed", stage.read()[1])
        if state == "waiting" or (state == "failed" and stage.name in NEEDED):
            return
        first = False


def report(stages: list[Stage], small: bool) -> str:
    lines = ["# localspec's GPU check", ""]
    if small:
        lines += ["**A rehearsal on small models. Its times say nothing about real ones.**", ""]
    lines += ["| Stage | State | Seconds |", "|---|---|--:|"]
    lines += ["| {} | {} | {:.0f} |".format(stage.name, *stage.read()) for stage in stages]
    for stage in stages:
        state = stage.read()[0]
        if state != "waiting" and (text := stage.file("md").read_text().strip()):
            lines += ["", text]
        if state == "failed":
            log = stage.file("log").read_text(errors="replace").splitlines()
            lines += ["", f"**{stage.name} failed.** Its log ends:", "", "```", *log[-25:], "```"]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("again", nargs="*", metavar="STAGE", help="repeat these stages")
    parser.add_argument("--backend", choices=llama.BACKENDS, default="cuda")
    parser.add_argument("--small", action="store_true", help="rehearse on small models")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop after so long")
    parser.add_argument("--llama-server", type=os.path.abspath, help="one that is already built")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    if unknown := set(arguments.again) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}. Choose from {', '.join(STAGES)}.")
    open_bundle()
    built = os.environ.get("LLAMA_CPP_LIB_PATH")
    built = built and os.path.abspath(built)
    compiles = not (built and arguments.llama_server)
    flags = cuda.flags() if compiles and arguments.backend == "cuda" else []
    flags += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    place = Workplace(arguments.backend, arguments.small, built, arguments.llama_server, flags)
    place.unpack()
    stages = [Stage(place, name) for name in STAGES]
    for name in arguments.again:
        Stage(place, name).write("waiting", 0.0)
    record = place.folder / native.RECORD
    if record.exists() and native.sources_digest("kernels") not in record.read_text():
        Stage(place, "build-kernels").write("waiting", 0.0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        advance(stages, deadline)
    (place.folder / "report.md").write_text(text := report(stages, place.small))
    print(text, f"This is {place.folder / 'report.md'}.", sep="\n")
    states = {stage.name: stage.read()[0] for stage in stages}
    if "waiting" in states.values() and "failed" not in map(states.get, NEEDED):
        print("Stages are waiting. Run the command again, naming none, to go on.")
        sys.exit(UNFINISHED)
    sys.exit(int("failed" in states.values()))


if __name__ == "__main__":
    main()
