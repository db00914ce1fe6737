"""The result and the limits that all formats share.

A refusal or a notice is the rest of a sentence that starts with the file's name.
"""

from dataclasses import dataclass, field

from localspec.text.files import MAX_BYTES

MAX_CHARACTERS, MAX_SECTIONS = MAX_BYTES, 5_000
SCANNED_ADVICE = "Run it through OCR, or send its pages as images to a model that sees."


class Refusal(Exception):
    """A file cannot be read, for a reason that the user can act on."""


@dataclass
class Extracted:
    """A document's sections, as labels and texts. With the unit `line` it has only one."""

    unit: str = "line"
    sections: list[tuple[str, str]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    characters: int = 0

    def add(self, text: str, label: object = "") -> None:
        self.sections.append((str(label), text))
        self.characters += len(text)
        require_few_characters(self.characters)
        self.require_few_sections(len(self.sections))

    def require_few_sections(self, count: int) -> None:
        if count > MAX_SECTIONS:
            raise Refusal(f"has over {MAX_SECTIONS:,} {self.unit}s. Use a part of it.")


def require_few_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise Refusal(f"has over {MAX_CHARACTERS:,} characters of text. Use a part of it.")


def picture(description: str) -> str:
    """Stands for a picture in the text."""
    words = " ".join(description.split())
    return f"[Picture: {words}]" if words else "[Picture]"


def table_cell(text: str) -> str:
    """The text on one line, so that it stays in its cell of a table in Markdown."""
    return " ".join(text.split()).replace("|", r"\|")
