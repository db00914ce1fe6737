"""Loads our CPU kernels as a ggml device, and steers it. `docs/kernels.md` explains the C++."""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from localspec.backend import native
from localspec.backend.kernels.shortlist import Shortlist

# As in `compute/interface.h`.
_HEAD_MULTIPLE = 64
_TITLES = {
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512_vnni": "AVX-512 VNNI",
    "neon_dot": "NEON with dot product",
}
_starting = threading.Lock()


class Settings(ctypes.Structure):
    """As in `device/settings.h`."""

    _fields_ = (
        ("loading", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("pool", ctypes.c_void_p),
        ("shortlist", ctypes.c_void_p),
        ("vocabulary_size", ctypes.c_int64),
        ("offered", ctypes.c_int64),
        ("taken", ctypes.c_int64),
    )


@dataclass(frozen=True)
class Kernels:
    """`name` is the instruction set, and `build` changes whenever the library does."""

    name: str
    build: str
    library: ctypes.CDLL

    def loading(self, threads: int) -> contextlib.AbstractContextManager[Settings]:
        """Within this, a model that this thread loads by `mmap` gives us its matrices."""
        return self._steered(Settings(loading=True, threads=threads))

    def opening(
        self, pool: int, shortlist: Shortlist | None
    ) -> contextlib.AbstractContextManager[Settings]:
        """Within this, a context that this thread makes runs on the kernels.

        The pool of threads and the shortlist must live as long as the context.
        """
        settings = Settings(pool=pool)
        if shortlist:
            settings.shortlist = shortlist.bands.ctypes.data
            settings.vocabulary_size = shortlist.vocabulary_size
        return self._steered(settings)

    @contextlib.contextmanager
    def _steered(self, settings: Settings) -> Iterator[Settings]:
        try:
            self.library.localspec_steer(ctypes.byref(settings))
            yield settings
        finally:
            self.library.localspec_steer(None)


@dataclass(frozen=True)
class Absent:
    """Why the kernels cannot be used here, as a sentence."""

    reason: str


def attends(head_sizes: Sequence[int], kv_type: str) -> bool:
    """Whether the kernels compute attention for such heads."""
    fitting = all(size and size % _HEAD_MULTIPLE == 0 for size in head_sizes)
    return fitting and kv_type in ("f16", "q8_0")


def start() -> Kernels | Absent:
    """Registers the device, the first time."""
    with _starting:
        return _start()


@functools.cache
def own_library() -> ctypes.CDLL | Absent:
    """The native library, whether or not its kernels are wanted."""
    return open_library(_folder())


def _folder() -> Path:
    return Path(os.environ.get("LOCALSPEC_KERNELS_FOLDER") or Path(__file__).parent)


@functools.cache
def _start() -> Kernels | Absent:
    library = own_library()
    if isinstance(library, Absent):
        return library
    usable, asked = usable_sets(library), os.environ.get("LOCALSPEC_INSTRUCTION_SET")
    if not usable:
        return Absent("This processor has neither AVX2 nor NEON with dot product.")
    if asked and asked not in usable:
        return Absent(f"LOCALSPEC_INSTRUCTION_SET is {asked}. Choose from: {', '.join(usable)}.")
    name = asked or usable[0]
    library.localspec_register(ctypes.c_size_t(usable.index(name)))
    built = json.loads((_folder() / "build.json").read_text())
    return Kernels(_TITLES[name], f"{name} {built['sources']}", library)


def open_library(folder: Path) -> ctypes.CDLL | Absent:
    """It uses ggml's internal interface, so it must meet the very version it was built for."""
    try:
        built = json.loads((folder / "build.json").read_text())
    except (OSError, ValueError):
        return Absent("They have not been built. Install localspec again.")
    if "problem" in built:
        return Absent(f"They were not built, as {built['problem']}")
    ggml = native.ggml("ggml_version", ctypes.c_char_p)().decode()
    if (built["binding"], built["ggml"]) != (native.VERSION, ggml):
        return Absent(
            f"They are for llama-cpp-python {built['binding']} with ggml {built['ggml']}, and this "
            f"is {native.VERSION} with ggml {ggml}. Install that version."
        )
    try:
        native.share_symbols()
        return ctypes.CDLL(str(folder / "libkernels.so"))
    except OSError as error:
        return Absent(f"They do not load ({error}). Install localspec again.")


def usable_sets(library: ctypes.CDLL) -> list[str]:
    """Those that this processor runs, the fastest first."""
    name = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_size_t)(("localspec_set_name", library))
    return [each.decode() for each in itertools.takewhile(bool, map(name, itertools.count()))]
