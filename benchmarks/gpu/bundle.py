"""Prepares all that the GPU check needs beside the checkout. This is the part that downloads."""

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

import localspec
from benchmarks import recording
from benchmarks.gpu.workplace import BUNDLE, ROOT, manifest
from scripts import llama, vendored

LIMIT = 64 << 20
# The binding needs the first two of these.
_ALSO = (
    "diskcache",
    "jinja2",
    "hypothesis",
    "pytest",
    "pytest-asyncio",
    "pytest-timeout",
    "tokenizers",
)
# The binding comes as source, and only the chat's tools need the other.
_LEFT_OUT = ("llama-cpp-python", "mcp")
# pip matches these exactly. llguidance needs 2.31.
_GLIBC = range(17, 32)


def requirements() -> list[str]:
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [*_ALSO, *(need for need in needs if not need.startswith(_LEFT_OUT))]


def wheels(folder: Path, python: str, machine: str) -> None:
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--python-version", python, *(f"--platform={each}_{machine}" for each in systems)]
    llama.run([*command, "-c", ROOT / "constraints.txt", "-d", folder, *requirements()])


def record(model: str, path: Path) -> str:
    """Gives the names of the pair."""
    try:
        pair = localspec.pull(model)
    except localspec.LocalspecError as error:
        sys.exit(str(error))
    if not pair.draft:
        sys.exit(f"{model} has no draft in the catalog. Choose another, or give --recording.")
    command = [sys.executable, "-m", "benchmarks.recording", pair.target.path, path]
    llama.run([*command, "--draft", pair.draft.path])
    return f"{pair.target.name} with {pair.draft.name}"


def require_replayable(path: Path) -> None:
    try:
        takes = recording.load(path)
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"{path} is not a file from benchmarks.recording: {error}")
    if not takes or any(take.temperature or len(take.rows) < 2 for take in takes):
        sys.exit(f"{path} must hold replies at temperature 0, recorded with a draft.")


def checkout_size() -> int:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the other machine's version")
    parser.add_argument("--machine", default=platform.machine(), help="its `uname -m`")
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument("--model", default="smollm2", help="is pulled, and recorded with its draft")
    origin.add_argument("--recording", type=Path, help="one that benchmarks.recording has made")
    arguments = parser.parse_args()
    if arguments.recording:
        require_replayable(arguments.recording)
    BUNDLE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUNDLE.parent) as scratch:
        folder = Path(scratch, "bundle")
        wheels(folder / "wheels", arguments.python, arguments.machine)
        with tarfile.open(folder / "source.tar.xz", "w:xz", preset=2) as archive:
            archive.add(llama.source(), "source")
            archive.add(vendored.folder(), f"cache/localspec-build/{vendored.folder().name}")
        if arguments.recording:
            recorded = arguments.recording.name
            shutil.copyfile(arguments.recording, folder / "recording.json")
        else:
            recorded = record(arguments.model, folder / "recording.json")
        facts = manifest(arguments.python, arguments.machine) | {"recorded": recorded}
        (folder / "manifest.json").write_text(json.dumps(facts))
        shutil.rmtree(BUNDLE, ignore_errors=True)
        folder.rename(BUNDLE)
    size = checkout_size() + sum(f.stat().st_size for f in BUNDLE.rglob("*") if f.is_file())
    print(f"The checkout and {BUNDLE.relative_to(ROOT)} take {size / 2**20:.1f} MiB together.")
    if size > LIMIT:
        sys.exit(f"That is over {LIMIT >> 20} MiB. Move untracked files away, or record less.")


if __name__ == "__main__":
    main()
