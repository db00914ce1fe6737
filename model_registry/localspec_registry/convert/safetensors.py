"""Reads the files of a safetensors checkpoint, a slice of a tensor at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from localspec_registry.errors import ConversionError

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_SLICE = 1 << 24
_MAX_HEADER_BYTES = 100 << 20


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, dtype: DTypeLike) -> NDArray[Any]:
        values = np.empty(math.prod(self.shape), dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, values.size, _SLICE):
                raw = np.fromfile(file, _STORED_AS[self.dtype], min(_SLICE, values.size - start))
                if self.dtype == "BF16":  # The upper half of a float32.
                    raw = (raw.astype(np.uint32) << 16).view(np.float32)
                values[start : start + _SLICE] = raw
        return values.reshape(self.shape)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConversionError(f"{path} is missing or damaged. Download it again.") from error


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors")):
        try:
            tensors |= _list_file(path)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConversionError(f"{path} is damaged or cut short. Download it again.") from error
    return tensors


def _list_file(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
    entries.pop("__metadata__", None)
    tensors, size = {}, path.stat().st_size
    for name, entry in entries.items():
        if entry["dtype"] not in _STORED_AS:
            raise ConversionError(
                f"{path} stores {name} as {entry['dtype']}. Use the unquantised weights."
            )
        offset = 8 + length + entry["data_offsets"][0]
        width = np.dtype(_STORED_AS[entry["dtype"]]).itemsize
        if offset + width * math.prod(entry["shape"]) > size:
            raise ValueError(name)
        tensors[name] = StoredTensor(path, offset, entry["dtype"], tuple(entry["shape"]))
    return tensors
