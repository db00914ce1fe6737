"""Notices that a loaded model's file has been written to, which changes its mapped weights."""

import hashlib
import os
from pathlib import Path

from localspec.errors import DecodeError, LoadError
from localspec_registry.metadata import modelfile

_SAMPLES, _SAMPLE_BYTES = 64, 1024


class ModelFileWatch:
    """A watch on a model's files. It keeps them open, so moving or deleting them does no harm.

    `identity` is a hash that distinguishes these weights without reading all of them.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._files = [part.open("rb", buffering=0) for part in modelfile.parts(path)]
        except OSError as error:
            raise LoadError(f"Cannot read {error.filename}: {error.strerror}. Check it.") from error
        self._stamps = self._stamp()
        self.identity = self._identify()

    def require_unchanged(self) -> None:
        # Renaming and `chmod` move a stamp too, so a new stamp is only a reason to look closer.
        if (stamps := self._stamp()) != self._stamps:
            if self._identify() != self.identity:
                raise DecodeError(
                    f"{self._path} has changed since it was loaded. Load the model again."
                )
            self._stamps = stamps

    def is_at_its_path(self) -> bool:
        """Whether these weights could be loaded again."""
        return identity_of(self._path) == self.identity

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _stamp(self) -> list[tuple[int, int, int]]:
        facts = (os.fstat(file.fileno()) for file in self._files)
        return [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in facts]

    def _identify(self) -> str:
        digest = hashlib.sha256()
        for file, (size, modified, _) in zip(self._files, self._stamp(), strict=True):
            digest.update(f"{size} {modified}".encode())
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()


def identity_of(path: Path) -> str | None:
    """The `identity` of the file at this path, or None if it cannot be read."""
    try:
        (file := ModelFileWatch(path)).close()
    except LoadError:
        return None
    return file.identity
