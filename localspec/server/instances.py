"""Where this user's servers listen, so that `localspec ps` can find them."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from localspec_registry import folders


def _folder() -> Path:
    return folders.cache() / "servers.v1"


@contextlib.contextmanager
def announced(url: str) -> Iterator[None]:
    """A server that cannot leave its note serves all the same."""
    note = _folder() / f"{os.getpid()}.json"
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        said = {"url": url, "started": psutil.Process().create_time()}
        note.write_text(json.dumps(said), "utf-8")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            note.unlink()


def urls() -> list[str]:
    """A killed server leaves its note behind, and its id may be another process's by now."""
    found = []
    for note in sorted(_folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, psutil.Error):
            said, process = json.loads(note.read_bytes()), psutil.Process(int(note.stem))
            same = abs(process.create_time() - said["started"]) < 2
            if same and process.status() != psutil.STATUS_ZOMBIE:
                found.append(str(said["url"]))
    return found
