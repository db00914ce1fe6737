"""Installs our wheel in a new environment outside the checkout, and uses it there.

It takes llama.cpp from the set-up of this clone. Standard library only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts import wheels
from scripts.environment import CONSTRAINTS, Environment
from scripts.source import ROOT

MAKE_MODEL = """
import sys
from tests.support import tiny
tiny.scripted_model(sys.argv[1], ["It ", "works"])
"""
CALL_A_TOOL = """
from pathlib import Path
from localspec.doctor import process, results, runner
process.run(result := results.CheckResult(runner.TOOLS), Path.cwd(), 0, len)
raise SystemExit(None if result.state == "passed" else result.log + result.summary)
"""
OPEN_CHAT = """
from localspec_tui.chat.app import ChatApp, Defaults
async def leave(pilot): pilot.app.exit()
app = ChatApp(Defaults())
app.run(headless=True, auto_pilot=leave)
raise SystemExit(app.return_code)
"""


def only_wheel(path: Path) -> Path:
    found = [path] if path.is_file() else sorted(path.glob("*.whl"))
    if len(found) != 1:
        sys.exit(f"{path} must be a wheel, or a folder with one wheel. It has {len(found)}.")
    if "-py3-none-" not in found[0].name or found[0].name.endswith("-any.whl"):
        sys.exit(f"{found[0].name} is not tagged for every Python 3 on one platform.")
    return found[0].resolve()


def check(wheel: Path | None, folder: Path, without_compiler: bool) -> None:
    clone, own = Environment(), Environment(folder / "env")
    if not (state := clone.state()):
        sys.exit("Run `python -m scripts.bootstrap` first.")
    environment = os.environ | {"LOCALSPEC_HOME": str(folder / "home"), "PYTHONUTF8": "1"}
    environment.pop("PYTHONPATH", None)
    if without_compiler:
        environment.pop("CXX", None)
        environment["PATH"] = str(Path(own.python).parent)

    def run(*command: object, cwd: Path = folder) -> str:
        arguments = [str(part) for part in command]
        done = subprocess.run(
            arguments, cwd=cwd, env=environment, input="", stdout=subprocess.PIPE, encoding="utf-8"
        )
        if done.returncode:
            sys.exit(f"{done.stdout}This failed, for the reason above: {' '.join(arguments)}")
        return done.stdout

    # The clone's pip serves both environments, and only what runs is compiled. That saves time.
    run(clone.python, "-m", "venv", "--without-pip", own.folder)
    if not wheel:
        run(*wheels.pip(clone.python, "wheel", "-q", "--no-deps", ROOT))
        wheel = only_wheel(folder)
    packages = wheel, wheels.obtain(state.build, clone.python), *state.build.runtime
    install = "--python", own.python, "install", "-q", "--no-compile", "-c", CONSTRAINTS
    run(*wheels.pip(clone.python, *install, *packages))
    run(clone.python, "-c", MAKE_MODEL, folder / "m.gguf", cwd=ROOT)

    localspec = Path(own.python).with_stem("localspec")
    reply = run(localspec, "run", "m.gguf", "Hi", "--draft", "m.gguf")
    if reply != "It works\n":
        sys.exit(f"The installed wheel replied {reply!r}.")
    report = run(localspec, "doctor", "m.gguf", "--gpu-layers", 0)
    if "100% of the weights" not in " ".join(report.split()):
        sys.exit(f"The installed wheel does not use its kernels:\n{report}")
    run(localspec, "catalog")
    run(own.python, "-c", CALL_A_TOOL)
    run(own.python, "-c", OPEN_CHAT)
    print(f"{wheel.name} installs outside the checkout, replies on its kernels and calls a tool.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.check_wheel", description=__doc__)
    parser.add_argument("wheel", nargs="?", type=Path, help="or its folder; else one is built")
    parser.add_argument("--without-compiler", action="store_true", help="hide the system's")
    arguments = parser.parse_args()
    wheel = only_wheel(arguments.wheel) if arguments.wheel else None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        check(wheel, Path(folder), arguments.without_compiler)


if __name__ == "__main__":
    main()
