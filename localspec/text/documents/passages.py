"""Cuts a document into passages, and puts chosen ones together again with their places."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from localspec.text.documents.document import Document, numbered

# A table's heading is looked for in so many rows, as a title may stand above it.
_HEADING_ROWS, _HEADING_CHARACTERS = 10, 500


@dataclass(frozen=True, eq=False)
class Passage:
    """A piece of one section. It is the `index`th of its document, and starts in line `line`.

    `heading` has the names of a table's columns, unless the passage itself does.
    """

    document: Document
    index: int
    section: str
    line: int
    text: str
    heading: str

    @property
    def lines(self) -> range:
        return range(self.line, self.line + self.text.rstrip("\n").count("\n") + 1)


@dataclass(frozen=True)
class Excerpt:
    """The `text` that a model gets of a document. `places` is empty if that is all of it."""

    document: Document
    text: str
    places: str = ""

    @classmethod
    def of(cls, passages: Sequence[Passage]) -> "Excerpt":
        """The passages of one document, in its order. Neighbours are joined."""
        ordered = sorted(passages, key=lambda passage: passage.index)
        runs = itertools.groupby(enumerate(ordered), lambda p: (p[1].index - p[0], p[1].section))
        texts = (labelled([passage for _, passage in run]) for _, run in runs)
        return cls(ordered[0].document, "\n\n".join(texts), _places(ordered))


def split(document: Document, size: int) -> list[Passage]:
    """Passages of at most `size` bytes. Bytes follow tokens more closely than characters do."""
    passages: list[Passage] = []
    is_table = document.unit == "sheet" or document.name.lower().endswith((".csv", ".tsv"))
    for section, whole in document.sections:
        heading_line, heading = _heading(whole) if is_table else (0, "")
        line = 1
        for text in _pieces(whole, size):
            if text.strip():
                above = heading if line > heading_line else ""
                passages.append(Passage(document, len(passages), section, line, text, above))
            line += text.count("\n")
    return passages


def labelled(run: Sequence[Passage]) -> str:
    """Neighbouring passages under their place, such as `[Page 3]` or `[Lines 10–40]`."""
    place = _places(run)
    parts = f"[{place[0].upper()}{place[1:]}]", run[0].heading, "".join(p.text for p in run)
    return "\n".join(filter(None, parts)).rstrip()


def _pieces(text: str, size: int) -> Iterator[str]:
    """All of the text, cut after a paragraph, a line, a sentence or a word, the first that fits."""
    start = 0
    while start < len(text):
        fitting = text[start : start + size].encode(errors="replace")[:size]
        piece = text[start : start + len(fitting.decode(errors="ignore"))]
        if start + len(piece) < len(text):
            ends = (piece.rfind(end) + len(end) for end in ("\n\n", "\n", ". ", "。", " "))
            piece = piece[: next((end for end in ends if end > len(piece) // 3), None)]
        yield piece
        start += len(piece)


def _heading(table: str) -> tuple[int, str]:
    """The number and the text of the first row with the most cells."""
    rows = enumerate(table.split("\n", _HEADING_ROWS)[:_HEADING_ROWS], start=1)
    line, row = max(rows, key=lambda row: len(re.findall(r'"[^"]*"|[^,;\t]+', row[1])))
    return line, row[:_HEADING_CHARACTERS]


def _places(passages: Sequence[Passage]) -> str:
    unit = passages[0].document.unit
    if unit == "line":
        return numbered(unit, (line for passage in passages for line in passage.lines))
    if unit == "sheet":
        return "; ".join(
            f"sheet {name}, {numbered('row', (line for each in own for line in each.lines))}"
            for name, own in itertools.groupby(passages, lambda passage: passage.section)
        )
    return numbered(unit, (int(passage.section) for passage in passages))
