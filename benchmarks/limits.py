"""How fast this machine reads memory and multiplies, with the kernels' instructions and threads."""

import ctypes
import mmap
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from localspec.backend import kernels as device
from localspec.loading import hardware
from scripts import kernels, toolchain

# Threads take the work in pieces, so that the slowest does not set the pace. A piece's size is no
# power of two, or its streams would meet in the same banks of memory.
_PIECES, _PIECE_BYTES, _ROUNDS, _WAYS = 64, 512 * 65_599, 200_000, 4


class Limits:
    def __init__(self) -> None:
        name = device.start().build.split()[0]
        flags = next(sets[name] for sets in kernels.ISAS.values() if name in sets)
        flags = f"-DISA_{name}", *flags, "-fvisibility=default"
        unit = kernels.unit([Path(__file__).with_suffix(".cpp")], *flags)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "limits.so")
            toolchain.find().link_library([unit], [], path)
            self._library = ctypes.CDLL(str(path))
        self._library.multiply_add.restype = ctypes.c_int64
        memory = mmap.mmap(-1, _PIECES * _PIECE_BYTES, mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(memory, np.uint8)
        self._memory[:] = 1
        self._threads = hardware.default_threads()

    def reading(self, way: int) -> float:
        """Bytes a second."""

        def read(piece: int) -> int:
            start = ctypes.c_void_p(self._memory.ctypes.data + piece * _PIECE_BYTES)
            self._library.read_memory(start, ctypes.c_size_t(_PIECE_BYTES), way)
            return _PIECE_BYTES

        return self._rate(read)

    def best_way(self) -> int:
        return max(range(_WAYS), key=lambda way: max(self.reading(way) for _ in range(3)))

    def multiplying(self, integers: bool) -> float:
        """Multiply-adds a second."""
        arguments = ctypes.c_int64(_ROUNDS), integers, bytes(32)
        return self._rate(lambda _: self._library.multiply_add(*arguments))

    def _rate(self, work) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            began = time.perf_counter()
            done = sum(pool.map(work, range(_PIECES)))
            return done / (time.perf_counter() - began)
