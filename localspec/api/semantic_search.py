"""Ranks passages by their meaning, with the smallest embedding model that is installed."""

import contextlib
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.api.embeddings import embeddings_of
from localspec.engine.pooling_engine import PoolingEngine
from localspec.engine.thread import run_interruptible
from localspec.options import load_options
from localspec.text.documents.passages import Passage
from localspec_registry import library
from localspec_registry.errors import LocalspecError
from localspec_registry.metadata.modelfile import EMBEDDER

# A larger model would compete for memory with the one that answers.
MAX_MODEL_BYTES = 1_000_000_000
MAX_SECONDS = 20.0
# Every passage is near the question to some degree, so only so many count as found.
_FOUND = 6

# The vectors of the latest documents, by model and text. Further questions use them again.
_vectors: dict[tuple[object, str], NDArray[np.float32]] = {}


class SemanticSearch:
    """The search for one question. `notices` say how it fell short, if it did.

    `progress` gets the numbers of passages that are embedded and of all, and cancels by raising.
    """

    def __init__(self, question: str, progress: Callable[[int, int], object]) -> None:
        self._question, self._progress = question, progress
        self.notices: list[str] = []

    def rank(self, passages: Sequence[Passage]) -> list[Passage]:
        """The nearest passages. They are embedded in the given order, for `MAX_SECONDS`."""
        if not (self._question.strip() and (model := _embedder())):
            return []
        try:
            options = load_options({})
            engine = run_interruptible(lambda stop: PoolingEngine(model, options, stop))
            with contextlib.closing(engine):
                return self._nearest(engine, passages)
        except LocalspecError as error:
            self.notices.append(f"Only words were searched, as {model.name} failed: {error}")
            return []

    def _nearest(self, engine: PoolingEngine, passages: Sequence[Passage]) -> list[Passage]:
        global _vectors

        def embed(text: str) -> NDArray[np.float32]:
            return np.array(embeddings_of(engine.pooling_runner, text, True)[0], np.float32)

        model = engine.model.path, engine.model.info
        keys = {passage: (model, passage.text) for passage in passages}
        earlier = _vectors
        vectors = _vectors = {key: earlier[key] for key in keys.values() if key in earlier}
        deadline = time.monotonic() + MAX_SECONDS
        for done, (passage, key) in enumerate(keys.items()):
            if key not in vectors:
                self._progress(done, len(keys))
                vectors[key] = embed(passage.text)
                if time.monotonic() >= deadline:
                    break
        asked = embed(self._question)
        nearness = {p: float(vectors[key] @ asked) for p, key in keys.items() if key in vectors}
        if len(nearness) < len(passages):
            self.notices.append(
                f"All {len(passages):,} passages were searched by their words, but there was time "
                f"to search only {len(nearness):,} by their meaning, with {engine.model.name}."
            )
        return sorted(nearness, key=nearness.__getitem__, reverse=True)[:_FOUND]


def _embedder() -> library.LocalModel | None:
    found = [
        model
        for model in library.scan().others
        if model.info.unfit == EMBEDDER and not model.info.ranks
        if model.info.size <= MAX_MODEL_BYTES
    ]
    return min(found, key=lambda model: (model.info.parameters, model.name), default=None)
