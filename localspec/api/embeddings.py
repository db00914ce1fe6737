"""What `Model.embed` gives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from localspec.engine.pooling_runner import PoolingRunner

Texts = str | Sequence[str | Sequence[int]]


class Embeddings(list[list[float]]):
    """A vector of length 1 for each text. `token_counts` has the tokens read for each."""

    token_counts: list[int]


def embeddings_of(pooling_runner: "PoolingRunner", texts: Texts, truncate: bool) -> Embeddings:
    encoded = pooling_runner.encode(texts, truncate)
    embeddings = Embeddings(pooling_runner.embed(encoded))
    embeddings.token_counts = [len(tokens) for tokens in encoded]
    return embeddings
