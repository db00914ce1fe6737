"""A clean copy of this checkout on the Windows machine, set up as the README says."""

import contextlib
import functools
import http.server
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from scripts.source import ROOT
from scripts.wine.machine import Machine


class Clone:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        # Users' folders have spaces and accents in their names.
        self.folder = machine.drive / "Zoë Smith/localspec"
        self.python = self.folder / ".venv/Scripts/python.exe"
        self.command = self.folder / ".venv/Scripts/localspec.exe"

    def remove(self) -> None:
        downloads = self.machine.drive.glob("users/*/.cache/localspec-build/prebuilt-*")
        for folder in (self.folder, *downloads):
            shutil.rmtree(folder, ignore_errors=True)

    def copy(self) -> None:
        """Takes the files as they are now, committed or not, and removes those that are gone."""
        self.folder.mkdir(parents=True, exist_ok=True)
        names = {name for name in _unignored(ROOT) if (ROOT / name).is_file()}
        for name in _unignored(self.folder) - names:
            (self.folder / name).unlink(missing_ok=True)
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, self.folder / name)

    def set_up(self, wheel: Path, *flags: str) -> None:
        """conda-forge has no `py`, which would only find this Python and start it."""
        with _index(wheel) as address:
            settings = {"LOCALSPEC_WHEEL_INDEX": address, "CI": ""}
            words = "-m", "scripts.bootstrap", *flags
            self.machine.run([self.machine.python, *words], self.folder, settings)


def _unignored(folder: Path) -> set[str]:
    """The files that this repository tracks, and those in the folder that it does not ignore."""
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    found = subprocess.check_output(["git", f"--work-tree={folder}", *listing], cwd=ROOT)
    return set(os.fsdecode(found).split("\0")[:-1])


class _Pages(http.server.SimpleHTTPRequestHandler):
    def log_message(self, format: str, *arguments: object) -> None:
        pass


@contextlib.contextmanager
def _index(wheel: Path) -> Iterator[str]:
    """An index on loopback, laid out as the binding's own, that has only the wheel for the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        (page := Path(folder, "cpu/llama-cpp-python")).mkdir(parents=True)
        (page / wheel.name).symlink_to(wheel)
        pages = functools.partial(_Pages, directory=folder)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), pages) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()
