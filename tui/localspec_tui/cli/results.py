"""A batch's results, one JSON object a line, in a file that a later run can continue.

The file is only ever changed in place, so that going on needs no room for a copy of it.
"""

import collections
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

from localspec import OptionError
from localspec_registry.errors import StorageError
from localspec_tui.cli.output import json_text

VERSION = 2
_START = b'{"version": '
Record = dict[str, Any]


@dataclass(frozen=True)
class Results:
    """The output of a batch. `answered` has the numbers of the lines that an earlier run did."""

    write: Callable[[Record], None]
    answered: frozenset[int] = frozenset()


class StoredAnswer(Protocol):
    """An earlier run's answer: the key of its input line, and that line's number at the time."""

    @property
    def key(self) -> str | None: ...

    @property
    def line(self) -> int | None: ...


_Answer = TypeVar("_Answer", bound=StoredAnswer)


@dataclass(frozen=True)
class _StoredRecord:
    """A record's place in the file. `key` stands for its line's text, and is None in a failure."""

    start: int
    end: int
    key: str | None
    line: int | None


@contextlib.contextmanager
def results(
    path: Path | None, made_with: Mapping[str, str], keys: Mapping[int, str]
) -> Iterator[Results]:
    """`made_with` is part of every record, and `keys` has the key of each line, by its number."""

    def spelled(record: Record) -> str:
        return json_text({"version": VERSION, **made_with, **record}) + "\n"

    def append(record: Record) -> None:
        with _writing(path):
            _write(file, file.seek(0, os.SEEK_END), spelled(record).encode())

    if path is None:
        yield Results(lambda record: print(spelled(record), end="", flush=True))
        return
    path = real_path(path)
    path.open("ab").close()
    with path.open("r+b", buffering=0) as file:
        if not _lock(file):
            raise OptionError(f"Another run is writing {path}. Wait for it to end.")
        stored = list(_read(path, made_with))
        numbers = present_lines([each for each in stored if each.key], keys)
        with _writing(path):
            _update(file, stored, numbers)
        yield Results(append, frozenset(filter(None, numbers.values())))


def real_path(path: Path) -> Path:
    path = Path(os.path.realpath(os.path.expanduser(path)))
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise OptionError(f"{path} cannot be a file of results. Check the path.")
    return path


def _lock(file: BinaryIO) -> bool:
    """Whether this process has the file to itself, until it closes it or dies."""
    try:
        if sys.platform == "win32":
            import msvcrt

            # Nobody else may read a locked byte there, so it is one far beyond the end.
            file.seek(2**40)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error comes from a file system that has no locks.
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


def _read(path: Path, made_with: Mapping[str, str]) -> Iterator[_StoredRecord]:
    """All records but a last one that is torn. A file of anything else is refused."""
    end = 0
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            # The last line will get the line break that it lacks.
            start, end = end, end + len(text.removesuffix(b"\n")) + 1
            try:
                record = json.loads(text)
                version, key, line = record["version"], str(record["key"]), record["line"]
            except (ValueError, LookupError, TypeError, RecursionError):
                begun = _START.startswith(text.strip(b" \0")[: len(_START)])
                if (begun and not text.endswith(b"\n")) or not text.strip():
                    continue
                version = None
            if version not in (1, VERSION) or not isinstance(line, int | None):
                raise OptionError(
                    f"{path}, line {number}, is not a result of this localspec. "
                    "Choose another --output."
                )
            if "error" in record:
                yield _StoredRecord(start, end, None, line)
                continue
            # Version 1 does not say which files the model was.
            names = ["settings"] if version == 1 else made_with
            if any(record.get(name) != made_with[name] for name in names):
                raise OptionError(
                    f"{path} has answers by another model or with other options. "
                    "Repeat those, or choose another --output."
                )
            yield _StoredRecord(start, end, key, line)


def present_lines(answers: list[_Answer], keys: Mapping[int, str]) -> dict[_Answer, int | None]:
    """The line that each answer is for, or None if it is gone. Equal lines need one each."""
    unanswered = dict(keys)
    numbers: dict[_Answer, int | None] = {}
    for answer in answers:
        if answer.line and unanswered.get(answer.line) == answer.key:
            numbers[answer] = answer.line
            del unanswered[answer.line]
    by_key = collections.defaultdict[str | None, list[int]](list)
    for number, key in reversed(unanswered.items()):
        by_key[key].append(number)
    for answer in answers:
        if answer not in numbers:
            numbers[answer] = by_key[answer.key].pop() if by_key[answer.key] else None
    return numbers


def _update(
    file: BinaryIO, stored: list[_StoredRecord], numbers: Mapping[_StoredRecord, int | None]
) -> None:
    """Removes the failures and a torn end, and gives each answer its line's present number."""
    end = max((answer.end for answer in numbers), default=0)
    if end < file.seek(0, os.SEEK_END):
        file.truncate(end)
    elif end > file.tell():
        file.write(b"\n")
    for each in stored:
        if each.key is None and each.start < end:
            _blank(file, each)
        elif each.key and numbers[each] != each.line:
            _renumber(file, each, numbers[each])


def _renumber(file: BinaryIO, answer: _StoredRecord, line: int | None) -> None:
    file.seek(answer.start)
    old = file.read(answer.end - answer.start).rstrip(b"\r\n")
    record = json.loads(old) | {"line": line}
    # A longer number takes the room of the spaces between the keys.
    for separators in ((", ", ": "), (",", ":")):
        new = json_text(record, separators=separators).encode()
        if len(new) <= len(old):
            _write(file, answer.start, new.ljust(len(old)))
            return
    # Another program has taken those spaces out.
    _write(file, file.seek(0, os.SEEK_END), new + b"\n")
    os.fsync(file.fileno())
    _blank(file, answer)


def _blank(file: BinaryIO, record: _StoredRecord) -> None:
    """Its bytes become spaces before the next record, where JSON allows them."""
    _write(file, record.start, b" " * (record.end - record.start))


def _write(file: BinaryIO, start: int, data: bytes) -> None:
    file.seek(start)
    while data:
        data = data[file.write(data) :]


@contextlib.contextmanager
def _writing(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Its answers are kept. "
            "Make room, and repeat the command to go on."
        ) from error
