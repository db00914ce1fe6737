"""Rewrites a saved sequence for a KV cache of another type, so that it need not be prefilled again.

The format is that of `llama_kv_cache::state_write`. llama.cpp checks every type, size and rotation
when it reads a state, so one that is rewritten wrongly for an unusual cache is refused.
"""

import ctypes
import math
import struct
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from mmap import mmap

import numpy as np
from numpy.typing import NDArray

from localspec.backend.ffi import native

GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
_F16, _Q8_0 = GGML_TYPES["f16"], GGML_TYPES["q8_0"]
_VALUE_BYTES = {GGML_TYPES["f32"]: 4, _F16: 2, GGML_TYPES["bf16"]: 2}
_BLOCK_VALUES, _BLOCK_BYTES = 32, 34
# Before it quantises a cache, llama.cpp rotates each key's head whole, and values in such parts.
_VALUE_ROTATION = 64
_ROWS_AT_ONCE = 1024

_Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class StateLayout:
    """How a context stores a sequence. Without flash attention its values are `transposed`.

    With a `sliding_window` there is a second cache. Under `mrope` each cell has more positions.
    """

    kv_type: str
    transposed: bool
    head_size: int
    sliding_window: bool
    mrope: bool

    def convert(self, state: bytes | bytearray | mmap, whole: bool) -> bytearray:
        """The state in this layout, or an empty one if it cannot be. See `states.copy_out`."""
        reader, converted = _Reader(state), bytearray()
        try:
            converted += reader.take(8)  # A magic number and the sequence.
            for _ in range(whole + self.sliding_window):
                for part in self._cache(reader):
                    converted += part
            converted += reader.take(len(state) - reader.at)  # Any recurrent state.
        except (ValueError, KeyError, MemoryError):
            return bytearray()
        return converted

    def _cache(self, reader: "_Reader") -> Iterator[bytes | memoryview]:
        streams, cells = reader.numbers("<II")
        yield struct.pack("<II", streams, cells)
        if not cells:
            return
        yield reader.take(cells * (24 if self.mrope else 12))  # Positions and sequences.
        transposed, layers, *rotations = reader.numbers("<IIII")
        if self.kv_type == "q8_0":
            rotations = [self.head_size, _VALUE_ROTATION]
        yield struct.pack("<IIII", self.transposed, layers, *rotations)
        for _ in range(layers):
            yield from self._write(*reader.rows(cells, False), rotations[0], False)
        for _ in range(layers):
            yield from self._write(*reader.rows(cells, transposed), rotations[1], self.transposed)

    def _write(
        self, kind: int, rows: _Bytes, rotation: int, transposed: bool
    ) -> Iterator[bytes | memoryview]:
        """One layer's keys or values, which have a row of bytes for each cell."""
        if (kind, self.kv_type) == (_F16, "q8_0"):
            kind, rows = _Q8_0, _quantised(rows.view(np.float16), rotation)
        if transposed:
            values = rows.reshape(len(rows), -1, _VALUE_BYTES[kind])
            yield struct.pack("<iII", kind, values.shape[2], values.shape[1])
            yield values.transpose(1, 0, 2).tobytes()
        else:
            yield struct.pack("<iQ", kind, rows.shape[1])
            yield rows.tobytes()


class _Reader:
    def __init__(self, state: bytes | bytearray | mmap) -> None:
        self._state, self.at = memoryview(state), 0

    def take(self, count: int) -> memoryview:
        if self.at + count > len(self._state):
            raise ValueError("The state ends too soon.")
        self.at += count
        return self._state[self.at - count : self.at]

    def numbers(self, pattern: str) -> tuple[int, ...]:
        return struct.unpack(pattern, self.take(struct.calcsize(pattern)))

    def rows(self, cells: int, transposed: int) -> tuple[int, _Bytes]:
        """A layer's ggml type, and a row of bytes for each cell."""
        if not transposed:
            kind, size = self.numbers("<iQ")
            return kind, np.frombuffer(self.take(cells * size), np.uint8).reshape(cells, size)
        kind, size, width = self.numbers("<iII")
        values = np.frombuffer(self.take(width * cells * size), np.uint8)
        rows = values.reshape(width, cells, size).transpose(1, 0, 2)
        return kind, np.ascontiguousarray(rows).reshape(cells, width * size)


def _quantised(values: NDArray[np.float16], rotation: int) -> _Bytes:
    quantise = native.ggml(
        "ggml_quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p
    )
    cells, width = values.shape
    if width % rotation or rotation % _BLOCK_VALUES:
        raise ValueError("These heads cannot be rotated.")
    hadamard = _hadamard(rotation)
    blocks = np.empty((cells, width // _BLOCK_VALUES * _BLOCK_BYTES), np.uint8)
    for start in range(0, cells, _ROWS_AT_ONCE):
        part = values[start : start + _ROWS_AT_ONCE]
        rotated = part.astype(np.float32).reshape(-1, rotation) @ hadamard
        source, place = (ctypes.c_void_p(each.ctypes.data) for each in (rotated, blocks[start]))
        quantise(_Q8_0, source, place, 0, len(part), width, None)
    return blocks


def _hadamard(size: int) -> NDArray[np.float32]:
    """The orthonormal Walsh-Hadamard matrix, in Sylvester's order."""
    indexes = np.arange(size)
    odd = np.bitwise_count(indexes[:, None] & indexes) % 2
    return np.where(odd, -1, 1).astype(np.float32) / np.float32(math.sqrt(size))
