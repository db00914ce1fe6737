"""The folder in which a check works, and the Python that it makes there. Standard library only."""

import json
import os
import platform
import shutil
import sys
import tarfile
import venv
import zipfile
from dataclasses import dataclass
from pathlib import Path

from scripts import source

ROOT = source.ROOT
BUNDLE = ROOT / "build/gpu-bundle"


def manifest(python: str, machine: str) -> dict[str, object]:
    """What a bundle must have been made for."""
    binding = source.binding_version()
    return {"version": 1, "binding": binding, "python": python, "machine": machine}


def recording_path() -> Path:
    return BUNDLE / "recording.json"


def open_bundle() -> str:
    """Gives what its recording is of, if it suits this machine."""
    python, machine = ".".join(platform.python_version_tuple()[:2]), platform.machine()
    remedy = (
        f"Where there is a network, run `make gpu-bundle ARGS='--python {python} "
        f"--machine {machine}'`, and copy {BUNDLE.relative_to(ROOT)} here."
    )
    try:
        facts = json.loads((BUNDLE / "manifest.json").read_text())
    except (OSError, ValueError):
        sys.exit(f"There is no bundle. {remedy}")
    for name, wanted in manifest(python, machine).items():
        if facts.get(name) != wanted:
            sys.exit(f"The bundle is for {name} {facts.get(name)}, not {wanted}. {remedy}")
    return facts["recorded"]


@dataclass(frozen=True)
class Workplace:
    """`small` is a rehearsal. `built` and `server` are ready-made libraries and llama-server."""

    backend: str
    small: bool
    built: str | None
    server: str | None
    cmake_flags: list[str]

    @property
    def folder(self) -> Path:
        return ROOT / "build" / f"gpu-check-{self.backend}{'-small' * self.small}"

    @property
    def python(self) -> Path:
        return self.folder / "python/bin/python"

    @property
    def llama_server(self) -> str:
        return self.server or str(self.folder / "llama/bin/llama-server")

    def environment(self) -> dict[str, str]:
        roots = [ROOT, ROOT / "tui", ROOT / "model_registry", self.folder / "source"]
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, roots)),
            "PYTHONUNBUFFERED": "1",
            "LLAMA_CPP_LIB_PATH": self.built or str(self.folder / "llama/bin"),
            "LOCALSPEC_KERNELS_FOLDER": str(self.folder),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "HF_HUB_OFFLINE": "1",
        }

    def unpack(self) -> None:
        """Needs neither pip nor any package that the machine has."""
        if (self.folder / "stages").exists():
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        venv.create(self.folder / "python", symlinks=True)
        [packages] = self.folder.glob("python/lib/*/site-packages")
        for wheel in BUNDLE.glob("wheels/*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        with tarfile.open(BUNDLE / "source.tar.xz") as archive:
            archive.extractall(self.folder, filter="data")
        (self.folder / "stages").mkdir()
