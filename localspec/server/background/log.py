"""The log of a server in the background, which is its standard output and error."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from localspec_registry import folders, private

MAX_BYTES = 2_000_000
_CHECK_SECONDS = 5


def path_for(port: int) -> Path:
    return folders.cache() / f"server-{port}.log"


def opened(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    trim(path)
    return open(path, "ab", opener=private.opener)


def size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def lines_after(path: Path, offset: int) -> list[str]:
    """The lines written since it had that size, or all if it has been trimmed since."""
    data = path.read_bytes() if path.exists() else b""
    return data[offset if offset <= len(data) else 0 :].decode(errors="replace").splitlines()


def trim(path: Path) -> bool:
    """Moves a full log's content to `NAME.1`, and gives whether it was full.

    It is copied and not renamed, since llama.cpp and child processes write to the open file too.
    """
    is_full = False
    with contextlib.suppress(OSError):
        if is_full := size(path) > MAX_BYTES:
            try:
                private.touch(older := path.with_suffix(".log.1"))
                shutil.copyfile(path, older)
            finally:
                os.truncate(path, 0)
    return is_full


@contextlib.contextmanager
def kept_small(path: Path, descriptor: int = 2) -> Iterator[None]:
    """`descriptor` is open on the log. Windows does not pass on to a child that it appends."""

    def keep() -> None:
        while not ended.wait(_CHECK_SECONDS):
            if trim(path):
                os.lseek(descriptor, 0, os.SEEK_END)

    ended = threading.Event()
    threading.Thread(target=keep, name="log", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
