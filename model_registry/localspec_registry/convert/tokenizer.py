"""Converts a `tokenizer.json`, of byte-level BPE or of WordPiece, to GGUF metadata."""

from pathlib import Path
from typing import Any

import gguf

from localspec_registry.convert.checkpoint import read_json
from localspec_registry.errors import ConversionError
from localspec_registry.metadata.vocabulary import CONTROL, NORMAL, UNUSED, USER_DEFINED, Vocabulary

_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows pre-tokenizers by name (tokenizer.ggml.pre). A wrong name would load and
# then tokenise digits and spaces differently, so unknown rules are refused.
_PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_LLAMA3_SPLIT, "bytes"): "llama-bpe",
}


def read_vocabulary(path: Path) -> Vocabulary:
    return _vocabulary(read_json(path), 0)


def write_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    spec = read_json(folder / "tokenizer.json")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer_name(spec))
    vocabulary = _vocabulary(spec, config["vocab_size"])
    if len(vocabulary.tokens) > config["vocab_size"]:
        raise ConversionError(f"The tokenizer in {folder} is not this model's. Download it again.")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    special = gguf.SpecialVocab(folder, True, ("bos", "eos"), len(vocabulary.tokens))
    # Left unstated, llama.cpp would decide by the pre-tokenizer's name.
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def write_word_pieces(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    spec = read_json(folder / "tokenizer.json")
    normaliser, ids = spec.get("normalizer") or {}, spec["model"]["vocab"]
    if (
        normaliser.get("type") != "BertNormalizer"
        or "max_input_chars_per_word" not in spec["model"]
    ):
        raise ConversionError(
            "Only a BERT with its usual word pieces can be converted. Pull a published GGUF file "
            "of this model instead."
        )
    vocabulary = _vocabulary(spec, config["vocab_size"])
    # llama.cpp marks the pieces that begin a word, and BERT those that do not.
    marked = [
        text if kind != NORMAL else text[2:] if text.startswith(b"##") else "▁".encode() + text
        for text, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
    ]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(marked)
    writer.add_token_types(vocabulary.types)
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
    writer.add_pad_token_id(ids["[PAD]"])
    writer.add_mask_token_id(ids["[MASK]"])
    for key in ("lowercase", "strip_accents"):
        if normaliser.get(key) is not None:
            writer.add_bool(f"tokenizer.ggml.normalizer.{key}", normaliser[key])


def _vocabulary(spec: dict[str, Any], size: int) -> Vocabulary:
    known = {token: (text, NORMAL) for text, token in spec["model"]["vocab"].items()}
    for added in spec.get("added_tokens", []):
        known[added["id"]] = (added["content"], CONTROL if added["special"] else USER_DEFINED)
    rows = [known.get(i, (f"[PAD{i}]", UNUSED)) for i in range(max(size, max(known) + 1))]
    return Vocabulary([text.encode() for text, _ in rows], [kind for _, kind in rows])


def _pre_tokenizer_name(spec: dict[str, Any]) -> str:
    rules = spec.get("pre_tokenizer") or {}
    name = _PRE_TOKENIZERS.get(tuple(map(_rule, rules.get("pretokenizers", [rules]))))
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
