"""A `llama_context` of a model or of a head, which runs batches and gives their logits."""

import contextlib
import ctypes
import os
import time
from typing import Any

import numpy as np

from localspec.backend import kernels
from localspec.backend.context.top_k import BackendTopK
from localspec.backend.ffi import devices, native
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.ffi.threads import ThreadPool
from localspec.backend.interface import Outputs
from localspec.backend.kernels import library
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.backend.kv.batch import Batch
from localspec.backend.kv.hybrid_kernels import HybridKernels
from localspec.backend.model.llama_model import LlamaModel
from localspec.errors import DecodeError, LoadError

# The best logits that a GPU picks from each row: the largest usual top-k, and enough for a draft.
TARGET_TOP_K, DRAFT_TOP_K = 64, 16
# The model's file is checked before a pass, unless it has been within so many seconds.
_FRESH_SECONDS = 0.1


def _device_top(weights: LlamaModel, params: Any, count: int) -> BackendTopK | None:
    """Gives None where whole rows are to be read. In unified memory their copy is cheap."""
    if not (count and weights.offloaded) or os.environ.get("LOCALSPEC_WHOLE_LOGITS"):
        return None
    if any(gpu.unified for gpu in devices.gpus()):
        return None
    return BackendTopK(library.load(), params, min(count, weights.vocabulary_size), weights)


class ContextHandle:
    """Owns a `llama_context`, which runs on our kernels if `ours` is given.

    A GPU gives only the `top_k` best logits of each row, or with 0 all of them. If the context
    `verifies` tokens, it also checks after each pass that the model's file has not changed.
    """

    def __init__(
        self,
        weights: LlamaModel,
        params: Any,
        pool: ThreadPool,
        ours: kernels.Kernels | None,
        draft_vocab: DraftVocab | None = None,
        top_k: int = 0,
        verifies: bool = False,
        hybrid: HybridKernels | None = None,
    ) -> None:
        with contextlib.ExitStack() as resources:
            self._top = _device_top(weights, params, top_k)
            if self._top:
                resources.callback(self._top.close)
            opening = ours and ours.creating_context(
                pool.handle, draft_vocab, weights.gpu_prefill, hybrid.address if hybrid else None
            )
            with native.logged() as log, opening or contextlib.nullcontext():
                handle = llama_cpp.llama_init_from_model(weights.handle, params)
            if not handle:
                raise LoadError(
                    f"Cannot make a context of {params.n_ctx} tokens for {weights.path.name}: "
                    f"{native.last_error(log)}. Try a smaller context or another kv_type."
                )
            resources.callback(llama_cpp.llama_free, handle)
            pool.attach(handle)
            weights.adapters.apply(handle)
            self.close = resources.pop_all().close
        self.handle, self._weights, self._verifies = handle, weights, verifies
        self._passes, self.file_checked_at = 0, 0.0

    def run(self, batch: Batch, encodes: bool = False) -> None:
        file, connections = self._weights.file, self._weights.connections
        # A system call lets another thread take the GIL, which it had better do during the pass.
        if time.perf_counter() - self.file_checked_at > _FRESH_SECONDS:
            file.require_unchanged()
            self.file_checked_at = time.perf_counter()
        connections.require_alive()
        self._passes += 1
        process = llama_cpp.llama_encode if encodes else llama_cpp.llama_decode
        with native.logged() as log:
            status = process(self.handle, batch.native)
            # A GPU pass has only been queued so far, and its time must include the wait.
            llama_cpp.llama_synchronize(self.handle)
        self._weights.require_completed(status, log)
        if status:
            raise DecodeError(
                f"llama.cpp failed to decode (status {status}): {native.last_error(log)}. "
                "Try again with a smaller context or fewer gpu_layers."
            )
        if self._verifies:
            file.require_unchanged()
            self.file_checked_at = time.perf_counter()

    def outputs(self, rows: int) -> Outputs:
        size = self._weights.vocabulary_size
        if not rows:
            return np.empty((0, size), np.float32)
        if self._top:
            return self._top.read(rows)
        return native.floats(
            ctypes.addressof(llama_cpp.llama_get_logits(self.handle).contents), rows, size
        )

    def passes(self) -> tuple[int, int]:
        """The number of passes so far, and of those that reused the graph of the one before."""
        return self._passes, llama_cpp.llama_perf_context(self.handle).n_reused
