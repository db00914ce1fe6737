"""The scratch folder is the temporary folder that holds the checks' generated models."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from localspec_registry.errors import StorageError
from localspec_registry.progress import size_text

# This is enough for all but the large model, which is written only where it fits.
MIN_FREE_BYTES = 200 * 10**6
_PREFIX = "localspec-doctor-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    parent = Path(tempfile.gettempdir())
    _remove_abandoned(parent)
    if (free := shutil.disk_usage(parent).free) < MIN_FREE_BYTES:
        raise StorageError(
            f"The checks need {size_text(MIN_FREE_BYTES)} in {parent}, which has "
            f"{size_text(free)} free. Make room there, or name another folder in TMPDIR."
        )
    folder = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-"))
    try:
        yield folder
    finally:
        # On Windows, a virus scanner or a process that is ending may still hold a file.
        for pause in (0, 0.5, 2):
            if folder.exists():
                time.sleep(pause)
                shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Removes the folders of runs that were killed outright."""
    for folder in parent.glob(f"{_PREFIX}*-*"):
        owner = folder.name.removeprefix(_PREFIX).partition("-")[0]
        if owner.isdecimal() and len(owner) < 10 and not psutil.pid_exists(int(owner)):
            shutil.rmtree(folder, ignore_errors=True)
