"""An index of the n-grams in a list of tokens."""

import weakref
from collections.abc import Sequence
from ctypes import c_int32

from localspec.backend.step.functions import functions, int32s

# As in `csrc/step/ngram.cpp`, a match is measured up to this length.
MAX_MATCH = 24
_MAX_CONTINUATIONS = 3


class NgramIndex:
    """An index of `length` tokens, which takes constant time for each."""

    def __init__(self) -> None:
        self.length, self._native = 0, functions()
        self._handle = self._native.ngram_new()
        self._found = ((c_int32 * 4) * _MAX_CONTINUATIONS)()
        # At exit another thread may still be using it, and the memory goes with the process.
        weakref.finalize(self, self._native.ngram_free, self._handle).atexit = False

    def extend(self, tokens: Sequence[int]) -> None:
        self._native.ngram_extend(self._handle, int32s(tokens), len(tokens))
        self.length += len(tokens)

    def continuations(self, suffix: Sequence[int]) -> list[list[int]]:
        """The tokens that have followed the end of `suffix`, with the longest match first.

        Each comes with the length of its longest match, the number of recent occurrences that it
        followed, and the number of those occurrences in all.
        """
        count = self._native.ngram_find(
            self._handle, int32s(suffix), len(suffix), self._found, _MAX_CONTINUATIONS
        )
        return [each[:] for each in self._found[:count]] if count else []
