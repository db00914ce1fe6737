"""A rough guide to what fits this machine, for models that are not here to be measured."""

from dataclasses import dataclass
from typing import Literal

from localspec.loading import hardware
from localspec.loading.placement import HOST_SHARE
from localspec_registry import catalog

# Caches and buffers at the shortest automatic context, beside a tenth of the files' size.
_WORKING_MEMORY = 1.0e9
# On a CPU, a larger model writes more slowly than people read.
_LARGEST_FOR_A_CPU = 3e9


@dataclass(frozen=True)
class Capacity:
    gpu: int
    overall: float

    @classmethod
    def here(cls) -> "Capacity":
        from localspec.backend import devices

        gpus = devices.gpus()
        apart = sum(gpu.total for gpu in gpus if not gpu.unified) + hardware.carve_out(gpus)
        return cls(sum(gpu.total for gpu in gpus), HOST_SHARE * hardware.total_memory() + apart)

    def fit(self, size: int) -> Literal["GPU", "partly GPU", "CPU", "no"]:
        needed = 1.1 * size + _WORKING_MEMORY
        if needed > self.overall:
            return "no"
        return "GPU" if needed <= self.gpu else "partly GPU" if self.gpu else "CPU"

    def recommend(self) -> catalog.Entry:
        """The largest general pair that runs well here, or else the starter."""
        suitable = [
            entry
            for entry in catalog.entries()
            if entry.family == "qwen3" and entry.draft and entry.quant == "q4_k_m"
            if self.fit(entry.pair_size) == "GPU"
            or (self.fit(entry.pair_size) != "no" and entry.size < _LARGEST_FOR_A_CPU)
        ]
        return max(suitable, key=lambda entry: entry.size, default=catalog.find(catalog.STARTER)[0])
