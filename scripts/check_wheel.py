"""Builds the wheel, installs it in a new environment outside the checkout, and gets a reply."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts import wheels
from scripts.environment import CONSTRAINTS, Environment
from scripts.source import ROOT

MAKE_MODEL = "from tests.support import tiny; tiny.scripted_model({path!r}, ['It ', 'works'])"
OFFER_A_TOOL = "import localspec; localspec.load('m.gguf').chat('Hi', tools=[{'name': 'f'}]).text()"
OPEN_CHAT = """
from localspec_tui.chat.app import ChatApp, Defaults
async def leave(pilot): pilot.app.exit()
app = ChatApp(Defaults())
app.run(headless=True, auto_pilot=leave)
raise SystemExit(app.return_code)
"""


def main() -> None:
    if not (state := Environment().state()):
        sys.exit("Run `make setup` first.")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"LOCALSPEC_HOME": f"{folder}/home"}

        def run(*command: object, cwd: Path | str = folder) -> str:
            arguments = [str(part) for part in command]
            return subprocess.check_output(arguments, cwd=cwd, env=environment, input="", text=True)

        python, localspec = f"{folder}/env/bin/python", f"{folder}/env/bin/localspec"
        run(sys.executable, "-m", "venv", "env")
        run(python, "-m", "pip", "wheel", "-q", "--no-deps", ROOT)
        binding = wheels.obtain(state.build, python), *state.build.runtime
        packages = [*Path(folder).glob("*.whl"), *binding]
        run(python, "-m", "pip", "install", "-q", "-c", CONSTRAINTS, *packages)
        run(sys.executable, "-c", MAKE_MODEL.format(path=f"{folder}/m.gguf"), cwd=ROOT)
        reply = run(localspec, "run", "m.gguf", "Hi", "--draft", "m.gguf")
        if reply != "It works\n":
            sys.exit(f"The installed wheel replied {reply!r}.")
        if "100% of the weights" not in " ".join(run(localspec, "doctor", "m.gguf").split()):
            sys.exit(f"The installed wheel does not use its kernels:\n{run(localspec, 'doctor')}")
        run(localspec, "catalog")
        run(python, "-c", OFFER_A_TOOL)
        run(python, "-c", OPEN_CHAT)
    print("The wheel installs outside the checkout and replies on its kernels.")


if __name__ == "__main__":
    main()
