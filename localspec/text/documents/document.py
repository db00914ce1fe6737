"""A file as the model reads it: its text, with a mark before each page, slide or sheet."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from localspec.text.files import fenced

_MARK = r"^\[{} (.*)\]$"


@dataclass(frozen=True)
class Document:
    """A file's text. `unit` is `line`, or else what its marks count: `page`, `slide` or `sheet`.

    `notices` tell the user what was guessed or could not be read.
    """

    name: str
    text: str
    unit: str = "line"
    notices: tuple[str, ...] = ()

    @property
    def sections(self) -> list[tuple[str, str]]:
        """The label and text of each page, slide or sheet. Other files are one section."""
        if self.unit == "line":
            return [("", self.text)]
        _, *parts = re.split(_MARK.format(self.unit.title()), self.text, flags=re.MULTILINE)
        return [(label, text[1:]) for label, text in zip(parts[::2], parts[1::2], strict=True)]

    @property
    def length(self) -> str:
        """Such as `12 pages`."""
        count = len(self.text.splitlines() if self.unit == "line" else self.sections)
        return f"{count:,} {self.unit}{'' if count == 1 else 's'}"

    def fenced(self) -> str:
        return fenced(self.name, self.text)


def marked(unit: str, label: str, text: str) -> str:
    """A section with its mark. A line of its own that looks like a mark is indented."""
    own = re.sub(_MARK.format(unit.title()), r" \g<0>", text, flags=re.MULTILINE)
    return f"[{unit.title()} {' '.join(label.split())}]\n{own}"


def numbered(unit: str, numbers: Iterable[int]) -> str:
    """Such as `page 3` or `pages 3, 17–19`."""
    ordered, ranges = sorted(set(numbers)), []
    for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        ranges.append(f"{first}–{rest[-1]}" if rest else str(first))
    return f"{unit}{'' if len(ordered) == 1 else 's'} {', '.join(ranges)}"
