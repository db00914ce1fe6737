"""Reads a batch's input, in any of its formats, into rows that each make one request."""

import hashlib
import io
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from localspec import OptionError
from localspec.api.internal import files, jsonl
from localspec_tui.cli import batch_lines
from localspec_tui.cli.batch_formats import (
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    BatchFormat,
    format_of,
)
from localspec_tui.cli.output import json_text, tell
from localspec_tui.cli.table import distinct, folded, read_table
from localspec_tui.figures import count

MAX_BYTES = 200_000_000
_SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class Row:
    """A line of the input, whose `key` is a digest of its content.

    `request` has the prompt and any options, unless there is an `error`. `columns` are the
    user's own, which go into the result. `prompt` is a line of JSONL's, where it is not a column.
    """

    number: int
    key: str
    request: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    prompt: object = None


@dataclass(frozen=True)
class BatchInput:
    """A batch's rows, the `label` that messages give it, and a table's delimiter."""

    label: str
    format: BatchFormat
    rows: list[Row]
    delimiter: str = ","


def read_batch(
    source: Path, given: BatchFormat | None, chosen: Sequence[str], note: Callable[[str], object]
) -> BatchInput:
    """`chosen` names the columns that make the prompt. `note` is told what is no warning."""
    piped = str(source) == "-"
    label, suffix = "The piped input" if piped else str(source), source.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        raise OptionError(f"{label} is a workbook. Save its sheet as CSV in UTF-8.")
    data = sys.stdin.buffer.read(MAX_BYTES + 1) if piped else files.read_bytes(source, MAX_BYTES)
    files.require_within(data, label, MAX_BYTES)
    sample = data[:_SAMPLE_BYTES].decode(json.detect_encoding(data), "replace")
    if not (start := list(filter(None, (line.strip("\ufeff \t") for line in sample.splitlines())))):
        raise OptionError(f"{label} is empty. Write a prompt on each line.")
    kind = given or format_of(suffix, start, bool(chosen))
    if kind == BatchFormat.JSONL:
        return BatchInput(label, kind, _objects(jsonl.lines_of(data, label), label, chosen, note))
    text = files.read_stream(io.BytesIO(data), label, tell, MAX_BYTES)
    if kind == BatchFormat.CSV:
        if not (given or chosen or suffix in TABLE_SUFFIXES):
            note("The first line is a table's header. For another format, give --batch-format.")
        return _table(text, label, chosen or ["prompt"])
    if chosen:
        raise OptionError("Plain lines have no columns. Leave out --column.")
    if not given:
        note("Each line is a prompt. For another format, give --batch-format.")
    lines = enumerate((line.strip().lstrip("\ufeff") for line in text.split("\n")), 1)
    prompts = {number: {"prompt": line} for number, line in lines if line}
    return BatchInput(label, kind, [Row(n, _key(each), each, each) for n, each in prompts.items()])


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def cell_text(value: object) -> str:
    return value if isinstance(value, str) else json_text(value, ensure_ascii=False)


def _key(cells: dict[str, str]) -> str:
    """The same for any delimiter, encoding and order of columns."""
    return digest(json.dumps(sorted(cells.items())))


def _objects(
    lines: list[jsonl.Line], label: str, chosen: Sequence[str], note: Callable[[str], object]
) -> list[Row]:
    if not {line.text[0] + line.text[-1] for line in lines} & {"{}", '""'} or lines[0].text in "[{":
        raise OptionError(
            f"{label} is not JSONL. Write each request on one line, as in {batch_lines.EXAMPLE}, "
            "or give --batch-format."
        )
    rows = [_object(line, chosen) for line in lines]
    own = dict.fromkeys(key for row in rows for key in row.columns if key not in ("id", *chosen))
    if own:
        note(f"These keys are no options, and are copied to the results: {str([*own])[1:-1]:.200}.")
    return rows


def _object(line: jsonl.Line, chosen: Sequence[str]) -> Row:
    own: dict[str, Any] = {}
    try:
        given = batch_lines.object_of(line)
        own = {k: v for k, v in given.items() if k not in batch_lines.KEYS or k in chosen}
        request = {key: v for key, v in given.items() if key not in own and v is not None}
        if chosen:
            own |= {key: request.pop(key) for key in ("prompt",) if key in request}
            request["prompt"] = _prompt(given, chosen)
        prompt = None if chosen else request.get("prompt")
        return Row(line.number, digest(line.text), request, own, prompt=prompt)
    except OptionError as error:
        return Row(line.number, digest(line.text), columns=own, error=str(error))


def _table(text: str, label: str, chosen: Sequence[str]) -> BatchInput:
    table = read_table(text, label, chosen)
    if table.above:
        tell(f"{label} has {count(table.above, 'row')} above its header, which no prompt includes.")
    if not table.rows:
        raise OptionError(f"{label} has only a header. Write a prompt in each row below it.")
    # A spreadsheet saves the empty columns that were once in use.
    used = {at for row in table.rows.values() for at, cell in enumerate(row) if cell}
    places = [at for at, name in enumerate(table.header) if name or at in used]
    names = distinct(table.header[at] for at in places)
    asked = [next(name for name in names if folded(name) == folded(each)) for each in chosen]
    for name in names:
        if name not in asked and folded(name) in batch_lines.KEYS:
            tell(f"The column {name!r} is only copied. To give each line options, use JSONL.")
    rows = []
    for number, row in table.rows.items():
        cells = {n: row[at] if at < len(row) else "" for n, at in zip(names, places, strict=True)}
        try:
            if any(cell.strip() for cell in row[len(table.header) :]):
                raise OptionError(
                    f"It has more cells than the header. Quote any that holds {table.delimiter!r}."
                )
            rows.append(Row(number, _key(cells), {"prompt": _prompt(cells, asked)}, cells))
        except OptionError as error:
            rows.append(Row(number, _key(cells), columns=cells, error=str(error)))
    return BatchInput(label, BatchFormat.CSV, rows, table.delimiter)


def _prompt(values: dict[str, Any], names: Sequence[str]) -> str:
    """One column's text, or a line for each of several, which starts with its name."""
    if missing := [name for name in names if name not in values]:
        raise OptionError(f"It has no key {missing[0]!r:.60}. Add it, or correct --column.")
    texts = {name: "" if values[name] is None else cell_text(values[name]) for name in names}
    if not any(text.strip() for text in texts.values()):
        raise OptionError(f"It has nothing under {' or '.join(map(repr, names))}. Fill that in.")
    if len(names) == 1:
        return texts[names[0]].strip()
    return "\n".join(f"{name}: {text.strip()}" for name, text in texts.items())
