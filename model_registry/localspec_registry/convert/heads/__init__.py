"""Converts the safetensors checkpoint of a draft head, as llama.cpp's own converter does.

A head's checkpoint has no tokenizer and does not describe its target. Both come from the GGUF file
of an installed model that it fits.
"""

from pathlib import Path
from typing import Any

from localspec_registry.convert.heads import dflash, eagle3, mtp
from localspec_registry.convert.heads.base import HeadConverter
from localspec_registry.errors import ConversionError
from localspec_registry.library import Library, LocalModel
from localspec_registry.metadata import gguf_copy, heads, model_arch, modelfile
from localspec_registry.metadata.model_arch import ModelArch
from localspec_registry.progress import Report

_CONVERTERS = (dflash.DFlashConverter, eagle3.Eagle3Converter, mtp.QwenMTPConverter)


def converter_for(config: dict[str, Any]) -> HeadConverter | None:
    """None means that the checkpoint with this `config.json` holds no head that is known."""
    flat = dict(config)
    for nested in ("text_config", "transformer_layer_config"):
        flat |= config[nested] if isinstance(config.get(nested), dict) else {}
    return next((kind(flat) for kind in _CONVERTERS if kind.recognises(flat)), None)


def find_target(converter: HeadConverter, library: Library) -> LocalModel:
    """An installed model of the head's shape. Any will do, if they all give the same head."""
    found: dict[object, LocalModel] = {}
    for model in library.models:
        if converter.suits(arch := model_arch.describe(model.path)):
            found.setdefault((arch.architecture, arch.layers, model.info.vocabulary_key), model)
    if len(found) > 1:
        names = " or ".join(model.name for model in found.values())
        raise ConversionError(
            f"This head may be for {names}. Say which with: localspec import FOLDER --target MODEL"
        )
    if not found:
        raise ConversionError(
            f"{converter.what} is converted for an installed model of its width, layers and "
            "vocabulary, and there is none. Pull a published GGUF file of the model first."
        )
    return found.popitem()[1]


def finish(bare: Path, path: Path, target: LocalModel, title: str, report: Report) -> None:
    """Copies a converted head to `path` with the target's tokenizer, and checks that they fit."""
    theirs = gguf_copy.stored_keys(target.path)
    tokenizer = {key: entry for key, entry in theirs.items() if key.startswith("tokenizer.")}
    gguf_copy.write(path, tokenizer | gguf_copy.stored_keys(bare), bare, title, report)
    head = ModelArch.of(modelfile.headers_of(path), path)
    if reason := heads.incompatibility(model_arch.describe(target.path), head):
        raise ConversionError(f"{title} cannot draft for {target.name}: {reason}.")
