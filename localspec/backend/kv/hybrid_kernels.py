"""The handle through which a context's recurrent layers run on our kernels."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from localspec.backend.step.functions import functions, int32s

# Their attention depends on a token's position only through RoPE and the mask.
ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next")


class HybridKernels:
    """A `Hybrid` of `csrc/ggml_backend/hybrid.h`. Close it after its context."""

    def __init__(self) -> None:
        self.address: int = functions().hybrid_new()
        self._seq_ids: list[int] = []

    def start(self) -> bool:
        """Says whether the new context's graphs are the expected ones. If not, it must not run."""
        return bool(functions().hybrid_start(self.address))

    @contextlib.contextmanager
    def verifying(self, trees: dict[int, Sequence[int]]) -> Iterator[None]:
        """Within this, a pass's chains are trees. `trees` has each sequence's parents, in order."""
        [size] = set(map(len, trees.values()))
        self._seq_ids = list(trees)
        parents = int32s(itertools.chain(*trees.values()))
        functions().hybrid_begin_trees(self.address, parents, len(trees), size)
        try:
            yield
        finally:
            functions().hybrid_end_trees(self.address)

    def keep(self, seq_id: int, path: Sequence[int]) -> None:
        """Accepts these tokens of the sequence's tree, which must have been in the last pass."""
        tree = self._seq_ids.index(seq_id)
        kept = functions().hybrid_keep(self.address, tree, int32s(path), len(path))
        assert kept, "Another pass has run since that of the tree."

    def flush(self) -> None:
        """Must come before llama.cpp reads or writes a state, other than in a pass."""
        functions().hybrid_flush(self.address)

    def close(self) -> None:
        functions().hybrid_free(self.address)
