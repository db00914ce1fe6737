"""Turns texts into unit vectors or scores, one pass at a time on the model's own thread."""

import functools
import threading
from collections.abc import Callable, Sequence

import numpy as np

from localspec.backend.context.embedding import EmbeddingContext, Vector, enclosing_tokens
from localspec.backend.model.classifier import Classifier
from localspec.backend.model.llama_model import LlamaModel
from localspec.backend.model.tokenizer import Tokenizer
from localspec.engine.thread import EngineThread
from localspec.errors import ContextError, DecodeError, OptionError
from localspec.text.input.processor import MOST_CHARACTERS_A_TOKEN

# A context for so many tokens stays. A larger one lasts only for the call that needs it.
_KEPT_SIZE = 512


class PoolingRunner:
    """Computes embeddings, or a reranker's scores, of texts that have up to `limit` tokens.

    Any thread may call `encode`, `embed` and `score`. Close it before the `weights` are replaced.
    """

    def __init__(
        self,
        weights: Callable[[], LlamaModel],
        tokenizer: Tokenizer,
        thread: EngineThread,
        threads: int,
        limit: int,
        writes: bool,
    ) -> None:
        self.limit, self._tokenizer, self._thread = limit, tokenizer, thread
        self._weights, self._threads, self._writes = weights, threads, writes
        self._before, self._after = enclosing_tokens(weights())
        self._context: EmbeddingContext | None = None
        self._turn = threading.Lock()

    def encode(self, texts: object, truncate: bool) -> list[list[int]]:
        """Checks all the texts, before any work is spent on one."""
        texts = [texts] if isinstance(texts, str) else texts
        if not isinstance(texts, list | tuple):
            raise OptionError(f"texts must be a string or a list of strings, not {texts!r:.60}.")
        return [self._encode(text, f"Text {n}", truncate) for n, text in enumerate(texts, 1)]

    def embed(self, texts: Sequence[list[int]]) -> list[list[float]]:
        units = (vector / (np.linalg.norm(vector) or 1) for vector in self._pooled(texts))
        return [unit.astype(np.float32).tolist() for unit in units]

    def score(self, pairs: Sequence[list[int]], classifier: Classifier) -> list[float]:
        """A number from 0 to 1 for each pair. A logit goes through the sigmoid."""
        outputs = np.array([vector[0] for vector in self._pooled(pairs)])
        scores = outputs if classifier.gives_probability else np.exp(-np.logaddexp(0, -outputs))
        return list(map(float, scores))

    def prepare(self, size: int = 0) -> EmbeddingContext:
        """A context for at least so many tokens. Like `close`, it runs on the engine's thread."""
        if not self._context or self._context.size < size:
            self.close()
            size = max(size, min(_KEPT_SIZE, self.limit))
            self._context = EmbeddingContext(self._weights(), self._threads, size, self._writes)
        return self._context

    def close(self) -> None:
        if self._context:
            self._context.close()
            self._context = None

    def _pooled(self, texts: Sequence[list[int]]) -> list[Vector]:
        size = max(map(len, texts), default=0)
        try:
            return [self._embed(tokens, size) for tokens in texts]
        finally:
            if size > _KEPT_SIZE:
                with self._turn:
                    self._thread.submit(self.close)

    def _embed(self, tokens: list[int], size: int) -> Vector:
        def read(start: int) -> tuple[Vector, int]:
            """Gives the next slice's start too. A text whose context was closed starts again."""
            start = start if self._context else 0
            context = self.prepare(size)
            try:
                return context.embed(tokens, start), start + context.rows
            except DecodeError:
                self.close()  # After a GPU's failure it would refuse every pass.
                raise

        with self._turn:
            start = 0
            while start < len(tokens):
                vector, start = self._thread.call(functools.partial(read, start))
        if not np.isfinite(vector).all():
            raise DecodeError("The model gave no usable embedding. Its file may be damaged.")
        return vector

    def _encode(self, text: object, name: str, truncate: bool) -> list[int]:
        most, size = self.limit * MOST_CHARACTERS_A_TOKEN, self._tokenizer.size
        if isinstance(text, str):
            before, after, cut = self._before, self._after, len(text) > most
            tokens = self._tokenizer.encode(text[:most])
        elif isinstance(text, list | tuple) and all(type(t) is int and 0 <= t < size for t in text):
            before, after, cut, tokens = [], [], False, list(text)
        else:
            raise OptionError(
                f"{name} must be a string or a list of ids below {size}, not {text!r:.60}."
            )
        count = len(before) + len(tokens) + len(after)
        if (cut or count > self.limit) and not truncate:
            length = f"over {most} characters" if cut else f"{count} tokens"
            raise ContextError(
                f"{name} has {length}, and this model embeds at most {self.limit} tokens. "
                "Split it, or pass truncate=True to embed its start."
            )
        if not count:
            raise OptionError(f"{name} is empty. Leave it out.")
        return before + tokens[: self.limit - len(before) - len(after)] + after
