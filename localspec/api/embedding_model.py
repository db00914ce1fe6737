"""A loaded model that embeds texts and cannot write."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Never

from localspec.api.embeddings import Embeddings, Texts, embeddings_of
from localspec.api.model import Model
from localspec.errors import OptionError

if TYPE_CHECKING:
    from localspec.engine.pooling_engine import PoolingEngine


class EmbeddingModel(Model):
    """Made by `load`. All that needs a language model raises `OptionError`."""

    def __init__(self, encoder: "PoolingEngine") -> None:
        self._encoder = encoder
        weakref.finalize(self, encoder.close)

    @property
    def name(self) -> str:
        return self._encoder.model.name

    @property
    def drafts(self) -> list[str]:
        return []

    @property
    def context(self) -> int:
        return self._encoder.pooling_runner.limit

    @property
    def device(self) -> str:
        return self._encoder.device

    @property
    def capabilities(self) -> frozenset[str]:
        return frozenset()

    def embed(self, texts: Texts, truncate: bool = False) -> Embeddings:
        return embeddings_of(self._encoder.pooling_runner, texts, truncate)

    def tokenize(self, text: str, special: bool = False) -> list[int]:
        return self._encoder.prompts.tokenize(text, special)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._encoder.prompts.detokenize(ids)

    def close(self) -> None:
        self._encoder.close()

    @property
    def _engine(self) -> Never:  # type: ignore[override]
        raise OptionError(
            f"{self.name} is an embedding model, and cannot write. Use it to embed texts, or "
            "choose a language model."
        )
