"""Pads a PDF's table with spaces, so that each cell stands under its heading, as `pdftotext` can.

PDFium gives a single space for any gap, after which nothing shows which of a row's cells is empty.
"""

import re
from dataclasses import dataclass
from typing import Any

from pypdfium2 import raw

# Both are shares of a line's height: a gap that parts cells, and the width of a narrow letter.
_CELL_GAP, _LETTER_WIDTH = 1.0, 0.4
_MAX_COLUMN = 240


@dataclass
class _Cell:
    """Words that stand close together in a line. `start` and `end` are places in the text."""

    start: int
    end: int
    left: float
    right: float
    height: float


def aligned(text_page: Any) -> str:
    """The page's text. A line without a wide gap is unchanged, unless it goes on with a cell."""
    text = text_page.get_text_range()
    rows = [_cells(text_page, text, *line.span()) for line in re.finditer(r"[^\r\n]+", text)]
    margin = min((row[0].left for row in rows if row), default=0.0)
    lines, letter_width = [], 0.0
    for row in filter(None, rows):
        if len(row) > 1:
            letter_width = letter_width or _LETTER_WIDTH * row[0].height
        elif row[0].left - margin < 2 * row[0].height:
            letter_width = 0.0  # The table has ended.
        line = ""
        for cell in row:
            column = round((cell.left - margin) / letter_width) if letter_width else 0
            line = (line and f"{line}  ").ljust(min(column, _MAX_COLUMN))
            line += text[cell.start : cell.end]
        lines.append(line)
    return "\n".join(lines)


def _cells(text_page: Any, text: str, start: int, end: int) -> list[_Cell]:
    cells: list[_Cell] = []
    for word in re.compile(r"\S+").finditer(text, start, end):
        first, last = _box(text_page, word.start()), _box(text_page, word.end() - 1)
        height = first.top - first.bottom
        if cells and not 0 < _CELL_GAP * height < first.left - cells[-1].right:
            cells[-1].end, cells[-1].right = word.end(), last.right
        else:
            cells.append(_Cell(word.start(), word.end(), first.left, last.right, height))
    return cells


def _box(text_page: Any, at: int) -> Any:
    index, box = raw.FPDFText_GetCharIndexFromTextIndex(text_page.raw, at), raw.FS_RECTF()
    raw.FPDFText_GetLooseCharBox(text_page.raw, index, box)
    return box
