"""A batch's results as CSV, which a later run can continue, also after a spreadsheet saved it.

Each result is appended as it comes. To drop failures and to sort, the file is replaced whole.
"""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from localspec import OptionError
from localspec_registry import folders, private, storage
from localspec_registry.errors import StorageError
from localspec_tui.cli.batch_input import BatchInput, Row, cell_text, digest
from localspec_tui.cli.results import Record, Results, present_lines, real_path
from localspec_tui.cli.table import as_text, distinct, read_table, spelled

_OURS = ("reply", "finish_reason", "error", "line", "key")
# The version, a digest of the model and the options, and the row's key. It is never a number.
_KEY = re.compile(r"v1-(\w{16})-(\w{16})")


@dataclass(frozen=True, eq=False)
class _TableAnswer:
    """An answer in the file, with all its cells by their columns' names."""

    key: str
    line: int | None
    cells: dict[str, str]


@contextlib.contextmanager
def table_results(
    path: Path, made_with: Mapping[str, str], source: BatchInput
) -> Iterator[Results]:
    """The input's columns come first, and then ours. Any that the user has added are kept."""
    path, stamp = real_path(path), digest(json.dumps(made_with, sort_keys=True))
    rows = {row.number: row for row in source.rows}
    own = list(dict.fromkeys(name for row in source.rows for name in _cells(row)))
    header = list(map(as_text, distinct([*(name.strip() for name in own), *_OURS])))
    names, line = header, header[-2]
    delimiter = "\t" if path.suffix.lower() == ".tsv" else source.delimiter

    def text(cells: Iterable[str]) -> bytes:
        return spelled(cells, delimiter).encode(errors="replace")

    def rewrite() -> None:
        written.sort(key=lambda cells: int(cells[line]) if cells[line] else math.inf)
        lines = (text(cells.get(name, "") for name in header) for cells in written)
        # Excel reads UTF-8 only after a byte order mark.
        _replace(path, ["\ufeff".encode(), text(header), *lines])

    def append(record: Record) -> None:
        given = _cells(rows[record["line"]])
        calls = (json.dumps(call) for call in record.get("tool_calls", ()))
        values = [
            *("" if given.get(name) is None else cell_text(given[name]) for name in own),
            "\n".join(filter(None, [record.get("text"), *calls])),
            *(str(record.get(name, "")) for name in ("finish_reason", "error", "line")),
            f"v1-{stamp}-{record['key']}",
        ]
        written.append(cells := dict(zip(names, values, strict=True)))
        _append(path, text(cells.get(name, "") for name in header))

    with _locked(path):
        answers: list[_TableAnswer] = []
        if path.exists() and path.stat().st_size:
            header, delimiter, answers = _read(path, names, stamp)
        numbers = present_lines(answers, {number: row.key for number, row in rows.items()})
        written = [each.cells | {line: str(numbers[each] or "")} for each in answers]
        rewrite()
        yield Results(append, frozenset(filter(None, numbers.values())))
        if answers and len(written) > len(answers):
            rewrite()


def _cells(row: Row) -> dict[str, object]:
    """The user's columns. Here they include the prompt of a line of JSONL."""
    return row.columns | ({} if row.prompt is None else {"prompt": row.prompt})


def _read(
    path: Path, names: Sequence[str], stamp: str
) -> tuple[list[str], str, list[_TableAnswer]]:
    """The header, the delimiter and the answers. A file that has anything else is refused."""
    *_, error, line, key = names
    try:
        content = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as failure:
        # A wrong guess at the encoding would be written back over the answers.
        raise OptionError(
            f"{path} is not UTF-8. Save it as CSV UTF-8, or choose another --output."
        ) from failure
    table = None
    with contextlib.suppress(OptionError):
        table = read_table(content, str(path), names)
    if not (table and set(names) <= set(table.header)):
        raise OptionError(
            f"{path} is not a table of results with this input's columns. Choose another --output."
        )
    header, answers = distinct(table.header), []
    for number, row in table.rows.items():
        cells = dict(zip(header, row, strict=False))
        found = _KEY.fullmatch(cells.get(key, ""))
        if not found or table.above or any(row[len(header) :]):
            raise OptionError(
                f"{path}, row {1 if table.above else number}, is not a result of this localspec. "
                "Remove it, or choose another --output."
            )
        if cells.get(error):
            continue
        if found[1] != stamp:
            raise OptionError(
                f"{path} has answers by another model or with other options. "
                "Repeat those, or choose another --output."
            )
        earlier = int(cells[line]) if re.fullmatch("[0-9]{1,9}", cells.get(line, "")) else None
        answers.append(_TableAnswer(found[2], earlier, cells))
    return header, table.delimiter, answers


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock is a file of its own, as Windows cannot replace one that is open."""
    lock = folders.cache() / "locks" / f"results-{digest(os.path.normcase(path))}"
    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise OptionError(f"Another run is writing {path}. Wait for it to end.") from None
    with held:
        yield


def _replace(path: Path, parts: Iterable[bytes]) -> None:
    scratch = path.with_name(f".{path.name}.new")
    with _saving(path):
        try:
            path.open("ab").close()
            with open(scratch, "wb", opener=private.opener) as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, scratch)
            storage.replace(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)


def _append(path: Path, data: bytes) -> None:
    """Leaves no part of a row behind if the disk fills."""
    with _saving(path), path.open("r+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        try:
            while data:
                data = data[file.write(data) :]
        finally:
            if data:
                file.truncate(end)


@contextlib.contextmanager
def _saving(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_open = isinstance(error, PermissionError)
        advice = "Close any program that has it open" if is_open else "Make room"
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Its answers are kept. "
            f"{advice}, and repeat the command to go on."
        ) from error
