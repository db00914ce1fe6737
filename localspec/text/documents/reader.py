"""Reads a file as a `Document`, by its first bytes. All but plain text is parsed in the sandbox."""

import collections
import contextlib
import hashlib
import io
import os
import re
import threading
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from localspec.backend.sandbox import Sandbox, SandboxError
from localspec.errors import OptionError
from localspec.text import files
from localspec.text.documents import child
from localspec.text.documents.document import Document, marked
from localspec.text.documents.formats.base import Extracted

MAX_DOCUMENT_BYTES, MAX_SECONDS = 100_000_000, 60
# As in a browser, this before a page's path asks for its HTML.
VIEW_SOURCE = "view-source:"
_HEAD_BYTES, _CACHED_CHARACTERS, _CACHED_FILES = 1024, 2 * files.MAX_BYTES, 256
_WEB_PAGES = (".html", ".htm", ".xhtml")
_OLD_OFFICE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"

_sandbox = Sandbox()
_sharing = threading.local()
# Clients send a document again with every turn, and the chat reads it at each pause in typing.
_cache = collections.OrderedDict[tuple[str, bytes], Extracted | str]()


def read_file(path: str | os.PathLike[str], name: str = "", web_pages: bool = True) -> Document:
    """Without `web_pages`, HTML is text like any other. Errors name the whole path."""
    label = os.fspath(path).removeprefix(VIEW_SOURCE)
    web_pages = web_pages and label == os.fspath(path)
    try:
        with open(os.path.expanduser(label), "rb") as file:
            return read_stream(file, name or valid_name(Path(label).name), label, web_pages)
    except OSError as error:
        raise OptionError(f"Cannot read {label}: {error.strerror}. Check the path.") from error


def read_data(data: bytes, name: str) -> Document:
    return read_stream(io.BytesIO(data), name)


def read_stream(stream: BinaryIO, name: str, label: str = "", web_pages: bool = True) -> Document:
    """`label` stands for the name in errors."""
    label, data = label or name, stream.read(_HEAD_BYTES)
    kind = _kind_of(data, Path(name).suffix.lower() if web_pages else "")
    data += stream.read((MAX_DOCUMENT_BYTES if kind else files.MAX_BYTES) + 1 - len(data))
    if not kind:
        notices: list[str] = []
        text = files.read_stream(io.BytesIO(data), label, notices.append)
        return Document(name, text, notices=tuple(notices))
    files.require_within(data, label, MAX_DOCUMENT_BYTES)
    extracted = _old_office(data) if kind == "old" else _extracted(kind, data)
    if isinstance(extracted, str):
        raise OptionError(f"{label} {extracted}")
    if not any(text.strip() for _, text in extracted.sections):
        if kind == "web_page":
            return read_stream(io.BytesIO(data), name, label, web_pages=False)
        raise OptionError(f"{label} has no text. Check that it is the right file.")
    notices = [f"{name} {notice.strip()}" for notice in extracted.notices]
    if kind == "web_page" and hasattr(stream, "name"):
        source = f"{VIEW_SOURCE}{valid_name(label)}"
        notices.append(f"{name} was read without its markup and scripts, which {source} has.")
    unit = extracted.unit
    texts = (text if unit == "line" else marked(unit, at, text) for at, text in extracted.sections)
    return Document(name, unicodedata.normalize("NFC", "\n\n".join(texts)), unit, tuple(notices))


@contextlib.contextmanager
def one_process() -> Iterator[None]:
    """The documents that are read inside this share a process. Otherwise each gets its own."""
    outermost = not getattr(_sharing, "on", False)
    _sharing.on = True
    try:
        yield
    finally:
        if outermost:
            _sharing.on = False
            _sandbox.stop_if_idle()


def valid_name(name: str) -> str:
    """A file's name without the surrogates that stand for bytes that are not UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def _kind_of(head: bytes, suffix: str) -> str:
    """What `child.extract` takes, or `old`, or nothing for text and for unknown formats."""
    if (re.search if suffix == ".pdf" else re.match)(rb"%PDF-\d\.\d", head):
        return "pdf"
    if head.startswith(b"PK\3\4"):
        return "zip"
    if head.startswith(_OLD_OFFICE):
        return "old"
    # Many sites export a table as HTML under Office's names.
    exported = suffix in (".doc", ".xls") and re.search(rb"(?i)<(html|table)\b", head)
    return "web_page" if suffix in _WEB_PAGES or exported else ""


def _old_office(data: bytes) -> str:
    """Office keeps a locked file of today's formats in its old container too."""
    if "EncryptedPackage".encode("utf-16-le") in data:
        return "is locked with a password. Save a copy without one."
    return (
        "is in an old binary format of Microsoft Office (DOC, XLS or PPT), which is not read. "
        "Save it as DOCX, XLSX, PPTX or PDF."
    )


def _extracted(kind: str, data: bytes) -> Extracted | str:
    key = kind, hashlib.sha256(data).digest()
    if (known := _cache.get(key)) is not None:
        return known
    with one_process(), _sandbox.lock:
        if key not in _cache:
            _cache[key] = _in_sandbox(kind, data)
        while len(_cache) > 1 and (len(_cache) > _CACHED_FILES or _cached() > _CACHED_CHARACTERS):
            _cache.popitem(last=False)
        return _cache[key]


def _cached() -> int:
    return sum(each.characters for each in _cache.values() if isinstance(each, Extracted))


def _in_sandbox(kind: str, data: bytes) -> Extracted | str:
    try:
        return _sandbox.call(MAX_SECONDS, child.extract, kind, data)
    except SandboxError as error:
        return f"cannot be read: {error.reason:.200}. Save it again, or use a part of it."
