"""The ways in which a recurrent target undoes the draft tokens that were wrong."""

import enum


class Rollback(enum.Enum):
    REPLAY = enum.auto()
    """Our kernels verify a tree without changing the state, and replay its accepted path."""
    SNAPSHOTS = enum.auto()
    """llama.cpp keeps a state for each token of a chain."""
    RECOMPUTE = enum.auto()
    """The state from before the pass is kept, and the accepted tokens are run again."""


# The sequence ids that each way needs beside the requests'.
SPARE_IDS = {Rollback.REPLAY: 2, Rollback.RECOMPUTE: 1}
