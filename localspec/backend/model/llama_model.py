"""Loads a model's weights onto their devices."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from pathlib import Path

from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.ffi.layout import EXPERTS, Offload
from localspec.backend.kernels import Kernels
from localspec.backend.kernels.prefill import GpuPrefill
from localspec.backend.model import preflight
from localspec.backend.model.adapters import Adapters
from localspec.backend.model.file_watch import ModelFileWatch
from localspec.backend.rpc import client
from localspec.errors import DecodeError, LoadError
from localspec.interrupt import Interrupt, Interrupted
from localspec_registry.metadata import modelfile

# The status of `llama_decode` when the abort callback has stopped it.
_ABORTED = 2


class _BufferOverride(ctypes.Structure):
    """The layout of `llama_model_tensor_buft_override`."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _overrides(cpu_experts: int) -> ctypes.Array[_BufferOverride]:
    """Keeps the experts of the first layers on the CPU.

    Given the CPU's buffer type, llama.cpp tries all of the CPU's buffer types, our kernels' first.
    """
    layers = "|".join(map(str, range(cpu_experts)))
    cpu = native.call("ggml_backend_cpu_buffer_type")
    pattern = rf"^blk\.({layers})\.{EXPERTS}".encode()
    return (_BufferOverride * 2)(_BufferOverride(pattern, cpu))


class LlamaModel:
    """A `llama_model`: the weights of one GGUF file, loaded onto their devices.

    `kernel_share` is the share of the CPU's matrices that `kernels` has taken, by bytes.
    `expert_share` is the share of the experts that a token uses. `needs_new_contexts` is set once a
    failed pass has spoilt a context, as any failure of a GPU does.
    """

    def __init__(
        self,
        path: Path,
        offload: Offload,
        kernels: Kernels | None,
        threads: int,
        interrupt: Interrupt,
        sizes_only: bool = False,
        mtp: bool = False,
        advance: Callable[[float], object] = lambda share: None,
    ) -> None:
        """With `sizes_only` nothing is read or allocated, and llama.cpp logs what would be.

        `mtp` loads the file's MTP layer too. `advance` gets the share that has been read, and must
        not raise.
        """
        native.start()
        # A head cannot run alone, so it is test-loaded with its target.
        is_head = modelfile.describe(path).unfit == modelfile.HEAD
        if not is_head:
            preflight.check_loadable(path, threads, interrupt, computes=not sizes_only)
        params = llama_cpp.llama_model_default_params()
        params.load_mtp = mtp
        self.file = ModelFileWatch(path)
        self.connections = connections = client.RpcConnections(
            device for device, _ in offload.shares
        )
        handles = connections.handles
        # llama.cpp keeps pointers to these arrays.
        self._overrides = _overrides(offload.cpu_experts)
        self._devices = (ctypes.c_void_p * (len(handles) + 1))(*handles)
        self._split = (ctypes.c_float * llama_cpp.llama_max_devices())(
            *(layers for _, layers in offload.shares)
        )
        params.devices = ctypes.addressof(self._devices)
        if offload.cpu_experts:
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)
        params.tensor_split = self._split
        params.n_gpu_layers = offload.layers

        def should_continue(share: float, _: object) -> bool:
            advance(share)
            return not (interrupt.is_set() or connections.loss)

        callback = llama_cpp.llama_progress_callback(should_continue)
        params.progress_callback = callback
        if sizes_only:
            params.no_alloc = True
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        elif kernels:
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_MMAP
        loading = kernels.loading_model(threads) if kernels else contextlib.nullcontext()
        with native.logged() as log, loading as counted:
            handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not handle:
            loss = connections.loss
            connections.close()
            self.file.close()
            if interrupt.is_set():
                raise Interrupted
            raise loss or LoadError(
                f"llama.cpp cannot load {path}: {native.last_error(log)}. "
                "Try another copy of the model, or fewer gpu_layers."
            )
        self.handle = handle
        self.path = path
        self.adapters = Adapters()
        self.kernels = kernels
        self.needs_new_contexts = False
        self.kernel_share: float = counted.taken / max(1, counted.offered) if counted else 0.0
        self.offloaded = offload.layers > 0
        self.attends_on_cpu: bool = offload.layers <= llama_cpp.llama_model_n_layer(handle)
        self.architecture = self.metadata("general.architecture")
        used, count = (
            int(self.metadata(f"{self.architecture}.expert_{key}") or 0)
            for key in ("used_count", "count")
        )
        self.expert_share = used / count if 0 < used < count else 1.0
        self.is_mixture = self.expert_share < 1
        self.vocabulary = llama_cpp.llama_model_get_vocab(handle)
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(self.vocabulary)
        self.window = llama_cpp.llama_model_n_swa(handle)
        self.recurrent = llama_cpp.llama_model_is_recurrent(
            handle
        ) or llama_cpp.llama_model_is_hybrid(handle)
        self.gpu_prefill = GpuPrefill.of(
            offload, self.attends_on_cpu, self.expert_share, self.recurrent
        )
        template = llama_cpp.llama_model_chat_template(handle, None)
        self.chat_template = template.decode(errors="replace") if template else None
        encodes = llama_cpp.llama_model_has_encoder(handle) and not is_head
        if encodes or llama_cpp.llama_model_is_diffusion(handle):
            self.close()
            raise LoadError(f"{path} does not write token by token. Choose a decoder-only model.")

    def require_completed(self, status: int, log: list[str]) -> None:
        """Raises if a pass lost its worker, failed on the GPU, or was aborted.

        `log` is that of the pass and of the wait for it. The caller words any other `status`.
        """
        self.connections.require_alive()
        if log and native.gpu_has_failed(log):
            self.needs_new_contexts = True
            raise DecodeError(
                f"The GPU failed in a pass of {self.path.name}: {native.last_error(log)}. "
                "If memory is short, close other programs. Then try again."
            )
        if status == _ABORTED:
            raise Interrupted

    def head_sizes(self) -> list[int]:
        """The sizes of an attention head's key and value, which are 0 without attention."""
        heads = llama_cpp.llama_model_n_head(self.handle)
        usual = llama_cpp.llama_model_n_embd(self.handle) // heads if heads else 0
        prefix = f"{self.architecture}.attention"
        return [int(self.metadata(f"{prefix}.{p}_length") or usual) for p in ("key", "value")]

    def metadata(self, key: str) -> str:
        text = ctypes.create_string_buffer(128)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), text, len(text))
        return text.value.decode(errors="replace")

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)
        self.connections.close()
        self.file.close()
