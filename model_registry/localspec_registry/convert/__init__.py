"""Converts safetensors checkpoints of Llama, SmolVLM and BERT models and of heads to GGUF files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from localspec_registry import storage
from localspec_registry.convert import bert, heads, llama, smolvlm
from localspec_registry.convert.checkpoint import read_json
from localspec_registry.errors import ConversionError
from localspec_registry.library import LocalModel
from localspec_registry.progress import Report

Quantiser = Callable[[Path, Path, str, str, Report], None]
"""Takes the arguments of `build`, and quantises an F16 GGUF file. It needs llama.cpp."""

QUANTS = ("f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")
# The files of a checkpoint that are read beside its weights, if it has them.
DESCRIPTIONS = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "modules.json",
    "1_Pooling/config.json",
)
_WRITERS = {"llama": llama.write_llama, "bert": bert.write_bert}


def require_quant(quant: str) -> None:
    if quant not in QUANTS:
        raise ConversionError(f"Cannot build {quant}. Choose from: {', '.join(QUANTS)}.")


def require_known(config_file: Path) -> dict[str, Any]:
    config = read_json(config_file)
    match language := config["text_config"] if _has_vision(config) else config:
        case {"model_type": "llama"} if llama.scaling(language) in ("default", "llama3"):
            return config
        case {"model_type": "llama"}:
            found = f"Llama with {llama.scaling(language)} RoPE scaling"
        case {"model_type": "bert", "hidden_act": "gelu"} if language is config:
            return config
        case _:
            found = f"{language.get('model_type', 'of an unknown type')}"
    raise ConversionError(
        f"Only the Llama architecture, SmolVLM, BERT and draft heads can be converted, and this "
        f"model is {found}. Pull a published GGUF file of it instead."
    )


def build(
    source: Path, path: Path, quant: str, title: str, report: Report, quantise: Quantiser
) -> list[Path]:
    """Writes `path` whole or not at all, from a safetensors folder or an F16 GGUF file.

    Gives the files that it wrote: `path`, and then any projector, which stays F16.
    """
    unquantised, quantised = path.with_suffix(".f16.part"), path.with_suffix(".part")
    projector = path.with_name(f"mmproj-{path.name}")
    unfinished = projector.with_suffix(".part")
    try:
        if source.is_dir():
            config = require_known(source / "config.json")
            if _has_vision(config):
                smolvlm.write_projector(source, config, unfinished, title, report)
                smolvlm.write_language(source, config, unquantised, title, report)
            else:
                _WRITERS[config["model_type"]](source, config, unquantised, title, report)
            source = unquantised
        if quant != "f16":
            quantise(source, quantised, quant, title, report)
        others = [storage.replace(unfinished, projector)] if unfinished.exists() else []
        return [storage.replace(unquantised if quant == "f16" else quantised, path), *others]
    finally:
        for scratch in (unquantised, quantised, unfinished):
            storage.delete(scratch)


def build_head(
    source: Path,
    path: Path,
    quant: str,
    title: str,
    report: Report,
    quantise: Quantiser,
    target: LocalModel,
) -> list[Path]:
    """As `build`, for the head in a safetensors folder."""
    converter = heads.converter_for(read_json(source / "config.json"))
    assert converter
    scratch = [path.with_suffix(f".{stage}.part") for stage in ("f16", "quantised", "whole")]
    unquantised, quantised, whole = scratch
    try:
        converter.write(source, target.path, unquantised, title, report)
        if quant != "f16":
            quantise(unquantised, quantised, quant, title, report)
            storage.delete(unquantised)
        heads.finish(unquantised if quant == "f16" else quantised, whole, target, title, report)
        return [storage.replace(whole, path)]
    finally:
        for file in scratch:
            storage.delete(file)


def _has_vision(config: dict[str, Any]) -> bool:
    known = config.get("model_type") in ("idefics3", "smolvlm")
    return known and isinstance(config.get("text_config"), dict)
