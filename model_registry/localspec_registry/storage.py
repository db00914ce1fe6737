"""Reads and atomically writes versioned JSON files, and replaces files safely on Windows."""

import contextlib
import json
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from localspec_registry import folders
from localspec_registry.errors import StorageError

# Windows's errors for a file that another program has open or mapped. Scanners open new files.
_IN_USE = (5, 32, 1224)
_RETRIES, _RETRY_SECONDS = 20, 0.1

T = TypeVar("T")


def in_use(error: OSError) -> bool:
    return getattr(error, "winerror", None) in _IN_USE


def replace(source: Path, path: Path) -> Path:
    """`Path.replace`, which on Windows waits two seconds for other programs to close the files."""
    return _retrying(lambda: source.replace(path))


def delete(path: Path) -> None:
    """Deletes a file if it exists, and waits as `replace` does."""
    _retrying(lambda: path.unlink(missing_ok=True))


def extend(path: Path, size: int) -> None:
    """Lengthens a file with zeros that take no room. `os.truncate` would write them on Windows."""
    if sys.platform == "win32":
        import msvcrt

        import win32file
        import winioctlcon

        with path.open("r+b", buffering=0) as file:
            handle = msvcrt.get_osfhandle(file.fileno())
            win32file.DeviceIoControl(handle, winioctlcon.FSCTL_SET_SPARSE, None, None)
            file.seek(size)
            win32file.SetEndOfFile(handle)
    else:
        os.truncate(path, size)


def _retrying(action: Callable[[], T]) -> T:
    for _ in range(_RETRIES):
        try:
            return action()
        except OSError as error:
            if not in_use(error):
                raise
        time.sleep(_RETRY_SECONDS)
    return action()


def read(path: Path, version: int) -> dict[str, Any]:
    """The file's entries, or none if it does not exist yet."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > version:
            raise StorageError(f"{path} was written by a newer localspec. Upgrade localspec.")
        return dict(stored["entries"])
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}. Check its folder.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path) from error


def damaged(path: Path) -> StorageError:
    return StorageError(f"{path} is damaged. Restore it, or move it away to start afresh.")


@contextlib.contextmanager
def replacing(path: Path, scratch: Path) -> Iterator[IO[str]]:
    """Opens `scratch`, which takes the place of `path` once all of it is on the disk."""
    with scratch.open("w", encoding="utf-8") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    replace(scratch, path)


def write(path: Path, version: int, entries: dict[str, Any]) -> None:
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, scratch) as file:
            json.dump({"version": version, "entries": entries}, file, indent=1)
    except OSError as error:
        with contextlib.suppress(OSError):
            scratch.unlink()
        advice = "Close the program that has it open" if in_use(error) else "Check its folder"
        raise StorageError(f"Cannot write {path}: {error.strerror}. {advice}.") from error


class Cache:
    """A JSON file of entries that can be worked out again, so that losing it is never an error."""

    def __init__(self, name: str, version: int) -> None:
        self._name = f"{name}.v{version}.json"
        self._version = version

    def read(self) -> dict[str, Any]:
        try:
            return read(folders.cache() / self._name, self._version)
        except StorageError:
            return {}

    def update(self, entries: dict[str, Any], keep: Callable[[str], bool] = lambda _: True) -> None:
        """Adds entries. Of the older ones, only those stay whose keys pass `keep`."""
        kept = {key: value for key, value in self.read().items() if keep(key)}
        with contextlib.suppress(StorageError):
            write(folders.cache() / self._name, self._version, kept | entries)
