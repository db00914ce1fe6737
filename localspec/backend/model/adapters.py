"""LoRA adapters, which every context of their model applies."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.model.file_watch import ModelFileWatch
from localspec.errors import LoadError


class Adapters:
    """A model's LoRA adapters, which llama.cpp frees with the model.

    `identity` distinguishes their files from any others.
    """

    def __init__(self) -> None:
        self.identity: list[str] = []
        self._handles: list[Any] = []

    def load(self, model: Any, name: str, paths: Sequence[Path]) -> None:
        """Must come before any context is made, as llama.cpp sizes its graphs by the adapters."""
        for path in paths:
            (file := ModelFileWatch(path)).close()
            with native.logged() as log:
                handle = llama_cpp.llama_adapter_lora_init(model, os.fsencode(path))
            if not handle:
                raise LoadError(
                    f"The adapter {path} does not fit {name}: {native.last_error(log)}. "
                    "Load it with the model that it was trained on."
                )
            if llama_cpp.llama_adapter_get_alora_n_invocation_tokens(handle):
                raise LoadError(f"{path} applies only after certain tokens. Choose a plain LoRA.")
            self._handles.append(handle)
            self.identity.append(file.identity)

    def apply(self, context: Any) -> None:
        if count := len(self._handles):
            handles = (llama_cpp.llama_adapter_lora_p_ctypes * count)(*self._handles)
            scales = (ctypes.c_float * count)(*[1.0] * count)
            llama_cpp.llama_set_adapters_lora(context, handles, count, scales)
