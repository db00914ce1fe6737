"""The results of `Model.embed` and `Model.rerank`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from localspec.engine.pooling_runner import PoolingRunner

Texts = str | Sequence[str | Sequence[int]]


class Embeddings(list[list[float]]):
    """A list with a unit vector for each text. `token_counts` has each text's number of tokens."""

    token_counts: list[int]


class Scores(list[float]):
    """A list with each document's score. `token_counts` has the tokens of each with the query."""

    token_counts: list[int]


def embeddings_of(pooling_runner: "PoolingRunner", texts: Texts, truncate: bool) -> Embeddings:
    encoded = pooling_runner.encode(texts, truncate)
    embeddings = Embeddings(pooling_runner.embed(encoded))
    embeddings.token_counts = [len(tokens) for tokens in encoded]
    return embeddings
