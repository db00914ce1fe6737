"""A llama.cpp context that computes embeddings in place of logits."""

import contextlib
import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.backend.context.handle import ContextHandle
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.ffi.threads import ThreadPool
from localspec.backend.kv.batch import Batch, StateBatch
from localspec.backend.model.llama_model import LlamaModel
from localspec.backend.model.token_types import TokenTypes
from localspec.errors import DecodeError, LoadError
from localspec_registry.metadata import modelfile

Vector = NDArray[np.float64]

_NONE, _MEAN, _LAST, _RANK = 0, 1, 3, 4
# llama.cpp also computes the logits of every token, so a batch takes much memory.
_BATCH = 64


def enclosing_tokens(weights: LlamaModel) -> tuple[list[int], list[int]]:
    """The tokens that the model expects before and after a text, such as [CLS] and [SEP]."""
    ids = (llama_cpp.llama_token * 4)()
    added = ids[: llama_cpp.llama_tokenize(weights.vocabulary, b"", 0, ids, len(ids), True, False)]
    adds_prefix = len(added) > 1 or llama_cpp.llama_vocab_get_add_bos(weights.vocabulary)
    return (added[:1], added[1:]) if adds_prefix else ([], added)


class EmbeddingContext:
    """Embeds one sequence of up to `size` tokens at a time, in batches of `rows` tokens.

    A model that `generates` text has no pooling of its own, and gets the mean over its tokens. A
    reranker's embedding is one number, its classifier's first output.
    """

    def __init__(self, weights: LlamaModel, threads: int, size: int, generates: bool) -> None:
        def metadata(key: str) -> str:
            return weights.metadata(f"{weights.architecture}.{key}")

        self._pooling = _NONE if generates else max(_MEAN, int(metadata("pooling_type") or _MEAN))
        ranks = not generates and modelfile.describe(weights.path).ranks
        if ranks:
            self._pooling = _RANK
        elif self._pooling > _LAST:
            raise LoadError(f"{weights.path.name} has an unknown pooling. Choose another model.")
        # llama.cpp pools only over the tokens of one batch. A causal reranker reads the last.
        causal = metadata("attention.causal") != "false"
        in_batches = causal and self._pooling in (_NONE, _LAST, _RANK)
        self._types = types if ranks and (types := TokenTypes(weights)).apply else None
        self.size, self.rows = size, _BATCH if in_batches else size
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(size, self.rows)
        params.n_batch = params.n_ubatch = self.rows
        params.n_threads = params.n_threads_batch = threads
        params.embeddings, params.pooling_type = True, self._pooling
        with contextlib.ExitStack() as resources:
            pool = ThreadPool(threads, polls=weights.offloaded)
            resources.callback(pool.close)
            self._context = ContextHandle(weights, params, pool, weights.kernels)
            resources.callback(self._context.close)
            self.close = resources.pop_all().close
        self._handle = self._context.handle
        self._weights, self._batch = weights, Batch(self.rows, 1)
        self._width: int = 1 if ranks else llama_cpp.llama_model_n_embd_out(weights.handle)
        self._sum = np.zeros(self._width)

    def embed(self, tokens: Sequence[int], start: int) -> Vector:
        """Runs the batch at `start`, and returns the unnormalised embedding of the text so far."""
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._handle), False)
        tokens = tokens[start : start + self.rows]
        count = len(tokens)
        self._context.run(self._batch_of(tokens, start))
        if self._pooling != _NONE:
            return self._total(llama_cpp.llama_get_embeddings_seq(self._handle, 0), 1)
        rows = self._total(llama_cpp.llama_get_embeddings(self._handle), count)
        self._sum = self._sum + rows if start else rows
        return self._sum

    def _batch_of(self, tokens: Sequence[int], start: int) -> Batch:
        if self._types:
            inputs = self._types.inputs(tokens)
            batch = StateBatch(*inputs.shape)
            batch.put((), list(inputs), 0, start, len(tokens))
            return batch
        self._batch.clear()
        self._batch.add(tokens, 0, start, len(tokens))
        return self._batch

    def _total(self, floats: "ctypes._Pointer[ctypes.c_float]", rows: int) -> Vector:
        if not floats:
            raise DecodeError(f"{self._weights.path.name} gives no embeddings. Choose another.")
        # `np.ctypeslib.as_array` would make a pointer type for each shape, which is never freed.
        values = np.frombuffer(ctypes.string_at(floats, 4 * rows * self._width), np.float32)
        total: Vector = values.reshape(rows, self._width).sum(0, np.float64)
        return total
