"""This module writes a generated model's GGUF file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
from numpy.typing import NDArray

from localspec.generated.tokens import BOS, EOS, Token
from localspec.text.input.default_templates import CHATML
from localspec_registry.convert.writing import add_key

Quantised = tuple[NDArray[Any], gguf.GGMLQuantizationType]
"""A quantised matrix is its bytes and their type."""
Tensor = NDArray[Any] | Quantised


def write(
    path: Path,
    architecture: str,
    keys: Mapping[str, object],
    tensors: Mapping[str, Tensor],
    tokens: Sequence[Token],
    template: str | None = CHATML,
    add_bos: bool = False,
    metadata: Mapping[str, object] | None = None,
    **options: Any,
) -> Path:
    """Writes the file. The architecture's name goes before the `keys`, but not the `metadata`."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    own = {f"{architecture}.{key}": value for key, value in keys.items()}
    for key, value in (own | dict(metadata or {})).items():
        add_key(writer, key, value)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges(["Ġ Ġ"])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(add_bos)
    if template:
        writer.add_chat_template(template)
    for name, values in tensors.items():
        data, kind = values if isinstance(values, tuple) else (values, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    return path
