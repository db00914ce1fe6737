"""The time that a token is expected to take on a typical laptop, for comparing placements.

Nothing is loaded yet, so nothing can be timed. `docs/placement.md` gives the figures' grounds.
"""

import math
from collections.abc import Sequence

from localspec.backend.ffi.layout import Device
from localspec.loading.placement.layers import ModelPlacement

# Bytes read in a second, and the share of a pass that each further row adds.
_GPU, _UNIFIED_GPU = (250e9, 0.04), (90e9, 0.06)
_OUR_KERNELS, _GGML_KERNELS = (40e9, 0.08), (40e9, 0.25)
# Seconds to start a layer's operations, and to go to the CPU and back for its experts.
_LAYER, _DETOUR, _REMOTE_DETOUR = 40e-6, 60e-6, 1e-3
# A worker may be a slow machine, and each pass goes there and back.
_ROUND_TRIP = 5e-3
# Attention reads the cache of so many tokens. Unpacking a quantised one costs what it saves.
_TEXT = 1024
_ACCEPTANCE, _LONGEST_DRAFT = 0.75, 7
# The lengths of texts are taken to spread evenly, on a logarithmic scale, from this one up.
_SHORTEST_TEXT = 256
# What a step loses where it cannot verify trees, and where the draft's cache is cut down.
_WITHOUT_TREES, _LESSER_DRAFT = 1.03, 1.01
# What it loses where the target has a GPU, and waits for the CPU to read the draft's prompt.
_SLOW_READER = 1.05


def pass_seconds(placement: ModelPlacement, most_rows: int = 1) -> list[float]:
    """For 1 to `most_rows` rows."""
    estimate, kept = placement.estimate, placement.offload.cpu_experts
    attention = 2 * _TEXT * estimate.kv_spec.values / len(estimate.blocks)
    times = [_LAYER * len(estimate.layers)] * most_rows
    for device, span in placement.offload.spans(estimate).items():
        blocks = range(len(estimate.blocks))[span]
        dense = sum((*estimate.blocks, estimate.output)[span]) - sum(estimate.experts[span])
        if device:
            experts = sum(estimate.experts[max(kept, span.start) : span.stop])
            detours = len(blocks[: max(0, kept - span.start)])
            waiting = detours * (_REMOTE_DETOUR if device.remote else _DETOUR)
            waiting += _ROUND_TRIP * device.remote
        else:
            experts, waiting = sum(estimate.experts[: max(kept, span.stop)]), 0
        bandwidth, a_row = _rates(device, estimate.kernel_share)
        for more in range(most_rows):
            # Each row chooses experts of its own.
            chosen = 1 - (1 - estimate.expert_share) ** (more + 1)
            shared = (dense + attention * len(blocks)) * (1 + a_row * more)
            routed = experts * max(chosen, estimate.expert_share * (1 + a_row * more))
            times[more] += waiting + (shared + routed) / bandwidth
    return times


def token_seconds(
    target: ModelPlacement, drafts: Sequence[ModelPlacement], longest_text: int
) -> float:
    """With the best length of draft, which may be none."""
    cache, passes = target.estimate.cache, pass_seconds(target, _LONGEST_DRAFT + 1)
    seconds = passes[0]
    if head := target.estimate.head:
        device = target.offload.shares[-1][0] if target.offload.shares else None
        reads = sum(head.blocks) + (head.output if head.embeddings else target.estimate.output)
        seconds = _drafted(passes, reads / _rates(device, head.kernel_share)[0])
    if drafts:
        drafted = _drafted(passes, sum(pass_seconds(draft)[0] for draft in drafts))
        own = drafts[0].estimate.cache
        seconds += (drafted - seconds) * _share_within(own.size, longest_text)
        seconds *= _LESSER_DRAFT ** ((own.size < cache.size) + (own.kv_type == "q8_0"))
        seconds *= _SLOW_READER if target.is_off_cpu and not drafts[0].offload.layers else 1
    return seconds * (_WITHOUT_TREES if cache.windowed else 1)


def _drafted(passes: Sequence[float], guess: float) -> float:
    return min(
        (verify + length * guess) * (1 - _ACCEPTANCE) / (1 - _ACCEPTANCE ** (length + 1))
        for length, verify in enumerate(passes)
    )


def _share_within(size: int, longest: int) -> float:
    """A draft rests once the text has outgrown its context."""
    if size >= longest or size <= _SHORTEST_TEXT:
        return float(size >= longest)
    return math.log(size / _SHORTEST_TEXT) / math.log(longest / _SHORTEST_TEXT)


def _rates(device: Device | None, kernel_share: float) -> tuple[float, float]:
    if device:
        return _UNIFIED_GPU if device.unified or device.remote else _GPU
    return _OUR_KERNELS if kernel_share > 0.5 else _GGML_KERNELS
