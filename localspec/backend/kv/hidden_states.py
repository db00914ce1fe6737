"""The hidden states that a context gives out for each token of its last pass."""

from collections.abc import Sequence
from ctypes import c_uint32, c_void_p
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.ffi.native import bind_holding_gil, floats

States = NDArray[np.float32]
FINAL_STATE = -1


class HiddenStateReader:
    """Reads the inputs of `layers`, joined. No layers, or `FINAL_STATE`, mean the final state.

    If `masked`, only tokens with logits have a state, which spares the others part of a layer.
    """

    def __init__(self, context: Any, layers: Sequence[int] = (), masked: bool = False) -> None:
        model = llama_cpp.llama_get_model(context)
        self.masked, self._parts = masked, []
        for layer in layers or [FINAL_STATE]:
            if layer == FINAL_STATE:
                llama_cpp.llama_set_embeddings_nextn(context, True, masked)
                final = partial(
                    bind_holding_gil("llama_get_embeddings_nextn", c_void_p, c_void_p), context
                )
                self._parts.append((final, llama_cpp.llama_model_n_embd_out(model)))
            else:
                llama_cpp.llama_set_embeddings_layer_inp(context, layer, True)
                get = bind_holding_gil(
                    "llama_get_embeddings_layer_inp", c_void_p, c_void_p, c_uint32
                )
                self._parts.append(
                    (partial(get, context, layer), llama_cpp.llama_model_n_embd(model))
                )
        self.width: int = sum(width for _, width in self._parts)

    def read(self, rows: int, outputs: int) -> States:
        """A copy of the states of a pass, which had so many tokens and so many with logits."""
        if not (count := outputs if self.masked else rows):
            return np.empty((0, self.width), np.float32)
        parts = [floats(get(), count, width) for get, width in self._parts]
        return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0].copy()
