"""llama.cpp's sampler chain, up to but not including the draw."""

import ctypes
import weakref

import numpy as np

from localspec.backend import native
from localspec.backend.binding import llama_cpp
from localspec.options import RequestOptions
from localspec.passes.context import Ids, Logits

PENALTY_WINDOW = 64
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Filters:
    """Penalties, top-k, top-p and min-p, in llama.cpp's own order."""

    def __init__(self, options: RequestOptions, vocabulary_size: int) -> None:
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        # At exit another thread may still be sampling, and the memory goes with the process.
        weakref.finalize(self, llama_cpp.llama_sampler_free, chain).atexit = False
        self._chain = chain
        self._apply = native.brief(
            "llama_sampler_apply", None, ctypes.c_void_p, llama_cpp.llama_token_data_array_p
        )
        self._reserve(0)
        for sampler in (
            llama_cpp.llama_sampler_init_penalties(
                vocabulary_size,
                PENALTY_WINDOW,
                options["repeat_penalty"],
                options["frequency_penalty"],
                options["presence_penalty"],
            ),
            llama_cpp.llama_sampler_init_top_k(options["top_k"] if options["temperature"] else 1),
            llama_cpp.llama_sampler_init_top_p(options["top_p"], 1),
            llama_cpp.llama_sampler_init_min_p(options["min_p"], 1),
        ):
            llama_cpp.llama_sampler_chain_add(chain, sampler)

    def apply(self, ids: Ids, logits: Logits) -> tuple[Ids, Logits]:
        """The candidates that remain, with their penalised logits."""
        if len(ids) > len(self._candidates):
            self._reserve(len(ids))
        array, candidates = self._array, self._candidates[: len(ids)]
        candidates["id"], candidates["logit"] = ids, logits
        array.size, array.sorted = len(ids), False
        self._apply(self._chain, array)
        kept = candidates[: array.size]
        return kept["id"].astype(np.intp), kept["logit"].copy()

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._chain, token)

    def _reserve(self, count: int) -> None:
        self._candidates = np.zeros(count, _CANDIDATE)
        data = ctypes.cast(self._candidates.ctypes.data, llama_cpp.llama_token_data_p)
        self._array = llama_cpp.llama_token_data_array(data, count, -1, False)
