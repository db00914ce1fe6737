"""A BERT's inputs for a pair of texts, with the token types that it was trained with."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.model.llama_model import LlamaModel
from localspec_registry.metadata import modelfile

_TOKENS, _TYPES = "token_embd.weight", "token_types.weight"


class TokenTypes:
    """The input embeddings of a pair, in which the second text has the second token type.

    llama.cpp adds the first type's embedding to every token, which changes a reranker's scores. So
    it is given embeddings in place of ids, and those of the second text carry the difference.
    """

    def __init__(self, weights: LlamaModel) -> None:
        self._weights = weights
        parts = zip(modelfile.parts(weights.path), modelfile.headers_of(weights.path), strict=True)
        self._tables = {
            tensor.name: (path, header.data_start + tensor.offset, tensor)
            for path, header in parts
            for tensor in header.tensors
            if tensor.name in (_TOKENS, _TYPES)
        }

    @property
    def apply(self) -> bool:
        """RoBERTa's tokenizers give only the first type, whatever the model's table holds."""
        word_pieces = self._weights.metadata("tokenizer.ggml.model") == "bert"
        return word_pieces and _TYPES in self._tables and self._tables[_TYPES][2].shape[1:] > (1,)

    def inputs(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        self._weights.file.require_unchanged()
        embeddings, (first, second) = self._rows(_TOKENS, tokens), self._rows(_TYPES, (0, 1))
        separator = tokens.index(llama_cpp.llama_vocab_sep(self._weights.vocabulary))
        embeddings[separator + 1 :] += second - first
        return embeddings

    def _rows(self, name: str, rows: Sequence[int]) -> NDArray[np.float32]:
        """They come from the file, since llama.cpp's C interface does not give them."""
        import gguf

        path, start, tensor = self._tables[name]
        data = np.empty((len(rows), tensor.size // tensor.shape[1]), np.uint8)
        with path.open("rb") as file:
            for row, own in zip(rows, data, strict=True):
                file.seek(start + row * own.size)
                file.readinto(own.data)
        return gguf.dequantize(data, gguf.GGMLQuantizationType(tensor.kind))
