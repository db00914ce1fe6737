"""Reads a Hugging Face checkpoint: its JSON files, and the tensors in its safetensors files."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Gives NumPy the type bfloat16.
from numpy.typing import DTypeLike, NDArray
from safetensors import SafetensorError, safe_open

from localspec_registry.errors import ConversionError


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, which is read only when it is needed."""

    path: Path
    name: str
    shape: tuple[int, ...]

    def read(self, dtype: DTypeLike) -> NDArray[Any]:
        # Opened anew each time, so that the pages of earlier tensors do not stay mapped.
        with safe_open(self.path, "numpy") as file:
            values: NDArray[Any] = file.get_tensor(self.name).astype(dtype)
        return values


@dataclass(frozen=True)
class DerivedTensor:
    """A tensor that is computed from stored ones, only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[DTypeLike], NDArray[Any]]


LazyTensor = StoredTensor | DerivedTensor


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConversionError(f"{path} is missing or damaged. Download it again.") from error


def list_tensors(
    folder: Path, wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
        except SafetensorError as error:
            raise ConversionError(f"{path} is damaged or cut short. Download it again.") from error
        for name, stored in slices.items():
            # These are tables that the model computes, and no weights.
            if name.endswith((".inv_freq", ".position_ids")) or not wanted(name):
                continue
            if stored.get_dtype() not in ("F32", "F16", "BF16") and not name.endswith("d2t"):
                raise ConversionError(
                    f"{path} stores {name} as {stored.get_dtype()}. Use the unquantised weights."
                )
            tensors[name] = StoredTensor(path, name, tuple(stored.get_shape()))
    return tensors
