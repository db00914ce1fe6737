"""Writes an F16 GGUF file, one tensor in memory at a time."""

import contextlib
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec_registry.convert.checkpoint import LazyTensor, StoredTensor
from localspec_registry.errors import ConversionError
from localspec_registry.progress import Progress, Report

# llama.cpp adds these to F32 activations or routes by them, so they stay F32, as all vectors do.
_F32_TENSORS = ("position_embd", "token_types", "patch_embd", "conv_base", "ffn_gate_inp")


@contextlib.contextmanager
def writing(folder: Path, path: Path, architecture: str, title: str) -> Iterator[gguf.GGUFWriter]:
    writer = gguf.GGUFWriter(path, architecture)
    try:
        writer.add_name(title)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        yield writer
    except (KeyError, IndexError, TypeError, ValueError, struct.error) as error:
        raise ConversionError(
            f"The model in {folder} is incomplete or inconsistent ({error}). Download it again."
        ) from error
    finally:
        writer.close()


def write_sizes(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])


def renamed(
    stored: Mapping[str, StoredTensor], architecture: gguf.MODEL_ARCH, layers: int, needed: int
) -> dict[str, StoredTensor]:
    """The tensors under llama.cpp's names. At least `needed` of them must be there."""
    names, tensors = gguf.get_tensor_name_map(architecture, layers), {}
    for old, tensor in stored.items():
        if not (name := names.get_name(old, try_suffixes=(".weight", ".bias"))):
            raise ValueError(f"unknown tensor {old}")
        tensors[name] = tensor
    if len(tensors) < needed:
        raise ValueError(f"it has {len(tensors)} of {needed} tensors")
    return tensors


def write_tensors(
    writer: gguf.GGUFWriter,
    tensors: Mapping[str, LazyTensor | NDArray[Any]],
    title: str,
    report: Report,
    permute: Callable[[str, NDArray[Any]], NDArray[Any]] = lambda _, values: values,
) -> None:
    """Writes the header and the tensors. Call it last, after all the metadata is added."""
    dtypes, sizes = {}, {}
    for name, tensor in tensors.items():
        wide = len(tensor.shape) == 1 or any(table in name for table in _F32_TENSORS)
        dtypes[name] = np.dtype("i8" if name == "d2t" else "f4" if wide else "f2")
        sizes[name] = math.prod(tensor.shape) * dtypes[name].itemsize
        writer.add_tensor_info(name, tensor.shape, dtypes[name], sizes[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    done = 0
    for name, tensor in tensors.items():
        values = tensor if isinstance(tensor, np.ndarray) else tensor.read(dtypes[name])
        writer.write_tensor_data(permute(name, values))
        done += sizes[name]
        report(Progress("convert", title, done, sum(sizes.values())))


def add_key(writer: gguf.GGUFWriter, key: str, value: object) -> None:
    """Adds a key with the type that llama.cpp expects. `gguf` would make an integer signed."""
    add: dict[type, Callable[[str, Any], None]] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        list: writer.add_array,
        str: writer.add_string,
        bool: writer.add_bool,
    }
    add[type(value)](key, value)
