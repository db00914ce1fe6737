"""When a model that lies partly on a GPU has that GPU prefill the CPU's layers too."""

import math
import os
from dataclasses import dataclass

from localspec.backend.ffi.layout import Device, Offload
from localspec.backend.interface import MAX_ROWS

# A batch copies all the CPU's weights to the GPU. That is estimated to take as long as so many
# tokens do on our kernels, or in a mixture as so many for each expert.
_LEAST_TOKENS, _LEAST_TOKENS_AN_EXPERT = 96, 32


@dataclass(frozen=True)
class GpuPrefill:
    """Our kernels leave batches of at least `min_tokens` to this GPU."""

    gpu: Device
    min_tokens: int
    recurrent: bool

    @classmethod
    def of(
        cls, offload: Offload, whole_layers_on_cpu: bool, expert_share: float, recurrent: bool
    ) -> "GpuPrefill | None":
        """A token uses the share `expert_share` of the experts."""
        devices = [device for device, _ in offload.shares]
        # The scheduler would send the weights to a worker that has the layers beside them.
        if not devices or any(device.remote for device in devices):
            return None
        # Metal takes no norms from the CPU, so only the GPU's own layers can draw products to it.
        if devices[0].metal and whole_layers_on_cpu:
            return None
        least = max(_LEAST_TOKENS, math.ceil(_LEAST_TOKENS_AN_EXPERT / expert_share))
        if (asked := os.environ.get("GGML_OP_OFFLOAD_MIN_BATCH", "")).isdecimal():
            least = min(max(int(asked), MAX_ROWS + 1), 1 << 30)
        return cls(devices[0], least, recurrent)
