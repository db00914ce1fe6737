"""The ways in which a recurrent target undoes the draft tokens that were wrong."""

import enum

# Those of `llm_arch_supports_rs_rollback`.
WITH_SNAPSHOTS = frozenset(
    {
        *("qwen35", "qwen35moe", "qwen4exp", "clover_moe", "glm5-next", "bailingmoe3"),
        *("nemotron_h", "nemotron_h_moe", "lfm2", "lfm2moe", "lfm3", "kimi-k3", "kimi-k31"),
        *("deepseek4", "deepseek41", "inkling2", "inkling2_loop"),
    }
)


class Rollback(enum.Enum):
    REPLAY = enum.auto()
    """Our kernels verify a tree without changing the state, and replay its accepted path."""
    SNAPSHOTS = enum.auto()
    """llama.cpp keeps a state for each token of a chain."""
    RECOMPUTE = enum.auto()
    """The state from before the pass is kept, and the accepted tokens are run again."""


# The sequence ids that each way needs beside the requests'.
SPARE_IDS = {Rollback.REPLAY: 2, Rollback.RECOMPUTE: 1}
