"""Reads text files as people really save them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from localspec.errors import OptionError

MAX_BYTES = 4_000_000
_TEXT_CONTROLS = "\t\n\r\f\v\b\a\x1a\x1b"
# What editors and shells save. Of those that fit equally well, the first is taken.
_ENCODINGS = [
    "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1251", "cp1250", "cp1253", "cp1254",
    "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950",
]  # fmt: skip

Notify = Callable[[str], object] | None
"""Is told of a text that is not UTF-8, since its encoding is then a guess."""


def read_text(path: Path, notify: Notify = None, limit: int = MAX_BYTES) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return read_stream(file, str(path), notify, limit)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_stream(stream: BinaryIO, label: str, notify: Notify = None, limit: int = MAX_BYTES) -> str:
    """With any BOM dropped, and line ends made `\\n`."""
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise OptionError(f"{label} is over the limit of {limit // 10**6} MB. Use a part of it.")
    text, encoding = data.decode(errors="replace"), None
    # The library takes some valid UTF-8 for other encodings, so it is asked only about the rest.
    if text.encode() != data or "\0" in text:
        text, encoding = _guessed(data)
    if any(c < " " and c not in _TEXT_CONTROLS for c in set(text)):
        raise OptionError(
            f"{label} is binary, or text in an unknown encoding. Save it as UTF-8 text."
        )
    if encoding and notify:
        notify(f"{label} was read as {encoding}. If that is wrong, save it as UTF-8.")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def fenced(name: str, text: str) -> str:
    """A file's text for a prompt, in a fence that nothing inside it can close."""
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{name}:\n{fence}\n{text.rstrip()}\n{fence}"


def _guessed(data: bytes) -> tuple[str, str]:
    """What no encoding fits is given as a NUL.

    Among equal fits the library prefers Windows-1250, which garbles Spanish and French.
    """
    import charset_normalizer

    fits = [
        (match.chaos, _ENCODINGS.index(name), str(match))
        for match in charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS)
        for name in match.could_be_from_charset
        # Without a BOM, most binary data would pass for Chinese in UTF-16.
        if not name.startswith("utf_16_") or data.count(0) > len(data) / 4
    ]
    _, rank, text = min(fits, default=(0, 0, "\0"))
    return text, _ENCODINGS[rank].upper().replace("CP125", "Windows-125").replace("_", "-")
