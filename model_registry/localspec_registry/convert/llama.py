"""Writes a Llama checkpoint as a GGUF file."""

import functools
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec_registry.convert.checkpoint import StoredTensor, list_tensors
from localspec_registry.convert.tokenizer import write_tokenizer
from localspec_registry.convert.writing import renamed, write_sizes, write_tensors, writing
from localspec_registry.progress import Report

_TENSORS_PER_LAYER = 9


def scaling(config: dict[str, Any]) -> object:
    return rope(config).get("rope_type", rope(config).get("type", "default"))


def write_llama(
    folder: Path,
    config: dict[str, Any],
    path: Path,
    title: str,
    report: Report,
    stored: dict[str, StoredTensor] | None = None,
) -> None:
    """Writes the F16 file. `stored` selects the tensors, if the folder has others too."""
    with writing(folder, path, "llama", title) as writer:
        _write_shape(writer, config)
        write_tokenizer(writer, folder, config)
        layers, factors = config["num_hidden_layers"], rope_factors(config)
        needed = _TENSORS_PER_LAYER * layers + (2 if config.get("tie_word_embeddings") else 3)
        tensors = renamed(stored or list_tensors(folder), gguf.MODEL_ARCH.LLAMA, layers, needed)
        computed = {} if factors is None else {"rope_freqs.weight": factors}
        permute = functools.partial(interleaved, config=config)
        write_tensors(writer, {**tensors, **computed}, title, report, permute)


def _write_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    write_sizes(writer, config)
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(rope(config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def interleaved(name: str, rows: NDArray[Any], config: dict[str, Any]) -> NDArray[Any]:
    """The checkpoint rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return rows
    order = np.arange(len(rows)).reshape(-1, 2, head_size(config) // 2).transpose(0, 2, 1)
    return rows[order.ravel()]


def rope_factors(config: dict[str, Any]) -> NDArray[np.float32] | None:
    """Llama 3's divisor for each frequency: 1 for short waves, `factor` for long ones."""
    stated, size = rope(config), head_size(config)
    if stated.get("rope_type") != "llama3":
        return None
    wavelengths = 2 * np.pi * stated["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = stated["original_max_position_embeddings"] / wavelengths
    bounds = [stated["low_freq_factor"], stated["high_freq_factor"]]
    return np.array(1 / np.interp(turns, bounds, [1 / stated["factor"], 1]), np.float32)


def rope(config: dict[str, Any]) -> dict[str, Any]:
    stated = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10000.0), **stated}


def head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])
