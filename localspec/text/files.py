"""Reads text files and piped input, in the encoding that chardet finds."""

import mimetypes
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from localspec.errors import OptionError

MAX_BYTES = 4_000_000
# These give ASCII's bytes other meanings, and would garble valid UTF-8.
_EXCLUDED = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "shift_jis_2004")
# The signatures of the documents that may be valid UTF-8, or that chardet does not know.
_DOCUMENTS = {
    rb"%PDF-\d\.\d": "PDF",
    rb"\{\\rtf1": "RTF",
    rb"%!PS-Adobe": "PostScript",
    rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1": "Microsoft Office (DOC, XLS or PPT)",
}

Notify = Callable[[str], object] | None
"""A callback for the notice that a text is not UTF-8, so that its encoding had to be guessed."""


def read_text(path: Path, notify: Notify = None, limit: int = MAX_BYTES) -> str:
    return _decode(read_bytes(path, limit), str(path), notify, limit)


def read_stream(stream: BinaryIO, label: str, notify: Notify = None, limit: int = MAX_BYTES) -> str:
    return _decode(stream.read(limit + 1), label, notify, limit)


def decode_web_page(data: bytes, notify: Notify, has_charset: bool) -> str:
    """chardet heeds only a `charset` that it may choose, but it guesses the ISO ones wrongly."""
    return _decode(data, "", notify, len(data), with_iso=has_charset)


def read_bytes(path: Path, limit: int) -> bytes:
    """The start of a file: at most one byte more than `limit`."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def require_within(data: bytes, label: str, limit: int) -> None:
    if len(data) > limit:
        raise OptionError(f"{label} is over the limit of {limit // 10**6} MB. Use a part of it.")


def fenced(name: str, text: str) -> str:
    """A file's text for a prompt, in a fence that nothing inside it can close."""
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{name}:\n{fence}\n{text.rstrip()}\n{fence}"


def _decode(data: bytes, label: str, notify: Notify, limit: int, with_iso: bool = False) -> str:
    """The text, with any BOM dropped and line ends made `\\n`."""
    import chardet

    eras = chardet.EncodingEra
    found = chardet.detect(
        data,
        encoding_era=eras.MODERN_WEB | eras.LEGACY_ISO if with_iso else eras.MODERN_WEB,
        exclude_encodings=_EXCLUDED,
        max_bytes=limit,
        prefer_superset=True,
        no_match_encoding=None,
    )
    if name := _format_of(data, found["mime_type"] or ""):
        raise OptionError(f"{label} is not text: its format is {name}. Convert it to plain text.")
    require_within(data, label, limit)
    if not found["encoding"] and b"\0" in data:
        raise OptionError(f"{label} is binary: it has NUL bytes. Save it as UTF-8 text.")
    # chardet names no encoding for ASCII with many control codes, such as a coloured log.
    encoding = found["encoding"] or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise OptionError(
            f"{label} is binary, or damaged text: it cannot be read as {encoding.upper()} at byte "
            f"{error.start} ({error.reason}). Save it as UTF-8 text."
        ) from error
    if notify and not data.endswith(text.encode()):
        notify(f"{label} was read as {encoding}. If that is wrong, save it as UTF-8.")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _format_of(data: bytes, mime_type: str) -> str | None:
    """The name of a known format that is not plain text, such as PDF."""
    if document := next((name for sign, name in _DOCUMENTS.items() if re.match(sign, data)), None):
        return document
    if mime_type.partition("/")[0] in ("", "text") or mime_type == "application/octet-stream":
        return None
    # A text may start with the letters of a signature, such as GIF89a.
    if b"\0" not in data and data.decode(errors="ignore").encode() == data:
        return None
    extension = mimetypes.guess_extension(mime_type)
    return extension[1:].upper() if extension else mime_type
