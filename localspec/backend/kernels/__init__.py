"""Registers our CPU kernels as a ggml device. `docs/kernels.md` explains the C++."""

import contextlib
import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from localspec.backend.kernels import library
from localspec.backend.kernels.draft_vocab import DraftVocab
from localspec.backend.kernels.prefill import GpuPrefill
from localspec.errors import LoadError

# As in `csrc/cpu/compute/interface.h`.
_HEAD_MULTIPLE = 64
_TITLES = {
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512_vnni": "AVX-512 VNNI",
    "neon_dot": "NEON with dot product",
}
_starting = threading.Lock()


class DeviceParams(ctypes.Structure):
    """The layout of `DeviceParams` in `csrc/ggml_backend/params.h`."""

    _fields_ = (
        ("loading", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("pool", ctypes.c_void_p),
        ("draft_vocab", ctypes.c_void_p),
        ("vocabulary_size", ctypes.c_int64),
        ("fills_cache", ctypes.c_void_p),
        ("offered", ctypes.c_int64),
        ("taken", ctypes.c_int64),
        ("hybrid", ctypes.c_void_p),
        ("prefill_gpu", ctypes.c_void_p),
        ("prefill_min_tokens", ctypes.c_int64),
        ("prefill_recurrent", ctypes.c_bool),
    )


@dataclass(frozen=True)
class Kernels:
    """The registered CPU kernels.

    `name` is the instruction set's title, and `build` changes whenever the library does.
    """

    name: str
    build: str
    library: ctypes.CDLL

    def loading_model(self, threads: int) -> contextlib.AbstractContextManager[DeviceParams]:
        """Within this, a model that this thread loads by `mmap` has its matrices packed."""
        return self._with_params(DeviceParams(loading=True, threads=threads))

    def creating_context(
        self,
        pool: int,
        draft_vocab: DraftVocab | None,
        prefill: GpuPrefill | None = None,
        hybrid: int | None = None,
    ) -> contextlib.AbstractContextManager[DeviceParams]:
        """Within this, a context that this thread makes runs on the kernels.

        The thread pool, the draft vocabulary and any `Hybrid` must live as long as the context.
        """
        params = DeviceParams(pool=pool, hybrid=hybrid)
        if draft_vocab:
            params.draft_vocab = draft_vocab.bands.ctypes.data
            params.vocabulary_size = draft_vocab.vocabulary_size
            params.fills_cache = draft_vocab.fills_cache.ctypes.data
        if prefill:
            params.prefill_gpu = prefill.gpu.handle
            params.prefill_min_tokens = prefill.min_tokens
            params.prefill_recurrent = prefill.recurrent
        return self._with_params(params)

    @contextlib.contextmanager
    def _with_params(self, params: DeviceParams) -> Iterator[DeviceParams]:
        try:
            self.library.localspec_set_params(ctypes.byref(params))
            yield params
        finally:
            self.library.localspec_set_params(None)


def supports_attention(head_sizes: Sequence[int], kv_type: str) -> bool:
    """Whether the kernels compute attention for such heads."""
    fitting = all(size and size % _HEAD_MULTIPLE == 0 for size in head_sizes)
    return fitting and kv_type in ("f16", "q8_0")


def start() -> Kernels | None:
    """Registers the device, the first time. None if the processor has none of our instructions."""
    with _starting:
        return _start()


@functools.cache
def _start() -> Kernels | None:
    loaded = library.load()
    usable, asked = usable_isas(loaded), os.environ.get("LOCALSPEC_INSTRUCTION_SET")
    if not usable:
        return None
    if asked and asked not in usable:
        raise LoadError(f"LOCALSPEC_INSTRUCTION_SET is {asked}. Choose from: {', '.join(usable)}.")
    name = asked or usable[0]
    loaded.localspec_register(ctypes.c_size_t(usable.index(name)))
    return Kernels(_TITLES[name], f"{name} {library.built().sources}", loaded)


def usable_isas(loaded: ctypes.CDLL) -> list[str]:
    """The instruction sets that this processor supports, the fastest first."""
    name = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_size_t)(("localspec_isa_name", loaded))
    return [each.decode() for each in itertools.takewhile(bool, map(name, itertools.count()))]
