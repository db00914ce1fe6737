"""A model's weights, loaded onto their devices."""

import ctypes
import os
from pathlib import Path

import llama_cpp

from localspec.backend import native
from localspec.errors import LoadError
from localspec.placement import Offload


class Weights:
    def __init__(self, path: Path, offload: Offload, sizes_only: bool = False) -> None:
        """With `sizes_only` nothing is read or allocated, and llama.cpp logs what would be."""
        native.start()
        params = llama_cpp.llama_model_default_params()
        handles = [device.handle for device, _ in offload.shares]
        # llama.cpp keeps pointers to both arrays.
        self._devices = (ctypes.c_void_p * (len(handles) + 1))(*handles)
        self._split = (ctypes.c_float * llama_cpp.llama_max_devices())(
            *(layers for _, layers in offload.shares)
        )
        params.devices = ctypes.addressof(self._devices)
        params.tensor_split = self._split
        params.n_gpu_layers = offload.layers
        if sizes_only:
            params.no_alloc = True
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        with native.logged() as log:
            handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not handle:
            raise LoadError(
                f"llama.cpp cannot load {path}: {native.complaint(log)}. "
                "Try another copy of the model, or fewer gpu_layers."
            )
        self.handle = handle
        self.path = path
        self.offloaded = offload.layers > 0
        self.vocabulary = llama_cpp.llama_model_get_vocab(handle)
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(self.vocabulary)
        self.window = llama_cpp.llama_model_n_swa(handle)
        self.recurrent = llama_cpp.llama_model_is_recurrent(
            handle
        ) or llama_cpp.llama_model_is_hybrid(handle)
        template = llama_cpp.llama_model_chat_template(handle, None)
        self.chat_template = template.decode(errors="replace") if template else None
        if llama_cpp.llama_model_has_encoder(handle) or llama_cpp.llama_model_is_diffusion(handle):
            self.close()
            raise LoadError(f"{path} does not write token by token. Choose a decoder-only model.")

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)
