"""Leaves out an integrated GPU that measures slower than the CPU."""

import math

from localspec.backend import kernels
from localspec.backend.ffi import devices, native
from localspec.backend.ffi.layout import Device
from localspec.backend.kernels import device_speed
from localspec.errors import DecodeError
from localspec.loading import hardware
from localspec.options import LoadOptions
from localspec_registry.storage import Cache

_TIMES = Cache("integrated_gpus", version=1)
# A chat or an agent prefills about so many tokens for each that it decodes.
_PROMPT_TOKENS_A_TOKEN = 10
_PREFILL_ROWS = 64
# A GPU that is only a little slower still leaves the cores to other programs.
_SLOWER = 1.1


def usable_gpus(options: LoadOptions) -> tuple[list[Device], list[str]]:
    """The GPUs to use, and a notice for each other. An option that asks for a GPU gets it."""
    layers = options["gpu_layers"], options["draft_gpu_layers"]
    asked = options["cpu_experts"] != "auto" or any(each not in ("auto", 0) for each in layers)
    if asked or layers == (0, 0):
        return devices.gpus(), []
    used, notices = [], []
    for gpu in devices.gpus():
        # Apple's own GPUs are all faster, so a measurement could only go wrong.
        is_doubtful = gpu.unified and not gpu.description.startswith("Apple")
        if is_doubtful and (ratio := _time_over_the_cpus(gpu)) > _SLOWER:
            notices.append(
                f"{gpu.description} is not used, as it took {ratio:.1f} times as long as the CPU "
                "when it was measured. Set gpu_layers to use it all the same."
            )
        else:
            used.append(gpu)
    return used, notices


def _time_over_the_cpus(gpu: Device) -> float:
    key = f"{gpu.description}, {hardware.processor()}, {native.VERSION}"
    if isinstance(known := _TIMES.read().get(key), float) and 0 < known < math.inf:
        return known
    ours, rows = kernels.start(), (1, _PREFILL_ROWS)
    try:
        on_gpu = device_speed.on_gpu(gpu, rows)
        on_cpu = device_speed.on_cpu(ours, hardware.default_threads(), rows)
    except DecodeError:
        # Memory is short just now. A load that fails on the GPU is planned again with less.
        return 1.0
    ratio = _token_seconds(*on_gpu) / _token_seconds(*on_cpu)
    _TIMES.update({key: ratio})
    return ratio


def _token_seconds(decoding: float, prefill: float) -> float:
    return decoding + _PROMPT_TOKENS_A_TOKEN * prefill / _PREFILL_ROWS
