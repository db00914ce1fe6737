"""A pruned vocabulary, which makes a draft's output layer cheaper."""

import numpy as np
from numpy.typing import ArrayLike

# As in `csrc/cpu/compute/interface.h`.
_BAND = 32
# Tokenizers give their commonest tokens the lowest ids, and those are always included.
_COMMON_SHARE, _MIN_COMMON = 0.25, 12_288


class DraftVocab:
    """The tokens whose logits a draft computes. The others get minus infinity.

    `bands` has a flag for each 32 tokens, which the kernels read at every forward pass. While
    the flag in `fills_cache` is set, a head of one layer computes no logits and no states at all.
    """

    def __init__(self, vocabulary_size: int) -> None:
        self.vocabulary_size = vocabulary_size
        self.bands = np.ones((vocabulary_size + _BAND - 1) // _BAND, np.bool_)
        self.fills_cache = np.zeros(1, np.bool_)
        self.reset()

    def reset(self) -> None:
        common = max(_MIN_COMMON, int(_COMMON_SHARE * self.vocabulary_size))
        self.bands[common // _BAND :] = False

    def add(self, tokens: ArrayLike) -> None:
        ids = np.asarray(tokens, np.intp)
        self.bands[ids[ids < self.vocabulary_size] // _BAND] = True
