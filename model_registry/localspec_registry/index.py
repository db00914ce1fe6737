"""`library.json`: the models that were pulled or imported, by name."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from localspec_registry import folders, modelfile, storage
from localspec_registry.errors import StorageError

VERSION = 1
OWNED = ("downloaded", "built")


@dataclass(frozen=True)
class Record:
    """`path` is relative to the models folder for our own files, so that the folder can move."""

    path: str
    origin: str
    stamp: list[int]
    repo: str = ""
    draft: str | None = None

    @property
    def location(self) -> Path:
        return folders.models() / self.path


def read() -> dict[str, Record]:
    try:
        return {name: Record(**fields) for name, fields in storage.read(_path(), VERSION).items()}
    except TypeError as error:
        raise storage.damaged(_path()) from error


def add(name: str, path: Path, origin: str, repo: str = "") -> None:
    stored = path.relative_to(folders.models()).as_posix() if origin in OWNED else str(path)
    with editing() as records:
        records[name] = Record(stored, origin, modelfile.stamp(path), repo)


@contextlib.contextmanager
def editing() -> Iterator[dict[str, Record]]:
    from filelock import FileLock

    try:
        folders.data().mkdir(parents=True, exist_ok=True)
        with FileLock(_path().with_suffix(".lock")):
            records = read()
            yield records
            storage.write(_path(), VERSION, {name: asdict(r) for name, r in records.items()})
    except OSError as error:
        raise StorageError(
            f"Cannot change {error.filename}: {error.strerror}. Check its permissions."
        ) from error


def _path() -> Path:
    return folders.data() / "library.json"
