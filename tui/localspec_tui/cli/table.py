"""Reads CSV as spreadsheets save it, and spells rows so that no cell is a formula."""

import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from localspec import OptionError
from localspec_tui.cli.batch_formats import DELIMITERS

# A title and some notes may stand above the header, in up to this many rows.
_MOST_ABOVE = 20
# No text has this, so with it each row is one cell.
_NO_DELIMITER = "\x1f"
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d[\d.,]*(?:[eE][+-]?\d+)?%?")


@dataclass(frozen=True)
class Table:
    """A table, whose `rows` are those below the header that are not empty.

    Rows are numbered as in a spreadsheet. `above` counts the rows of text before the header.
    """

    header: list[str]
    rows: dict[int, list[str]]
    delimiter: str
    above: int


def read_table(text: str, label: str, wanted: Sequence[str]) -> Table:
    """The header is the first row that has all the `wanted` columns, by any delimiter."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    names = set(map(folded, wanted))
    starts = {delimiter: _start(text, delimiter) for delimiter in DELIMITERS}
    headers = [
        (index, -len(row), DELIMITERS.index(delimiter))
        for delimiter, rows in starts.items()
        for index, row in enumerate(rows)
        if names <= set(map(folded, row))
    ]
    if not headers:
        widest = max((row for rows in starts.values() for row in rows[:3]), key=len, default=[])
        raise OptionError(
            f"{label} has no header with {' and '.join(map(repr, wanted))}. It starts with "
            f"{', '.join(f'{cell!r:.40}' for cell in widest[:12])}. Name a column with --column, "
            "or give --batch-format lines if each line is a prompt."
        )
    index, _, choice = min(headers)
    delimiter = DELIMITERS[choice]
    header = [name.strip() for name in starts[delimiter][index]]
    if twice := next((n for n in wanted if [*map(folded, header)].count(folded(n)) > 1), None):
        raise OptionError(f"{label} has two columns called {twice!r}. Rename one.")
    # With one column, a spreadsheet quotes only for its own delimiter, which nothing else shows.
    rows = list(_rows(text, label, delimiter if len(header) > 1 else _NO_DELIMITER))
    filled = {n: row for n, row in enumerate(rows, 1) if any(cell.strip() for cell in row)}
    above = sum(n <= index and not row[0].startswith("sep=") for n, row in filled.items())
    # Files that were joined each bring their header.
    below = {
        number: row
        for number, row in filled.items()
        if number > index + 1 and [cell.strip(" \ufeff") for cell in row] != header
    }
    return Table(header, below, delimiter, above)


def folded(name: str) -> str:
    """A column's name without the differences that nobody means."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with a number for each that is repeated or empty."""
    found: dict[str, str] = {}
    for position, name in enumerate(names, 1):
        name = name or f"column {position}"
        numbered = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
        name = next(each for each in numbered if folded(each) not in found)
        found[folded(name)] = name
    return list(found.values())


def spelled(cells: Iterable[str], delimiter: str) -> str:
    """A row of CSV. An apostrophe keeps a spreadsheet from taking a cell for a formula."""
    row = io.StringIO()
    csv.writer(row, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerow(map(as_text, cells))
    return row.getvalue()


def as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _start(text: str, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    reader = csv.reader(io.StringIO(text[:1_000_000]), delimiter=delimiter, skipinitialspace=True)
    with contextlib.suppress(csv.Error):
        rows += itertools.islice(reader, _MOST_ABOVE + 1)
    return rows


def _rows(text: str, label: str, delimiter: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 0
    try:
        for row in reader:
            line = reader.line_num
            yield row
    except csv.Error as error:
        raise OptionError(
            f"{label} is not valid CSV from line {line + 1}, where a quotation mark is unpaired or "
            "has text after it. Correct that line, or save the file from a spreadsheet."
        ) from error
