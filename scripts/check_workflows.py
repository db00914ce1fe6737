"""Checks GitHub's workflows with actionlint, and which wheels cibuildwheel would build.

Both tools are kept in the build cache. Standard library only.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scripts import llama, source

ACTIONLINT = "1.7.12"
WORKFLOWS = source.ROOT / ".github/workflows"
# A py3-none wheel serves every Python, so each runner builds one.
WHEELS = {
    ("linux", "x86_64"): "cp311-manylinux_x86_64",
    ("linux", "aarch64"): "cp311-manylinux_aarch64",
    ("macos", "arm64"): "cp311-macosx_arm64",
    ("windows", "AMD64"): "cp311-win_amd64",
}


def actionlint() -> Path:
    prefix = source.cache_folder() / f"actionlint-{ACTIONLINT}"
    program = prefix / "bin/actionlint"
    if program.exists():
        return program
    if installed := shutil.which("actionlint"):
        return Path(installed)
    if not shutil.which("micromamba"):
        sys.exit("Put actionlint on the PATH, or micromamba, which takes it from conda-forge.")
    shutil.rmtree(prefix, ignore_errors=True)
    wanted = ("--override-channels", "-c", "conda-forge", f"actionlint={ACTIONLINT}")
    llama.run(["micromamba", "create", "--yes", "--quiet", "-p", prefix, *wanted])
    return program


def cibuildwheel() -> Path:
    """A folder for `PYTHONPATH` with the version that the workflow names."""
    pin = re.search(r"pypa/cibuildwheel@v(\S+)", (WORKFLOWS / "wheels.yml").read_text("utf-8"))
    assert pin
    folder = source.cache_folder() / f"cibuildwheel-{pin[1]}"
    if not (folder / "done").exists():
        install = ("-m", "pip", "install", "--quiet", "--upgrade", "--target", folder)
        llama.run([sys.executable, *install, f"cibuildwheel=={pin[1]}"])
        (folder / "done").touch()
    return folder


def main() -> None:
    llama.run([actionlint(), *sorted(WORKFLOWS.glob("*.yml"))])
    command = [sys.executable, "-m", "cibuildwheel", "--print-build-identifiers"]
    environment = os.environ | {"PYTHONPATH": str(cibuildwheel())}
    for (system, machine), wanted in WHEELS.items():
        done = subprocess.run(
            [*command, "--platform", system, "--archs", machine],
            cwd=source.ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        if done.returncode or done.stdout.split() != [wanted]:
            sys.exit(f"cibuildwheel would build {done.stdout.split()}, and not just {wanted}.")


if __name__ == "__main__":
    main()
