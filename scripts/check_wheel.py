"""Builds the wheel, installs it in a new environment outside the checkout, and gets a reply."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts import bootstrap

MAKE_MODEL = "from tests.support import tiny; tiny.scripted_model({path!r}, ['It ', 'works'])"
OPEN_CHAT = """
from localspec_tui.chat.app import ChatApp, Defaults
async def leave(pilot): pilot.app.exit()
app = ChatApp(Defaults())
app.run(headless=True, auto_pilot=leave)
raise SystemExit(app.return_code)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"LOCALSPEC_HOME": f"{folder}/home"}

        def run(*command: object, cwd: Path | str = folder) -> str:
            arguments = [str(part) for part in command]
            return subprocess.check_output(arguments, cwd=cwd, env=environment, input="", text=True)

        python, localspec = f"{folder}/env/bin/python", f"{folder}/env/bin/localspec"
        run(sys.executable, "-m", "venv", "env")
        run(python, "-m", "pip", "wheel", "-q", "--no-deps", bootstrap.ROOT)
        wheels = [*Path(folder).glob("*.whl"), bootstrap.build_wheel(bootstrap.present()[0])]
        run(python, "-m", "pip", "install", "-q", "-c", bootstrap.CONSTRAINTS, *wheels)
        run(sys.executable, "-c", MAKE_MODEL.format(path=f"{folder}/m.gguf"), cwd=bootstrap.ROOT)
        reply = run(localspec, "run", "m.gguf", "Hi", "--draft", "m.gguf")
        if reply != "It works\n":
            sys.exit(f"The installed wheel replied {reply!r}.")
        if "100% of the weights" not in " ".join(run(localspec, "doctor", "m.gguf").split()):
            sys.exit(f"The installed wheel does not use its kernels:\n{run(localspec, 'doctor')}")
        run(localspec, "catalog")
        run(python, "-c", OPEN_CHAT)
    print("The wheel installs outside the checkout and replies on its kernels.")


if __name__ == "__main__":
    main()
