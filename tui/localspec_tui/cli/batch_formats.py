"""The formats of a batch's input, and which of them a file has."""

import enum
import re
from collections.abc import Sequence

DELIMITERS = ",;\t|"
TABLE_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# A quoted cell passes for a JSON string, in which a backslash would start an escape.
_QUOTED_HEADERS = {'"prompts"', '"question"', '"questions"', '"text"', '"input"'}


class BatchFormat(enum.StrEnum):
    """A format, as `--batch-format` names it."""

    JSONL = "jsonl"
    CSV = "csv"
    LINES = "lines"


def format_of(suffix: str, lines: Sequence[str], has_columns: bool) -> BatchFormat:
    """The format by the end of the file's name, or else by its first lines that are not blank."""
    objects = sum(bool(re.match(r'\[?\s*\{\s*"|[\[{]$', line)) for line in lines)
    if suffix in TABLE_SUFFIXES:
        return BatchFormat.JSONL if objects > len(lines) / 2 else BatchFormat.CSV
    if suffix in _JSON_SUFFIXES or objects >= len(lines) / 2 or lines[0] in "[{":
        return BatchFormat.JSONL
    header = re.split(f"[{DELIMITERS}]", lines[0].lower())
    named = lines[0].lower() in _QUOTED_HEADERS or "prompt" in (c.strip('" ') for c in header)
    if not objects and (has_columns or named or lines[0].startswith("sep=")):
        return BatchFormat.CSV
    strings = sum(bool(re.fullmatch(r'"(?:[^"\\]|\\.)*"', line)) for line in lines)
    is_json = has_columns or objects + strings >= len(lines) / 2
    return BatchFormat.JSONL if is_json else BatchFormat.LINES
