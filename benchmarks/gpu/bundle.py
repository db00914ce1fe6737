"""This script downloads what the GPU check needs besides the checkout: wheels and source."""

import argparse
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from benchmarks.gpu.check import BUNDLE, manifest
from scripts import llama, vendored
from scripts.source import ROOT

LIMIT = 64 << 20
_FOR_THE_BINDING = ("diskcache", "jinja2")
_FOR_THE_TESTS = ("hypothesis", "pytest-asyncio", "pytest-timeout", "pytest-xdist", "tokenizers")
# The binding comes as source, and only the chat's tools need the other.
_LEFT_OUT = ("llama-cpp-python", "mcp")
# pip matches the minor version of glibc exactly. llguidance needs 2.31.
_GLIBC = range(17, 32)


def requirements() -> list[str]:
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    kept = [need for need in needs if not need.startswith(_LEFT_OUT)]
    return [*kept, *_FOR_THE_BINDING, *_FOR_THE_TESTS]


def download_wheels(folder: Path, python: str, machine: str) -> None:
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--python-version", python, *(f"--platform={each}_{machine}" for each in systems)]
    llama.run([*command, "-c", ROOT / "constraints.txt", "-d", folder, *requirements()])


def checkout_size() -> int:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, encoding="utf-8").split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the other machine's version")
    parser.add_argument("--machine", default=platform.machine(), help="its `uname -m`")
    parser.add_argument("--list", action="store_true", help="only print the packages it needs")
    arguments = parser.parse_args()
    if arguments.list:
        print(*requirements(), sep="\n")
        return
    BUNDLE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUNDLE.parent) as scratch:
        folder = Path(scratch, "bundle")
        download_wheels(folder / "wheels", arguments.python, arguments.machine)
        with tarfile.open(folder / "source.tar.xz", "w:xz", preset=2) as archive:
            archive.add(llama.source(), "source")
            archive.add(vendored.folder(), f"cache/localspec-build/{vendored.folder().name}")
        described = json.dumps(manifest(arguments.python, arguments.machine))
        (folder / "manifest.json").write_text(described, "utf-8")
        shutil.rmtree(BUNDLE, ignore_errors=True)
        folder.rename(BUNDLE)
    size = checkout_size() + sum(f.stat().st_size for f in BUNDLE.rglob("*") if f.is_file())
    print(f"The checkout and {BUNDLE.relative_to(ROOT)} take {size / 2**20:.1f} MiB together.")
    if size > LIMIT:
        sys.exit(f"That is over {LIMIT >> 20} MiB. Move untracked files away.")


if __name__ == "__main__":
    main()
