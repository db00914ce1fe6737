"""The prompt cache on disk, which keeps long sequences for later processes.

A file is a zip archive, whose checksums keep a damaged state from reaching llama.cpp. Its name is
the model's key, a hash of its salt if it has one, a hash of its label, and a random part. It gets
that name only once it is whole. Losing a file is never an error.
"""

import contextlib
import hashlib
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from localspec.backend.kv.states import SeqState
from localspec_registry import folders, private, storage

VERSION = 1


@dataclass(frozen=True)
class DiskEntry:
    """What a file holds, short of the states themselves."""

    path: Path
    tokens: list[int]
    checkpoints: list[int]

    def has_label(self, label: str) -> bool:
        return self.path.name.split("-")[1] == _hashed(label)

    def load(self) -> SeqState | None:
        with _discarding_if_unsound(self.path), zipfile.ZipFile(self.path) as archive:
            checkpoints = {n: archive.read(f"checkpoint-{n}") for n in self.checkpoints}
            head_state = archive.read("trail") if "trail" in archive.namelist() else b""
            snapshot = SeqState(self.tokens, archive.read("state"), checkpoints, head_state)
            self.touch()
            return snapshot
        return None

    def touch(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path)

    def remove(self) -> None:
        _remove(self.path)


class DiskPromptCache:
    """One model's files. All models' together stay within `limit` bytes, by last use."""

    def __init__(self, key: str, limit: int) -> None:
        self._key, self._limit, self._folder = key, limit, folder()
        self._known: dict[Path, DiskEntry] = {}

    def listed(self, salt: str | None = None) -> list[DiskEntry]:
        paths = _files(self._folder, f"{self._key}[.-]*.zip")
        self._known = {path: self._known[path] for path in paths if path in self._known}
        paths = [path for path in paths if path.match(f"{self._prefix(salt)}-*")]
        for path in paths:
            with _discarding_if_unsound(path):
                self._known[path] = self._known.get(path) or _describe(path)
        return [self._known[path] for path in paths if path in self._known]

    def store(self, snapshot: SeqState, label: str, salt: str | None = None) -> bool:
        path = self._folder / f"{self._prefix(salt)}-{_hashed(label)}-{uuid.uuid4().hex}.zip"
        scratch = path.with_suffix(".part")
        about = {"tokens": snapshot.tokens, "checkpoints": list(snapshot.checkpoints)}
        members = {"about.json": json.dumps(about).encode(), "state": snapshot.state}
        members |= {f"checkpoint-{n}": state for n, state in snapshot.checkpoints.items()}
        members |= {"trail": snapshot.head_state} if snapshot.head_state else {}
        if not snapshot.state or snapshot.size >= self._limit:
            return False
        try:
            # Unlike `storage.replacing`, this does not wait for the disk. Checksums find any loss.
            private.mkdir(self._folder)
            private.touch(scratch)
            with zipfile.ZipFile(scratch, "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, data)
            storage.replace(scratch, path)
        except OSError:
            return False
        finally:
            _remove(scratch)
        return True

    def trim(self) -> None:
        """What a killed process left half written counts too, and so goes in its turn."""
        total = 0
        for path, facts in sorted(_facts(self._folder), key=lambda each: -each[1].st_mtime_ns):
            if (total := total + facts.st_size) > self._limit:
                _remove(path)

    def _prefix(self, salt: str | None) -> str:
        return self._key if salt is None else f"{self._key}.{_hashed(salt, 32)}"


def folder() -> Path:
    return folders.cache() / f"prompts.v{VERSION}"


def sizes() -> list[int]:
    return [facts.st_size for _, facts in _facts(folder())]


def clear(label: str | None = None) -> None:
    """Removes all models' files with this label, or with any."""
    for path in _files(folder(), "*" if label is None else f"*-{_hashed(label)}-*"):
        _remove(path)


def _describe(path: Path) -> DiskEntry:
    with zipfile.ZipFile(path) as archive:
        about = json.loads(archive.read("about.json"))
    return DiskEntry(path, list(about["tokens"]), list(about["checkpoints"]))


def _files(place: Path, pattern: str) -> list[Path]:
    with contextlib.suppress(OSError):
        return list(place.glob(pattern))
    return []


def _facts(place: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in _files(place, "*"):
        with contextlib.suppress(OSError):  # Another process has removed it.
            yield path, path.stat()


def _hashed(text: str, digits: int = 12) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:digits]


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def _discarding_if_unsound(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception:  # zipfile meets damage with errors of many kinds.
        _remove(path)
