"""Writes a Llama checkpoint as an F16 GGUF file, one tensor in memory at a time."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec_registry.convert.checkpoint import StoredTensor, list_tensors, read_json
from localspec_registry.convert.tokenizer import write_tokenizer
from localspec_registry.errors import ConversionError
from localspec_registry.progress import Progress, Report

_TENSORS_PER_LAYER = 9


def require_llama(config_file: Path) -> dict[str, Any]:
    config = read_json(config_file)
    scaling = _rope(config).get("rope_type", _rope(config).get("type", "default"))
    if config.get("model_type") != "llama":
        found = f"{config.get('model_type', 'of an unknown type')}"
    elif scaling not in ("default", "llama3"):
        found = f"Llama with {scaling} RoPE scaling"
    else:
        return config
    raise ConversionError(
        f"Only the Llama architecture can be converted, and this model is {found}. "
        "Pull a published GGUF file of it instead."
    )


def write_f16(folder: Path, path: Path, title: str, report: Report) -> None:
    config = require_llama(folder / "config.json")
    writer = gguf.GGUFWriter(path, "llama")
    try:
        writer.add_name(title)
        _write_shape(writer, config)
        write_tokenizer(writer, folder, config)
        _write_tensors(writer, _named_tensors(folder, config), config, title, report)
    except (KeyError, TypeError, ValueError) as error:
        raise ConversionError(
            f"The model in {folder} is incomplete or inconsistent ({error}). Download it again."
        ) from error
    finally:
        writer.close()


def _write_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(_rope(config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _named_tensors(folder: Path, config: dict[str, Any]) -> dict[str, StoredTensor]:
    layers = config["num_hidden_layers"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    tensors = {}
    for stored, tensor in list_tensors(folder).items():
        if stored.endswith(".inv_freq"):
            continue
        if not (name := names.get_name(stored, try_suffixes=(".weight", ".bias"))):
            raise ValueError(f"unknown tensor {stored}")
        tensors[name] = tensor
    needed = _TENSORS_PER_LAYER * layers + (2 if config.get("tie_word_embeddings") else 3)
    if len(tensors) < needed:
        raise ValueError(f"it has {len(tensors)} of {needed} tensors")
    return tensors


def _write_tensors(
    writer: gguf.GGUFWriter,
    tensors: dict[str, StoredTensor],
    config: dict[str, Any],
    title: str,
    report: Report,
) -> None:
    # llama.cpp wants vectors in F32.
    dtypes = {name: np.dtype("f2" if len(t.shape) > 1 else "f4") for name, t in tensors.items()}
    sizes = {name: math.prod(t.shape) * dtypes[name].itemsize for name, t in tensors.items()}
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, dtypes[name], sizes[name])
    factors = _rope_factors(config)
    if factors is not None:
        writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    done = 0
    for name, tensor in tensors.items():
        values = tensor.read(dtypes[name])
        if ".attn_q." in name or ".attn_k." in name:
            values = _interleave(values, _head_size(config))
        writer.write_tensor_data(values)
        done += sizes[name]
        report(Progress("convert", title, done, sum(sizes.values())))
    if factors is not None:
        writer.write_tensor_data(factors)


def _interleave(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """The checkpoint rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    order = np.arange(len(rows)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return rows[order.ravel()]


def _rope_factors(config: dict[str, Any]) -> NDArray[np.float32] | None:
    """Llama 3's divisor for each frequency: 1 for short waves, `factor` for long ones."""
    rope, size = _rope(config), _head_size(config)
    if rope.get("rope_type") != "llama3":
        return None
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    bounds = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return np.array(1 / np.interp(turns, bounds, [1 / rope["factor"], 1]), np.float32)


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    stated = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10000.0), **stated}


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])
