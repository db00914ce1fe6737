"""Estimates the time of a token on a typical laptop, in order to compare placements.

Nothing is loaded yet, so nothing can be timed. `docs/placement.md` explains the figures.
"""

import math
from collections.abc import Sequence

from localspec.backend.ffi.layout import Device
from localspec.loading.placement.layers import ModelPlacement

# Memory bandwidth in bytes a second, and the share of a forward pass that each further token adds.
GPU_BANDWIDTH, UNIFIED_BANDWIDTH, CPU_BANDWIDTH = 250e9, 90e9, 40e9
_GPU, _UNIFIED_GPU = (GPU_BANDWIDTH, 0.04), (UNIFIED_BANDWIDTH, 0.06)
_OUR_KERNELS, _GGML_KERNELS = (CPU_BANDWIDTH, 0.08), (CPU_BANDWIDTH, 0.25)
# The bytes of weights that one core multiplies in a second.
_CORE_BANDWIDTH = 12e9
_USUAL_THREADS = 4
# The bytes of grid formats that four cores unpack in a second, which they do once in a pass.
_GRID_BANDWIDTH = 16e9
# Seconds to launch a layer's operations, and to go to the CPU and back for its experts.
LAYER_SECONDS, _DETOUR, _REMOTE_DETOUR = 40e-6, 60e-6, 1e-3
# A worker may be a slow machine, and each forward pass goes there and back.
_ROUND_TRIP = 5e-3
# Attention reads so many tokens of the KV cache. Dequantising a q8_0 cache costs what it saves.
_KV_TOKENS = 1024
_ACCEPTANCE, _LONGEST_DRAFT = 0.75, 7
# Sequence lengths are assumed to be log-uniform, from this one up.
_SHORTEST_SEQUENCE = 256
# The slowdown where trees cannot be verified, and where the draft's KV cache is short or q8_0.
_WITHOUT_TREES, _SMALLER_DRAFT_CACHE = 1.03, 1.01
# The slowdown where a target on the GPU waits for its draft to prefill on the CPU.
_CPU_DRAFT_PREFILL = 1.05


def cpu_bandwidth(threads: int) -> float:
    return min(CPU_BANDWIDTH, _CORE_BANDWIDTH * threads)


def pass_seconds(
    placement: ModelPlacement, max_tokens: int = 1, threads: int = _USUAL_THREADS
) -> list[float]:
    """The times of forward passes of 1 to `max_tokens` tokens."""
    estimate, cpu_experts = placement.estimate, placement.offload.cpu_experts
    attention = 2 * _KV_TOKENS * estimate.kv_spec.values / len(estimate.blocks)
    times = [LAYER_SECONDS * len(estimate.layers)] * max_tokens
    for device, span in placement.offload.spans(estimate).items():
        blocks = range(len(estimate.blocks))[span]
        dense = sum((*estimate.blocks, estimate.output)[span]) - sum(estimate.experts[span])
        if device:
            experts = sum(estimate.experts[max(cpu_experts, span.start) : span.stop])
            detours = len(blocks[: max(0, cpu_experts - span.start)])
            waiting = detours * (_REMOTE_DETOUR if device.remote else _DETOUR)
            waiting += _ROUND_TRIP if device.remote else 0
        else:
            experts, waiting = sum(estimate.experts[: max(cpu_experts, span.stop)]), 0
        bandwidth, per_token = _rates(device, estimate.kernel_share)
        bandwidth = bandwidth if device else cpu_bandwidth(threads)
        grid_bandwidth = _GRID_BANDWIDTH * min(1, threads / _USUAL_THREADS)
        unpacking = 0 if device else estimate.grid_share * (1 / grid_bandwidth - 1 / bandwidth)
        for extra in range(max_tokens):
            # Each token is routed to its own experts.
            chosen = 1 - (1 - estimate.expert_share) ** (extra + 1)
            shared = (dense + attention * len(blocks)) * (1 + per_token * extra)
            routed = experts * max(chosen, estimate.expert_share * (1 + per_token * extra))
            times[extra] += waiting + (shared + routed) / bandwidth
            times[extra] += unpacking * (dense + experts * chosen)
    return times


def token_seconds(
    target: ModelPlacement, drafts: Sequence[ModelPlacement], max_length: int
) -> float:
    """The time of a generated token with the best draft length, which may be zero."""
    cache, passes = target.estimate.cache, pass_seconds(target, _LONGEST_DRAFT + 1)
    seconds = passes[0]
    if head := target.estimate.head:
        device = target.offload.shares[-1][0] if target.offload.shares else None
        reads = sum(head.blocks) + (head.output if head.embeddings else target.estimate.output)
        seconds = _drafted(passes, reads / _rates(device, head.kernel_share)[0])
    if drafts:
        drafted = _drafted(passes, sum(pass_seconds(draft)[0] for draft in drafts))
        own = drafts[0].estimate.cache
        seconds += (drafted - seconds) * _share_within(own.size, max_length)
        seconds *= _SMALLER_DRAFT_CACHE if own.size < cache.size else 1
        seconds *= _SMALLER_DRAFT_CACHE if own.kv_type == "q8_0" else 1
        seconds *= _CPU_DRAFT_PREFILL if target.is_off_cpu and not drafts[0].offload.layers else 1
    return seconds * (_WITHOUT_TREES if cache.windowed else 1)


def is_slower(placement: ModelPlacement, other: ModelPlacement) -> bool:
    """Whether a one-token forward pass takes longer than the other's, beyond rounding."""
    return pass_seconds(placement)[0] > pass_seconds(other)[0] + 1e-9


def _drafted(passes: Sequence[float], draft_seconds: float) -> float:
    """The time of a token under speculation, by the expected accepted length of a chain."""
    return min(
        (verify + length * draft_seconds) * (1 - _ACCEPTANCE) / (1 - _ACCEPTANCE ** (length + 1))
        for length, verify in enumerate(passes)
    )


def _share_within(size: int, longest: int) -> float:
    """The share of sequences that fit a draft's context of `size`. It drafts only for those."""
    if size >= longest or size <= _SHORTEST_SEQUENCE:
        return float(size >= longest)
    return math.log(size / _SHORTEST_SEQUENCE) / math.log(longest / _SHORTEST_SEQUENCE)


def _rates(device: Device | None, kernel_share: float) -> tuple[float, float]:
    if device:
        return _UNIFIED_GPU if device.unified or device.remote else _GPU
    return _OUR_KERNELS if kernel_share > 0.5 else _GGML_KERNELS
