"""Each server leaves a file with its address, so that `localspec ps` can find it."""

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
    """A server that cannot leave its file serves all the same."""
    file = _folder() / f"{os.getpid()}.json"
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        facts = {"url": url, "started": psutil.Process().create_time()}
        file.write_text(json.dumps(facts), "utf-8")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            file.unlink()


def urls() -> list[str]:
    """A killed server leaves its file behind, and its id may be another process's by now."""
    found = []
    for file in sorted(_folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, psutil.Error):
            facts, process = json.loads(file.read_bytes()), psutil.Process(int(file.stem))
            same = abs(process.create_time() - facts["started"]) < 2
            if same and process.status() != psutil.STATUS_ZOMBIE:
                found.append(str(facts["url"]))
    return found
