"""Finds what a model can do, from its header if it is not loaded."""

import re

from localspec.api.model import Model
from localspec_registry.library import LocalModel, projectors
from localspec_registry.metadata.header import read_header
from localspec_registry.metadata.traits import template_capabilities
from localspec_registry.metadata.vocabulary import Vocabulary

# The spellings by which llama.cpp finds the token that starts an infill.
_INFILL = re.compile(r"fim[_-]prefix|fim▁begin|<PRE>|<\|(code_)?prefix\|>".encode())
_INFILL_KEYS = {"tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id"}


def capabilities_of(file: LocalModel, loaded: Model | None) -> frozenset[str]:
    """`Model.capabilities`, or what the header makes likely. An embedding model has none."""
    if file.info.unfit:
        return frozenset()
    if loaded:
        return loaded.capabilities
    header = read_header(file.path)
    spelled = _INFILL.search(b"\0".join(Vocabulary.of(header).tokens))
    signs = {
        "tools": True,
        "infill": spelled or _INFILL_KEYS & header.metadata.keys(),
        "thinking": "thinking" in template_capabilities(header.text("tokenizer.chat_template")),
        "images": projectors.find(file),
    }
    return frozenset(name for name, sign in signs.items() if sign)
