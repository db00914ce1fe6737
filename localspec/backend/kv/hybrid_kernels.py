"""The handle through which a context's recurrent layers run on our kernels."""

import contextlib
import ctypes
import itertools
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int32, c_void_p
from typing import Any

from localspec.backend.kernels import library
from localspec.backend.step.functions import int32s

# Their attention depends on a token's position only through RoPE and the mask.
ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next")


class HybridKernels:
    """A `Hybrid` of `csrc/ggml_backend/hybrid.h`. Close it after its context."""

    def __init__(self) -> None:
        loaded = library.load()

        def bind(name: str, *signature: Any) -> Any:
            return ctypes.PYFUNCTYPE(*signature)((f"localspec_hybrid_{name}", loaded))

        self.address: int = bind("new", c_void_p)()
        self._free, self._start = bind("free", None, c_void_p), bind("start", c_bool, c_void_p)
        self._begin = bind("begin_trees", None, c_void_p, c_char_p, c_int32, c_int32)
        self._end, self._flush = bind("end_trees", None, c_void_p), bind("flush", None, c_void_p)
        self._keep = bind("keep", c_bool, c_void_p, c_int32, c_char_p, c_int32)
        self._seq_ids: list[int] = []

    def start(self) -> bool:
        """Says whether the new context's graphs are the expected ones. If not, it must not run."""
        return bool(self._start(self.address))

    @contextlib.contextmanager
    def verifying(self, trees: dict[int, Sequence[int]]) -> Iterator[None]:
        """Within this, a pass's chains are trees. `trees` has each sequence's parents, in order."""
        [size] = set(map(len, trees.values()))
        self._seq_ids = list(trees)
        self._begin(self.address, int32s(itertools.chain(*trees.values())), len(trees), size)
        try:
            yield
        finally:
            self._end(self.address)

    def keep(self, seq_id: int, path: Sequence[int]) -> None:
        """Accepts these tokens of the sequence's tree, which must have been in the last pass."""
        kept = self._keep(self.address, self._seq_ids.index(seq_id), int32s(path), len(path))
        assert kept, "Another pass has run since that of the tree."

    def flush(self) -> None:
        """Must come before llama.cpp reads or writes a state, other than in a pass."""
        self._flush(self.address)

    def close(self) -> None:
        self._free(self.address)
