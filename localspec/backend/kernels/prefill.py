"""Decides when the GPU also prefills the CPU's layers of a partly offloaded model."""

import math
import os
from dataclasses import dataclass

from localspec.backend.ffi.layout import Device, Offload
from localspec.backend.interface import MAX_OUTPUTS

# A batch copies all the CPU's weights to the GPU. That is estimated to take as long as this
# many tokens do on our kernels, or in a mixture of experts this many for each expert.
_MIN_TOKENS, _MIN_TOKENS_PER_EXPERT = 96, 32


@dataclass(frozen=True)
class GpuPrefill:
    """A rule by which our kernels leave batches of at least `min_tokens` to this GPU."""

    gpu: Device
    min_tokens: int
    recurrent: bool

    @classmethod
    def of(
        cls, offload: Offload, whole_layers_on_cpu: bool, expert_share: float, recurrent: bool
    ) -> "GpuPrefill | None":
        """The rule for this offload, or None if every batch stays with the kernels."""
        devices = [device for device, _ in offload.shares]
        # ggml's scheduler would send the weights to a worker that has the layers beside them.
        if not devices or any(device.remote for device in devices):
            return None
        # Metal takes no norms from the CPU, so only the GPU's own layers can draw products to it.
        if devices[0].metal and whole_layers_on_cpu:
            return None
        min_tokens = max(_MIN_TOKENS, math.ceil(_MIN_TOKENS_PER_EXPERT / expert_share))
        if (asked := os.environ.get("GGML_OP_OFFLOAD_MIN_BATCH", "")).isdecimal():
            min_tokens = min(max(int(asked), MAX_OUTPUTS + 1), 1 << 30)
        return cls(devices[0], min_tokens, recurrent)
