"""Reads JSON Lines files one line at a time, so that a damaged line does not affect the others."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.errors import OptionError
from localspec.text.files import MAX_BYTES, read_bytes, require_within

# How `surrogateescape` spells a byte that is not UTF-8.
_BAD_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Line:
    """A line that is not blank. Its `number` counts from 1."""

    number: int
    text: str

    def parsed(self) -> Any:
        if bad := _BAD_BYTE.search(self.text):
            raise OptionError(
                f"It is not UTF-8: column {bad.end()} has the byte {ord(bad[0]) & 0xFF:02X}. "
                "Correct it, or save the file as UTF-8."
            )
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError) as error:
            reason = str(error).replace("line 1 ", "")
            raise OptionError(f"It is not valid JSON: {reason}. Correct it.") from error


def read_lines(path: Path, limit: int = MAX_BYTES) -> list[Line]:
    data = read_bytes(path, limit)
    require_within(data, str(path), limit)
    return lines_of(data, str(path))


def lines_of(data: bytes, label: str) -> list[Line]:
    """The data may be in any encoding that `json` reads: UTF-8, UTF-16 or UTF-32."""
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise OptionError(
            f"{label} is not valid {error.encoding.upper()} at byte {error.start}: {error.reason}. "
            "Save it as UTF-8."
        ) from error
    # Files that were joined each bring their BOM, and Windows's `copy` adds a Ctrl+Z.
    lines = (line.lstrip("\ufeff").strip() for line in re.split("\r\n?|\n", text.rstrip("\x1a")))
    return [Line(number, line) for number, line in enumerate(lines, 1) if line]
