"""Fits one model's layers into the free memory of the devices, and counts the bytes on each."""

import bisect
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from localspec.backend.ffi.layout import Device, KVCacheSpec, MemoryEstimate, Offload
from localspec.options import Layers

FreeMemory = Mapping[Device, int]


@dataclass(frozen=True)
class ModelPlacement:
    """One model's memory estimate, for its chosen KV cache, and the devices of its layers."""

    estimate: MemoryEstimate
    offload: Offload = dataclasses.field(default_factory=Offload)

    @property
    def is_off_cpu(self) -> bool:
        offload = self.offload
        return offload.layers == len(self.estimate.layers) and not offload.cpu_experts

    def memory(self) -> dict[Device | None, int]:
        """The bytes on each device, and under None those that are left to the CPU."""
        estimate, offload = self.estimate, self.offload
        sizes, spans = _sizes(estimate, offload.cpu_experts), offload.spans(estimate)
        memory = {device: sum(sizes[span]) + estimate.compute for device, span in spans.items()}
        memory[None] = estimate.total - sum(sizes[spans[None].stop :])
        if offload.shares:
            # Only unified memory can share the embeddings with the output layer.
            copied = 0 if offload.shares[-1][0].unified else estimate.tied
            memory[None] += copied - estimate.compute
        local = [device for device, _ in offload.shares if not device.remote]
        if local and not self.is_off_cpu:
            memory[local[0]] += estimate.copied_for_prefill(spans[None].stop > 0)
        return memory

    def weights(self) -> dict[Device | None, int]:
        """As `memory`, but without the KV cache and the compute buffers."""
        bare = dataclasses.replace(self.estimate, kv_spec=KVCacheSpec(0, 0), largest_matrix=0)
        return ModelPlacement(bare, self.offload).memory()


def fit(
    estimate: MemoryEstimate, free_memory: FreeMemory, layers: Layers, cpu_experts: Layers
) -> list[ModelPlacement]:
    """The ways to fill the devices: with whole layers, and with experts left on the CPU."""
    count = len(estimate.blocks) if any(estimate.experts) else 0
    wanted = _count(layers, len(estimate.layers))

    def all_fit(on_cpu: int) -> bool:
        return sum(_fill(estimate, free_memory, wanted, on_cpu).values()) == wanted

    if cpu_experts == "auto":
        choices = sorted({0, bisect.bisect_left(range(count), True, key=all_fit)})
    else:
        choices = [_count(cpu_experts, count)]
    placements = []
    for on_cpu in choices:
        counts = _fill(estimate, free_memory, wanted, on_cpu)
        whole = sum(counts.values()) == wanted
        # An explicit number of layers is obeyed even if it does not fit. A worker is always used.
        idle_worker = any(device.remote and not number for device, number in counts.items())
        if (whole and idle_worker) or (not whole and layers != "auto"):
            counts = _spread(wanted, free_memory)
        shares = tuple((device, number) for device, number in counts.items() if number)
        splits_layers = shares and on_cpu > len(estimate.layers) - sum(counts.values())
        placements.append(ModelPlacement(estimate, Offload(shares, on_cpu if splits_layers else 0)))
    return placements


def _count(asked: Layers, most: int) -> int:
    return min(asked, most) if isinstance(asked, int) and asked >= 0 else most


def _sizes(estimate: MemoryEstimate, cpu_experts: int) -> list[int]:
    sizes = list(estimate.layers)
    for index in range(cpu_experts):
        sizes[index] -= estimate.experts[index]
    return sizes


def _fill(
    estimate: MemoryEstimate, free_memory: FreeMemory, wanted: int, cpu_experts: int
) -> dict[Device, int]:
    """The layers for each device. If some stay on the CPU, each GPU keeps room to prefill them."""

    def keeping(copied: int) -> dict[Device, int]:
        left = {
            device: free - (0 if device.remote else copied) for device, free in free_memory.items()
        }
        return _fill_devices(estimate, left, wanted, cpu_experts)

    counts = keeping(estimate.copied_for_prefill(False) if cpu_experts else 0)
    if sum(counts.values()) == len(estimate.layers):
        return counts
    return keeping(estimate.copied_for_prefill(True))


def _fill_devices(
    estimate: MemoryEstimate, free_memory: FreeMemory, wanted: int, cpu_experts: int
) -> dict[Device, int]:
    """As many of the last `wanted` layers as fit, on the last device first."""
    remaining = _sizes(estimate, cpu_experts)[len(estimate.layers) - wanted :]
    counts = dict.fromkeys(free_memory, 0)
    for device in reversed(counts):
        free = free_memory[device] - estimate.compute
        while remaining and remaining[-1] <= free:
            free -= remaining.pop()
            counts[device] += 1
    return counts


def _spread(layers: int, free_memory: FreeMemory) -> dict[Device, int]:
    """Divides the layers among the devices in proportion to their free memory."""
    counts = {}
    total = sum(max(free, 1) for free in free_memory.values())
    for device, free in free_memory.items():
        counts[device] = round(layers * max(free, 1) / total)
        layers, total = layers - counts[device], total - max(free, 1)
    return counts
