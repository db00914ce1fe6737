"""Estimates from file sizes alone which models fit this machine, for listings and advice."""

from dataclasses import dataclass
from typing import Literal

from localspec.backend.ffi.layout import VALUE_BYTES
from localspec.loading import hardware
from localspec.loading.placement.search import CONTEXTS, HOST_SHARE, context_sizes
from localspec.options import load_options
from localspec_registry.library import LocalModel, catalog
from localspec_registry.metadata import model_arch

# KV caches and buffers at the shortest automatic context. A tenth of the files' size is added.
_WORKING_MEMORY = 1.0e9
# On a CPU, a larger model decodes more slowly than people read.
_LARGEST_FOR_A_CPU = 3e9


@dataclass(frozen=True)
class Capacity:
    """The bytes that models can have on this machine: on its GPUs, and in all."""

    gpu: int
    overall: float

    @classmethod
    def here(cls) -> "Capacity":
        from localspec.loading.integrated import usable_gpus  # This loads llama.cpp.

        gpus, _ = usable_gpus(load_options({}))
        dedicated = sum(gpu.total for gpu in gpus if not gpu.unified) + hardware.carve_out(gpus)
        return cls(sum(gpu.total for gpu in gpus), HOST_SHARE * hardware.total_memory() + dedicated)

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


def likely_context(model: LocalModel) -> int:
    """About how far an automatic context could grow, if the model had the machine to itself."""
    trained = model.info.context_or(CONTEXTS[0])
    [arch] = model_arch.describe_all([model.path])
    token_bytes = 0 if isinstance(arch, Exception) else arch.kv_values * VALUE_BYTES["q8_0"]
    room = Capacity.here().overall - 1.1 * model.info.size - _WORKING_MEMORY
    fitting = (size for size in context_sizes(0, trained) if size * token_bytes <= room)
    return max([min(trained, CONTEXTS[0]), *fitting])
