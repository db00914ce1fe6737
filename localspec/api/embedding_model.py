"""The loaded models that embed or rank texts, and cannot generate any."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Never

from localspec.api.embeddings import Embeddings, Scores, Texts, embeddings_of
from localspec.api.model import Model
from localspec.errors import OptionError

if TYPE_CHECKING:
    from localspec.engine.pooling_engine import PoolingEngine


class EmbeddingModel(Model):
    """A model that `load` makes of an embedding model's file. To generate raises `OptionError`."""

    def __init__(self, pooling_engine: "PoolingEngine") -> None:
        self._pooling_engine = pooling_engine
        weakref.finalize(self, pooling_engine.close)

    @property
    def name(self) -> str:
        return self._pooling_engine.model.name

    @property
    def drafts(self) -> list[str]:
        return []

    @property
    def context(self) -> int:
        return self._pooling_engine.pooling_runner.limit

    @property
    def device(self) -> str:
        return self._pooling_engine.device

    @property
    def capabilities(self) -> frozenset[str]:
        return frozenset()

    def embed(self, texts: Texts, truncate: bool = False) -> Embeddings:
        return embeddings_of(self._pooling_engine.pooling_runner, texts, truncate)

    def tokenize(self, text: str, special: bool = False) -> list[int]:
        return self._pooling_engine.prompts.tokenize(text, special)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._pooling_engine.prompts.detokenize(ids)

    def close(self) -> None:
        self._pooling_engine.close()

    @property
    def _engine(self) -> Never:  # type: ignore[override]
        raise OptionError(
            f"{self.name} is an embedding model, and cannot write. Use it to embed texts, or "
            "choose a language model."
        )


class Reranker(EmbeddingModel):
    """A model that `load` makes of a reranker's file. To generate or embed raises `OptionError`."""

    def rerank(self, query: str, documents: Sequence[str], truncate: bool = False) -> Scores:
        engine = self._pooling_engine
        pairs = engine.pairs.encode(query, documents, truncate)
        scores = Scores(engine.pooling_runner.score(pairs, engine.classifier))
        scores.token_counts = [len(tokens) for tokens in pairs]
        return scores

    def embed(self, texts: Texts, truncate: bool = False) -> Embeddings:
        raise OptionError(f"{self.name} is a reranker. To embed, choose an embedding model.")

    @property
    def _engine(self) -> Never:  # type: ignore[override]
        raise OptionError(f"{self.name} is a reranker, and cannot write. Choose a language model.")
