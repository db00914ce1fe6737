"""Estimates from file sizes alone which models fit this machine, and how fast they would run."""

import contextlib
import math
import shutil
from dataclasses import dataclass, replace
from typing import Literal

from localspec.backend.ffi.layout import VALUE_BYTES
from localspec.loading import hardware
from localspec.loading.placement import cost_model
from localspec.loading.placement.cost_model import CPU_BANDWIDTH, GPU_BANDWIDTH, UNIFIED_BANDWIDTH
from localspec.loading.placement.search import CONTEXTS, HOST_SHARE, context_sizes
from localspec.options import load_options
from localspec_registry import folders
from localspec_registry.library import LocalModel, catalog
from localspec_registry.metadata import model_arch

# KV caches and buffers at the shortest automatic context, and the factor for the files' size.
_WORKING_MEMORY, _OVERHEAD = 1.0e9, 1.1
# A recommended model leaves so much memory for other programs, or a third of it if that is less.
_LEFT_FOR_OTHERS = 2.5e9
# It leaves so much of the disk, which includes the room for its projector.
_LEFT_ON_DISK = 3e9
# It decodes so many tokens a second before speculation, which is about as fast as people read.
_USABLE_SPEED = 10
# Without a header, a model is assumed to have so many layers.
_USUAL_LAYERS = 32


@dataclass(frozen=True)
class Capacity:
    """The bytes that models can have on this machine: on its GPUs, in all, and on its disk.

    The bandwidths are assumed from the kind of device, and not measured.
    """

    gpu: int
    overall: float
    gpu_bandwidth: float = GPU_BANDWIDTH
    cpu_bandwidth: float = CPU_BANDWIDTH
    disk: float = math.inf

    @classmethod
    def here(cls) -> "Capacity":
        from localspec.loading.integrated import usable_gpus  # This loads llama.cpp.

        gpus, _ = usable_gpus(load_options({}))
        dedicated = sum(gpu.total for gpu in gpus if not gpu.unified) + hardware.carve_out(gpus)
        # Of the GPUs that share the CPU's memory, only Apple's reliably read it faster.
        shared = [
            UNIFIED_BANDWIDTH if gpu.description.startswith("Apple") else CPU_BANDWIDTH
            for gpu in gpus
            if gpu.unified
        ]
        return cls(
            gpu=sum(gpu.total for gpu in gpus),
            overall=HOST_SHARE * hardware.total_memory() + dedicated,
            gpu_bandwidth=min(shared, default=GPU_BANDWIDTH),
            cpu_bandwidth=cost_model.cpu_bandwidth(hardware.default_threads()),
            disk=_free_disk(),
        )

    def fit(self, size: int) -> Literal["GPU", "partly GPU", "CPU", "no"]:
        needed = _memory_for(size)
        if needed > self.overall:
            return "no"
        return "GPU" if needed <= self.gpu else "partly GPU" if self.gpu else "CPU"

    def speed(self, size: int, active_share: float) -> float:
        """The tokens a second before speculation, if each reads this share of the file."""
        on_gpu = min(1.0, max(0.0, self.gpu - _WORKING_MEMORY) / (_OVERHEAD * max(size, 1)))
        byte_seconds = on_gpu / self.gpu_bandwidth + (1 - on_gpu) / self.cpu_bandwidth
        return 1 / (size * active_share * byte_seconds + _USUAL_LAYERS * cost_model.LAYER_SECONDS)

    def recommend(self) -> catalog.Entry:
        """The best of the catalog's starters that runs well here, or else the smallest."""
        starters = [catalog.find(name)[0] for name in catalog.STARTERS]
        return next(filter(self._runs_well, starters), starters[-1])

    def _runs_well(self, entry: catalog.Entry) -> bool:
        size = entry.pair_size
        room = self.overall - min(_LEFT_FOR_OTHERS, self.overall / 3)
        # Other programs may hold much of a GPU that the model would overfill anyway.
        sure = self if self.fit(size) == "GPU" else replace(self, gpu=0)
        speed = sure.speed(entry.size, entry.active_share)
        has_room = _memory_for(size) <= room and size + _LEFT_ON_DISK <= self.disk
        return has_room and speed >= _USABLE_SPEED


def _memory_for(size: int) -> float:
    return _OVERHEAD * size + _WORKING_MEMORY


def _free_disk() -> float:
    """The free bytes where models are stored, whose folder may not exist yet."""
    for folder in (folders.models(), *folders.models().parents):
        with contextlib.suppress(OSError):
            return shutil.disk_usage(folder).free
    return math.inf


def likely_context(model: LocalModel) -> int:
    """About how far an automatic context could grow, if the model had the machine to itself."""
    trained = model.info.context_or(CONTEXTS[0])
    [arch] = model_arch.describe_all([model.path])
    token_bytes = 0 if isinstance(arch, Exception) else arch.kv_values * VALUE_BYTES["q8_0"]
    room = Capacity.here().overall - _memory_for(model.info.size)
    fitting = (size for size in context_sizes(0, trained) if size * token_bytes <= room)
    return max([min(trained, CONTEXTS[0]), *fitting])
