"""Reads text files as people really save them."""

import codecs
from pathlib import Path
from typing import BinaryIO

from localspec.errors import OptionError

MAX_BYTES = 4_000_000
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TEXT_CONTROLS = "\t\n\r\f\v\b\a\x1a\x1b"


def read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            return read_stream(file, str(path))
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise OptionError(f"Cannot read {path}: {reason}. Check the path.") from error


def read_stream(stream: BinaryIO, label: str) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with any BOM dropped and line ends made `\\n`."""
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise OptionError(
            f"{label} is over the limit of {MAX_BYTES // 10**6} MB. Use a part of it."
        )
    for encoding in _encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if not any(c < " " and c not in _TEXT_CONTROLS for c in set(text)):
            return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    raise OptionError(f"{label} is binary, or text in an unknown encoding. Save it as UTF-8 text.")


def fenced(name: str, text: str) -> str:
    """A file's text for a prompt, in a fence that nothing inside it can close."""
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{name}:\n{fence}\n{text.rstrip()}\n{fence}"


def _encodings(data: bytes) -> list[str]:
    if marked := [encoding for bom, encoding in _BOMS if data.startswith(bom)]:
        return marked[:1]
    # Without a BOM, UTF-16 shows as a zero in nearly every other byte.
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if data[offset::2].count(0) > len(data) / 4:
            return [encoding]
    return ["utf-8", "cp1252"]
