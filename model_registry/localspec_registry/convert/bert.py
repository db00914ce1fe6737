"""Writes the checkpoint of a BERT embedding model or cross-encoder as a GGUF file."""

from pathlib import Path
from typing import Any

import gguf

from localspec_registry.convert.checkpoint import list_tensors, read_json
from localspec_registry.convert.tokenizer import write_word_pieces
from localspec_registry.convert.writing import renamed, write_sizes, write_tensors, writing
from localspec_registry.errors import ConversionError
from localspec_registry.progress import Report

_TENSORS_PER_LAYER, _OTHER_TENSORS = 16, 5
_POOLING = {"mean_tokens": gguf.PoolingType.MEAN, "cls_token": gguf.PoolingType.CLS}
# A cross-encoder's pooler and classifier compute what RoBERTa's head does, which llama.cpp knows.
_HEAD = {"pooler.dense": "classifier.dense", "classifier": "classifier.out_proj"}


def write_bert(
    folder: Path, config: dict[str, Any], path: Path, title: str, report: Report
) -> None:
    with writing(folder, path, "bert", title) as writer:
        layers = config["num_hidden_layers"]
        write_sizes(writer, config)
        writer.add_layer_norm_eps(config["layer_norm_eps"])
        writer.add_token_type_count(config["type_vocab_size"])
        writer.add_causal_attention(False)
        ranks = "BertForSequenceClassification" in config.get("architectures", ())
        writer.add_pooling_type(gguf.PoolingType.RANK if ranks else _pooling(folder))
        write_word_pieces(writer, folder, config)
        stored = {}
        for name, tensor in list_tensors(folder).items():
            module, _, kind = name.removeprefix("bert.").rpartition(".")
            if ranks or module not in _HEAD:
                stored[f"{_HEAD.get(module, module)}.{kind}"] = tensor
        if ranks and (classes := stored["classifier.out_proj.weight"].shape[0]) != 1:
            raise ConversionError(
                f"This BERT sorts texts into {classes} classes. Choose a reranker, which gives one "
                "score, or an embedding model."
            )
        needed = _TENSORS_PER_LAYER * layers + _OTHER_TENSORS + (2 * len(_HEAD) if ranks else 0)
        write_tensors(writer, renamed(stored, gguf.MODEL_ARCH.BERT, layers, needed), title, report)


def _pooling(folder: Path) -> gguf.PoolingType:
    file, modules = folder / "1_Pooling" / "config.json", folder / "modules.json"
    stated = read_json(file) if file.exists() else {}
    modes = [key.removeprefix("pooling_mode_") for key, on in stated.items() if on is True]
    modes = [mode for mode in modes if mode != "include_prompt"]
    dense = modules.exists() and b".Dense" in modules.read_bytes()
    if dense or len(modes) != 1 or modes[0] not in _POOLING:
        raise ConversionError(
            "Only a cross-encoder, or a BERT of sentence-transformers that ends in mean or CLS "
            "pooling, can be converted. Pull a published GGUF file of this model instead."
        )
    return _POOLING[modes[0]]
