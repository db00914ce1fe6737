"""Carries a byte-level BPE `tokenizer.json` over into GGUF metadata."""

from pathlib import Path
from typing import Any

import gguf

from localspec_registry.convert.safetensors import read_json
from localspec_registry.errors import ConversionError
from localspec_registry.vocabulary import CONTROL, NORMAL, UNUSED, USER_DEFINED, Vocabulary

_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp does not read splitting rules; it knows them by name. A wrong name would load and
# then tokenise digits and spaces differently, so unknown rules are refused.
_SPLITTING = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_LLAMA3_SPLIT, "bytes"): "llama-bpe",
}


def read_vocabulary(path: Path) -> Vocabulary:
    return _vocabulary(read_json(path), 0)


def write_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    spec = read_json(folder / "tokenizer.json")
    settings_file, template_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    settings = read_json(settings_file) if settings_file.exists() else {}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitting_name(spec))
    vocabulary = _vocabulary(spec, config["vocab_size"])
    if len(vocabulary.tokens) > config["vocab_size"]:
        raise ConversionError(f"The tokenizer in {folder} is not this model's. Download it again.")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    merges = spec["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    for role, add in (("bos", writer.add_bos_token_id), ("eos", writer.add_eos_token_id)):
        named = settings.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        if text and text.encode() in vocabulary.tokens:
            add(vocabulary.tokens.index(text.encode()))
        elif isinstance(config.get(f"{role}_token_id"), int):
            add(config[f"{role}_token_id"])
    writer.add_add_bos_token(bool(settings.get("add_bos_token", _prepends_token(spec))))
    if template_file.exists():
        writer.add_chat_template(template_file.read_text("utf-8"))
    elif settings.get("chat_template"):
        writer.add_chat_template(settings["chat_template"])


def _vocabulary(spec: dict[str, Any], size: int) -> Vocabulary:
    known = {token: (text, NORMAL) for text, token in spec["model"]["vocab"].items()}
    for added in spec.get("added_tokens", []):
        known[added["id"]] = (added["content"], CONTROL if added["special"] else USER_DEFINED)
    rows = [known.get(i, (f"[PAD{i}]", UNUSED)) for i in range(max(size, max(known) + 1))]
    return Vocabulary([text.encode() for text, _ in rows], [kind for _, kind in rows])


def _splitting_name(spec: dict[str, Any]) -> str:
    rules = spec.get("pre_tokenizer") or {}
    name = _SPLITTING.get(tuple(map(_rule, rules.get("pretokenizers", [rules]))))
    if name is None or spec["model"].get("type", "BPE") != "BPE" or spec.get("normalizer"):
        raise ConversionError(
            "Only byte-level BPE tokenizers like those of GPT-2, SmolLM2 and Llama 3 can be "
            "converted. Pull a published GGUF file of this model instead."
        )
    return name


def _rule(rule: dict[str, Any]) -> str:
    match rule:
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if rule.get("use_regex", True) else "bytes"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            return pattern
    return "unknown"


def _prepends_token(spec: dict[str, Any]) -> bool:
    last = spec.get("post_processor") or {}
    templates = [step["single"] for step in last.get("processors", [last]) if "single" in step]
    return any("SpecialToken" in template[0] for template in templates)
