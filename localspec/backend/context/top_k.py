"""Takes each row's best logits on the GPU, so that whole rows cross the bus only when needed."""

import ctypes
import functools
from ctypes import c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.interface import MAX_OUTPUTS, Logits, TopKLogits
from localspec.backend.model.llama_model import LlamaModel
from localspec.errors import DecodeError


class _TopKTensors(ctypes.Structure):
    """As in `csrc/ggml_backend/top_k.cpp`."""

    _fields_ = (
        ("count", c_int64),
        ("rows", c_int64),
        ("whole", c_void_p),
        ("best", c_void_p),
    )


class BackendTopK:
    """A back-end sampler for the context that `params` will make. Close it after that context."""

    def __init__(self, library: ctypes.CDLL, params: Any, count: int, weights: LlamaModel) -> None:
        self._tensors, self._size = _TopKTensors(count), weights.vocabulary_size
        self._connections = weights.connections
        self._best = np.empty((MAX_OUTPUTS, 2, count), np.float32)
        self._address, self._row_bytes = self._best.ctypes.data, self._best[0].nbytes
        self._rows = [
            TopKLogits(self._best[row], functools.partial(self._whole, row))
            for row in range(MAX_OUTPUTS)
        ]
        self._get = native.ggml(
            "ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t
        )
        self._methods = llama_cpp.llama_sampler_i(
            backend_init=llama_cpp.llama_sampler_i_backend_init(lambda *_: True),
            backend_reset=llama_cpp.llama_sampler_i_backend_reset(
                ("localspec_top_k_reset", library)
            ),
            backend_apply=llama_cpp.llama_sampler_i_backend_apply(
                ("localspec_top_k_apply", library)
            ),
        )
        self._configs = (llama_cpp.llama_sampler_seq_config * params.n_seq_max)()
        for seq_id, config in enumerate(self._configs):
            chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_params(True))
            own = llama_cpp.llama_sampler_init(self._methods, ctypes.addressof(self._tensors))
            llama_cpp.llama_sampler_chain_add(chain, own)
            config.seq_id, config.sampler = seq_id, ctypes.cast(chain, c_void_p)
        params.samplers, params.n_samplers = self._configs, len(self._configs)
        params.n_outputs_max_per_seq = MAX_OUTPUTS

    def read(self, outputs: int) -> list[TopKLogits]:
        """The rows of the pass that has just ended, which are valid until the next."""
        tensors = self._tensors
        if tensors.rows != outputs:
            raise DecodeError("llama.cpp split a pass for want of cells. Try a larger context.")
        self._get(tensors.best, self._address, 0, outputs * self._row_bytes)
        self._connections.require_alive()
        return self._rows[:outputs]

    def close(self) -> None:
        self._rows.clear()
        for config in self._configs:
            llama_cpp.llama_sampler_free(
                ctypes.cast(config.sampler, llama_cpp.llama_sampler_p_ctypes)
            )

    def _whole(self, row: int) -> Logits:
        logits = np.empty(self._size, np.float32)
        self._get(self._tensors.whole, logits.ctypes.data, row * logits.nbytes, logits.nbytes)
        self._connections.require_alive()
        return logits
