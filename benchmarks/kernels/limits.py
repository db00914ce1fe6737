"""The roofline's two limits are this machine's memory bandwidth and its rate of multiply-adds."""

import ctypes
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from localspec.backend import kernels as device
from localspec.loading import hardware
from scripts import kernels, toolchain

# Threads take the work in pieces, so that the slowest does not set the pace. A piece's size is no
# power of two, or its streams would meet in the same banks of memory.
_PIECES, _PIECE_BYTES, _ROUNDS, _PATTERNS = 64, 512 * 65_599, 200_000, 4


class Limits:
    """Limits compiles `limits.cpp`, and times it with the kernels' instructions and threads."""

    def __init__(self) -> None:
        if not (started := device.start()):
            sys.exit("localspec has no kernels for this processor.")
        name = started.build.split()[0]
        isa_flags = next(sets[name] for sets in kernels.ISAS.values() if name in sets)
        flags = f"-DISA_{name}", *isa_flags, "-fvisibility=default"
        unit = kernels.unit([Path(__file__).with_suffix(".cpp")], *flags)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "limits.so")
            toolchain.find().link_library([unit], [], path)
            self._library = ctypes.CDLL(str(path))
        self._library.multiply_add.restype = ctypes.c_int64
        # NumPy asks for huge pages for a large array, as the kernels do for the weights.
        self._memory = np.ones(_PIECES * _PIECE_BYTES + 64, np.uint8)
        self._address = (self._memory.ctypes.data + 63) // 64 * 64
        self._threads = hardware.default_threads()

    def bandwidth(self, pattern: int) -> float:
        """Returns the bytes that are read in a second, with one of the access patterns."""

        def read(piece: int) -> int:
            start = ctypes.c_void_p(self._address + piece * _PIECE_BYTES)
            self._library.read_memory(start, ctypes.c_size_t(_PIECE_BYTES), pattern)
            return _PIECE_BYTES

        return self._rate(read)

    def best_pattern(self) -> int:
        return max(range(_PATTERNS), key=lambda each: max(self.bandwidth(each) for _ in range(3)))

    def multiply_rate(self, integers: bool) -> float:
        """Returns the multiply-adds that are done in a second."""
        arguments = ctypes.c_int64(_ROUNDS), integers, bytes(32)
        return self._rate(lambda _: self._library.multiply_add(*arguments))

    def _rate(self, work: Callable[[int], int]) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            began = time.perf_counter()
            done = sum(pool.map(work, range(_PIECES)))
            return done / (time.perf_counter() - began)
