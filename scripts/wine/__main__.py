"""Sets up a clean clone under Wine, tries a real model in it, and runs the quick tests.

With arguments for pytest, or with --python or --speed, it updates the last clone and runs that.
"""

import argparse
import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from scripts.wine import binding, checks
from scripts.wine.clone import Clone
from scripts.wine.machine import Machine

# A test may first have to compile, on busy cores. One that hangs ends the run, which names it.
_TEST_SECONDS = 600
_PYTEST = (
    *("-m", "pytest", f"--timeout={_TEST_SECONDS}", "--max-worker-restart=0"),
    # This limit needs no GIL.
    *("-o", f"faulthandler_timeout={_TEST_SECONDS + 30}", "-o", "faulthandler_exit_on_timeout=1"),
)


@contextlib.contextmanager
def step(title: str) -> Iterator[None]:
    print(f"== {title}", flush=True)
    start = time.monotonic()
    yield
    print(f"== That took {time.monotonic() - start:.0f} s.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m scripts.wine", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--python", nargs=argparse.REMAINDER, help="arguments for Windows's Python")
    parser.add_argument("--speed", type=Path, metavar="MODEL", help="time a GGUF on both systems")
    parser.add_argument("--prepare", action="store_true", help="only install and download")
    arguments, tests = parser.parse_known_args()
    clone = Clone(machine := Machine())
    with contextlib.ExitStack() as stack:
        with step("Wine, Windows's Python, and llama.cpp for Windows"):
            stack.enter_context(machine.running())
            wheel = binding.wheel()
        if arguments.prepare:
            checks.model()
            return
        if not (tests or arguments.python or arguments.speed):
            clone.remove()
            with step("The README's set-up"):
                clone.copy()
                clone.set_up(wheel)
            with step("SmolLM2-135M"):
                checks.same_text(clone, model := checks.model())
                checks.tool_call(clone, model)
        with step("The set-up for tests"):
            clone.copy()
            clone.set_up(wheel, "--develop")
        if arguments.speed:
            checks.compare_speed(clone, arguments.speed.resolve())
            return
        quick = ["-q", f"-n{os.cpu_count()}", "--dist", "worksteal", "-m", "not gpu and not slow"]
        # Wine can leave a killed process's socket open, and some tests kill a worker or a server.
        # The summary lists each rerun.
        quick += ["--reruns", "1", "-raR"]
        words = arguments.python or [*_PYTEST, *(tests or quick)]
        with step(" ".join(["python", *words])):
            machine.run([clone.python, *words], clone.folder, {}, silence=2 * _TEST_SECONDS)


if __name__ == "__main__":
    main()
