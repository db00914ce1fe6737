"""Reads a GGUF header from a file or a URL, quickly and with limits for damaged files.

`gguf.GGUFReader` cannot replace this, as it needs a whole local file.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec_registry.errors import ModelFileError

MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 1 << 16
MAX_STRINGS = 1 << 21
MAX_STRING_BYTES = 16 << 20
MAX_NESTING = 3
# Arrays of numbers are kept up to this length, which allows one for each layer.
MAX_KEPT = 1024

TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPES = "tokenizer.ggml.token_type"

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")

# ggml type: (values, bytes) of one block. ggml has this table too, but loading it takes longer
# than reading a header.
BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    9: (32, 36), 10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210),
    15: (256, 292), 16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18),
    21: (256, 110), 22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4),
    27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66),
    39: (32, 17), 40: (64, 36), 41: (128, 18), 42: (64, 18), 43: (1, 1),
}  # fmt: skip

Fetch = Callable[[int, int], bytes]
"""Gives the bytes of a file from an offset, up to a count."""


@dataclass(frozen=True)
class Tensor:
    """A tensor's entry in the header: `size` bytes of ggml type `kind`, at `offset` in the data."""

    name: str
    shape: tuple[int, ...]
    size: int
    kind: int
    offset: int


@dataclass(frozen=True)
class Header:
    """A parsed header. Of arrays, `metadata` has only the tokens, their types and short ones.

    The list of tensors is at `table_start` in the file, and their data at `data_start`.
    `key_spans` says where each key lies, with its value.
    """

    metadata: dict[str, Any]
    tensors: tuple[Tensor, ...]
    data_start: int
    table_start: int
    key_spans: dict[str, range]

    def text(self, key: str) -> str:
        value = self.metadata.get(key)
        return value if isinstance(value, str) else ""

    def number(self, key: str, default: int = 0) -> int:
        value = self.metadata.get(key)
        return int(value) if isinstance(value, int) else default

    def numbers(self, key: str) -> list[int]:
        """The key's array of integers. A single number counts as an array of one."""
        value = self.metadata.get(key)
        values = value if isinstance(value, tuple) else (value,)
        return [int(each) for each in values if isinstance(each, int)]


def read_header(path: Path, label: str = "") -> Header:
    """`label` stands for the path in the message about a bad file."""
    try:
        if path.exists() and not path.is_file():
            raise ModelFileError(f"{path} is not a file. Name a .gguf file.")
        with path.open("rb") as file:
            size = path.stat().st_size
            return parse_header(lambda _, count: file.read(count), size, label or str(path))
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def parse_header(fetch: Fetch, size: int, label: str) -> Header:
    """Reads the header of a file of `size` bytes, fetching from its start in order."""
    try:
        return _HeaderParser(fetch, size).header()
    except _Unreadable as fault:
        raise ModelFileError(f"{label} {fault}. Download the model again.") from None


class _Unreadable(Exception):
    """The header is bad. The message goes after the file's name."""


class _HeaderParser:
    """A parser of one header, which fetches more of the file as it needs it."""

    def __init__(self, fetch: Fetch, size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._data = b""
        self._at = 0

    def header(self) -> Header:
        self._check_magic()
        if (version := self._scalar("I")) not in (2, 3):
            raise _Unreadable(f"has GGUF version {version}, and only 2 and 3 can be read")
        tensor_count, key_count = self._count(MAX_ENTRIES), self._count(MAX_ENTRIES)
        metadata, spans = {}, {}
        for _ in range(key_count):
            began, key = self._at, self._text()
            value = self._value(self._scalar("I"), keep=key in (TOKENS, TOKEN_TYPES))
            spans[key] = range(began, self._at)
            if value is not None:
                metadata[key] = value
        table_start = self._at
        tensors = tuple(self._tensor() for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0:
            raise _Unreadable("is damaged: its alignment is not a positive number")
        start = self._at + -self._at % alignment
        end = max((start + tensor.offset + tensor.size for tensor in tensors), default=0)
        if end > self._size:
            raise _Unreadable(f"is cut short: it has {self._size:,} of {end:,} bytes")
        return Header(metadata, tensors, start, table_start, spans)

    def _check_magic(self) -> None:
        if self._size == 0:
            raise _Unreadable("is empty")
        self._fetch_until(min(self._size, 64))
        if self._data.startswith(b"version https://git-lfs"):
            raise _Unreadable("is a Git LFS pointer, not the model that it points to")
        if self._data[:64].lstrip().startswith(b"<"):
            raise _Unreadable("is an HTML page, not a model")
        if not self._data.startswith(b"GGUF"):
            raise _Unreadable("is not a GGUF file")
        self._at = 4

    def _fetch_until(self, end: int) -> bytes:
        """Makes the bytes up to `end` available."""
        if end > self._size:
            raise _Unreadable("is cut short or damaged: it ends inside its header")
        if end > MAX_HEADER_BYTES:
            raise _Unreadable("is damaged: its header is too large")
        while (have := len(self._data)) < end:
            more = self._fetch(have, min(max(end - have, have, 1 << 20), self._size - have))
            if not more:
                raise _Unreadable("is cut short: it ends inside its header")
            self._data += more
        return self._data

    def _take(self, count: int) -> bytes:
        self._at += count
        return self._fetch_until(self._at)[self._at - count : self._at]

    def _scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize(code)))[0]

    def _count(self, limit: int, code: str = "Q") -> int:
        count: int = self._scalar(code)
        if count > limit:
            raise _Unreadable(f"is damaged: its header holds the impossible count {count:,}")
        return count

    def _text(self) -> str:
        return self._take(self._count(MAX_STRING_BYTES)).decode(errors="replace")

    def _value(self, kind: int, keep: bool, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self._scalar(_SCALARS[kind])
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY or depth == MAX_NESTING:
            raise _Unreadable("is damaged: its header holds an unknown or too deeply nested value")
        kind = self._scalar("I")
        if kind == _STRING:
            return self._strings(self._count(MAX_STRINGS), keep)
        if code := _SCALARS.get(kind):
            count = self._count(MAX_STRINGS if keep else MAX_HEADER_BYTES)
            raw = self._take(count * struct.calcsize(code))
            return struct.unpack(f"<{count}{code}", raw) if keep or count <= MAX_KEPT else None
        for _ in range(self._count(MAX_ENTRIES)):
            self._value(kind, False, depth + 1)
        return None

    def _strings(self, count: int, keep: bool) -> list[bytes] | None:
        # Nearly all of a header's time is spent here, hence the locals.
        data, at, length_at = self._fetch_until(self._at + 8 * count), self._at, _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            if start > len(data):
                data = self._fetch_until(start)
            at = start + length_at(data, at)[0]
            if at > len(data):
                data = self._fetch_until(at)
            if keep:
                strings.append(data[start:at])
        self._at = at
        return strings if keep else None

    def _tensor(self) -> Tensor:
        name = self._text()
        shape = tuple(self._count(1 << 40) for _ in range(self._count(4, "I")))
        # A type newer than the table counts as one bit a value, so the file is not refused.
        values, size = BLOCKS.get(kind := self._scalar("I"), (8, 1))
        return Tensor(name, shape, math.prod(shape) // values * size, kind, self._scalar("Q"))
