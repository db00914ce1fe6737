"""Reads and edits `library.json`, the index of the models that were pulled or imported."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from localspec_registry import folders, storage
from localspec_registry.errors import StorageError
from localspec_registry.metadata import modelfile

VERSION = 2
OWNED = ("downloaded", "built")


@dataclass(frozen=True)
class LibraryEntry:
    """One model in the index. Its fields are the keys in the file.

    `path` is relative to the models folder for our own files, so that the folder can move. It came
    from `file` at `revision` of `repo`, as far as those are known. `hashes` are those of the files
    in its folder. `draft` and `head` were pulled with it, and `asked` is false for a model that
    came only as another's draft. `lacks` lists the extras that the hub turned out not to have.
    """

    path: str
    origin: str
    stamp: list[int]
    repo: str = ""
    draft: str | None = None
    head: str | None = None
    file: str = ""
    revision: str = ""
    hashes: dict[str, str] = field(default_factory=dict)
    asked: bool = True
    lacks: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, path: Path, origin: str, **fields: Any) -> "LibraryEntry":
        stored = path.relative_to(folders.models()).as_posix() if origin in OWNED else str(path)
        return cls(stored, origin, modelfile.stamp(path), **fields)

    @property
    def location(self) -> Path:
        return folders.models() / self.path

    @property
    def own_files(self) -> list[Path]:
        """The files that localspec may delete. An edited index cannot point it at any others."""
        folder = self.location.parent
        if self.origin not in OWNED or folder.resolve().parent != folders.models().resolve():
            return []
        return [*modelfile.parts(self.location), *(folder / Path(n).name for n in self.hashes)]


def read() -> dict[str, LibraryEntry]:
    """The entries by name. A file of version 1 is not rewritten until something changes."""
    entries = storage.read(file_path(), VERSION)
    try:
        records = {name: LibraryEntry(**fields) for name, fields in entries.items()}
    except TypeError as error:
        raise storage.damaged(file_path()) from error
    # Version 1 shows that a draft came with a model only by listing it right after that.
    for model, name in itertools.pairwise(records):
        if "asked" not in entries[name] and records[model].draft == name:
            records[name] = dataclasses.replace(records[name], asked=False)
    return records


def add(name: str, path: Path, origin: str, repo: str = "", **fields: Any) -> None:
    """Adds or replaces an entry. A replaced model keeps its drafts."""
    with editing() as records:
        if old := records.get(name):
            fields |= {"draft": old.draft, "head": old.head, "asked": old.asked}
        records[name] = LibraryEntry.of(path, origin, repo=repo, **fields)


def change(name: str, **fields: Any) -> None:
    """Changes fields of an entry. A model that is not in the index is ignored."""
    with editing() as records:
        if name in records:
            records[name] = dataclasses.replace(records[name], **fields)


@contextlib.contextmanager
def editing() -> Iterator[dict[str, LibraryEntry]]:
    from filelock import FileLock

    try:
        folders.data().mkdir(parents=True, exist_ok=True)
        with FileLock(file_path().with_suffix(".lock")):
            before = read()
            yield (records := dict(before))
            if records != before:
                storage.write(
                    file_path(), VERSION, {name: asdict(r) for name, r in records.items()}
                )
    except OSError as error:
        raise StorageError(
            f"Cannot change {error.filename}: {error.strerror}. Check its permissions."
        ) from error


def file_path() -> Path:
    return folders.data() / "library.json"
