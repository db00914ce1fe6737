"""A batch's results, one JSON object a line, in a file that a later run can continue."""

import collections
import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import filelock

from localspec import OptionError
from localspec_registry.storage import replacing

VERSION = 1
_START = f'{{"version": {VERSION}, "settings": '.encode()
Record = dict[str, Any]


class Results:
    """A record's `key` stands for its line's text, and `settings` for the model and options."""

    def __init__(self, file: TextIO, settings: str, answered: Iterable[str] = ()) -> None:
        self._file, self._settings = file, settings
        self._answered = collections.Counter(answered)

    def claim(self, key: str) -> bool:
        """Whether an earlier run has an answer for this line. Equal lines each need their own."""
        self._answered[key] -= 1
        return self._answered[key] >= 0

    def write(self, record: Record) -> None:
        self._file.write(
            json.dumps({"version": VERSION, "settings": self._settings} | record) + "\n"
        )
        self._file.flush()


@contextlib.contextmanager
def results(path: Path | None, settings: str) -> Iterator[Results]:
    if path is None:
        yield Results(sys.stdout, settings)
        return
    path = Path(os.path.realpath(os.path.expanduser(path)))
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise OptionError(f"{path} cannot be a file of results. Check the path.")
    try:
        with filelock.FileLock(path.with_name(f".{path.name}.lock"), blocking=False):
            answered = _tidy(path, settings) if path.exists() else []
            with path.open("a", encoding="utf-8") as file:
                yield Results(file, settings, answered)
    except filelock.Timeout:
        raise OptionError(f"Another run is writing {path}. Wait for it to end.") from None


def _tidy(path: Path, settings: str) -> list[str]:
    """Keeps every answer, and gives their keys. Failures, and a last line that is torn, go."""
    kept, keys = [], []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                version, made_with, key = record["version"], record["settings"], str(record["key"])
            except (ValueError, LookupError, TypeError, RecursionError):
                torn = not line.endswith(b"\n") and _START.startswith(line[: len(_START)])
                if torn or not line.strip():
                    continue
                version = None
            if version != VERSION:
                raise OptionError(
                    f"{path}, line {number}, is not a result of this localspec. "
                    "Choose another --output."
                )
            if "error" in record:
                continue
            if made_with != settings:
                raise OptionError(
                    f"{path} has answers by another model or with other options. "
                    "Repeat those, or choose another --output."
                )
            kept.append(line.rstrip() + b"\n")
            keys.append(key)
    scratch = path.with_name(f".{path.name}.new")
    with replacing(path, scratch, binary=True) as new:
        shutil.copymode(path, scratch)
        new.writelines(kept)
    return keys
