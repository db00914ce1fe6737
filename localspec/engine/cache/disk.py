"""The prompt cache on disk, which keeps long sequences for later processes.

A file is a zip archive, whose checksums keep a damaged state from reaching llama.cpp. Its name is
the model's key, a hash of its salt if it has one, a hash of its label, and a random part. It gets
that name only once it is whole. Losing a file is never an error.
"""

import bisect
import contextlib
import hashlib
import json
import math
import operator
import os
import time
import uuid
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from localspec_registry import folders, private, storage

if TYPE_CHECKING:
    from localspec.backend.kv.states import SeqState

VERSION = 1
RELIST_SECONDS = 5.0
_NEIGHBOURS = 16
_TOKENS = operator.attrgetter("tokens")


@dataclass(frozen=True, eq=False)
class DiskEntry:
    """What a file holds, short of the states themselves."""

    path: Path
    tokens: list[int]
    checkpoints: list[int]

    def has_label(self, label: str) -> bool:
        return self.path.name.split("-")[1] == _hashed(label)


class DiskPromptCache:
    """One model's files. All models' together stay within `limit` bytes, by last use.

    A request costs the same however many files there are. A large folder is listed only every few
    seconds, so the files of other models and processes count that much later.
    """

    def __init__(self, key: str, limit: int) -> None:
        self._key, self._limit, self._folder = key, limit, folder()
        self._listed_at, self._has_stored = -math.inf, False
        # All models' files, the least recently used first.
        self._sizes = OrderedDict[Path, int]()
        self._total = 0
        self._known: dict[Path, DiskEntry] = {}
        # For the start of a file's name, those entries in the order of their tokens.
        self._sorted: dict[str, list[DiskEntry]] = {}

    def nearest(self, tokens: Sequence[int], salt: str | None) -> list[DiskEntry]:
        """The entries that share the longest prefixes with the tokens."""
        if len(self._sizes) <= _NEIGHBOURS or time.monotonic() > self._listed_at + RELIST_SECONDS:
            self._list()
        entries = self._entries(self._prefix(salt))
        at = bisect.bisect_left(entries, list(tokens), key=_TOKENS)
        return entries[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]

    def load(self, entry: DiskEntry) -> "SeqState | None":
        # A chat that uses the server deletes files too, and does without llama.cpp.
        from localspec.backend.kv.states import SeqState

        with self._discarding_if_unsound(entry.path), zipfile.ZipFile(entry.path) as archive:
            checkpoints = {n: archive.read(f"checkpoint-{n}") for n in entry.checkpoints}
            head_state = archive.read("trail") if "trail" in archive.namelist() else b""
            snapshot = SeqState(entry.tokens, archive.read("state"), checkpoints, head_state)
            self.touch(entry)
            return snapshot
        return None

    def touch(self, entry: DiskEntry) -> bool:
        """Counts it as used, and gives whether it is still there."""
        with contextlib.suppress(OSError):
            os.utime(entry.path)
        if not os.path.exists(entry.path):
            self.remove(entry.path)
            return False
        self._sizes.move_to_end(entry.path)
        return True

    def remove(self, path: Path) -> None:
        _remove(path)
        self._total -= self._sizes.pop(path, 0)
        entry, entries = self._known.pop(path, None), self._sorted.get(_prefix_of(path), [])
        if entry in entries:
            entries.remove(entry)

    def store(self, snapshot: "SeqState", label: str, salt: str | None = None) -> bool:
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
            size = scratch.stat().st_size
            storage.replace(scratch, path)
        except OSError:
            return False
        finally:
            _remove(scratch)
        entries = self._entries(self._prefix(salt))
        self._known[path] = DiskEntry(path, list(snapshot.tokens), list(snapshot.checkpoints))
        bisect.insort(entries, self._known[path], key=_TOKENS)
        self._sizes[path] = size
        self._total += size
        self._has_stored = True
        return True

    def trim(self) -> None:
        """What a killed process left half written counts too, and so goes in its turn."""
        while self._total > self._limit:
            self.remove(next(iter(self._sizes)))

    def trim_at_the_end(self) -> None:
        """Counts the files that others have written since the last listing."""
        if self._has_stored:
            self._list()
            self.trim()

    def _list(self) -> None:
        found = sorted(_facts(self._folder), key=lambda each: each[1].st_mtime_ns)
        self._sizes = OrderedDict((path, facts.st_size) for path, facts in found)
        self._total = sum(self._sizes.values())
        self._known = {path: entry for path, entry in self._known.items() if path in self._sizes}
        self._sorted, self._listed_at = {}, time.monotonic()

    def _entries(self, prefix: str) -> list[DiskEntry]:
        if prefix not in self._sorted:
            paths = [p for p in self._sizes if _prefix_of(p) == prefix and p.suffix == ".zip"]
            for path in paths:
                with self._discarding_if_unsound(path):
                    self._known[path] = self._known.get(path) or _describe(path)
            entries = [self._known[path] for path in paths if path in self._known]
            self._sorted[prefix] = sorted(entries, key=_TOKENS)
        return self._sorted[prefix]

    @contextlib.contextmanager
    def _discarding_if_unsound(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception:  # zipfile meets damage with errors of many kinds.
            self.remove(path)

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


def _prefix_of(path: Path) -> str:
    return path.name.partition("-")[0]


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
