"""Times an integrated GPU against the CPU, and leaves it out if it is slower."""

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
_PREFILL_TO_DECODE_RATIO = 10
_PREFILL_TOKENS = 64
# A GPU that is only a little slower still leaves the cores to other programs.
_MAX_SLOWDOWN = 1.1


def usable_gpus(options: LoadOptions) -> tuple[list[Device], list[str]]:
    """The GPUs to use, and a notice for each that is left out. An explicit option always wins."""
    layers = options["gpu_layers"], options["draft_gpu_layers"]
    asked = options["cpu_experts"] != "auto" or any(each not in ("auto", 0) for each in layers)
    if asked or layers == (0, 0):
        return devices.gpus(), []
    used, notices = [], []
    for gpu in devices.gpus():
        # Apple's own GPUs are all faster, so a measurement could only go wrong.
        is_doubtful = gpu.unified and not gpu.description.startswith("Apple")
        if is_doubtful and (ratio := _slowdown(gpu)) > _MAX_SLOWDOWN:
            notices.append(
                f"{gpu.description} is not used, as it took {ratio:.1f} times as long as the CPU "
                "when it was measured. Set gpu_layers to use it all the same."
            )
        else:
            used.append(gpu)
    return used, notices


def _slowdown(gpu: Device) -> float:
    """The GPU's time for a token over the CPU's. It is measured once, and then cached."""
    key = f"{gpu.description}, {hardware.processor()}, {native.VERSION}"
    if isinstance(known := _TIMES.read().get(key), float) and 0 < known < math.inf:
        return known
    cpu_kernels, batch_sizes = kernels.start(), (1, _PREFILL_TOKENS)
    try:
        on_gpu = device_speed.on_gpu(gpu, batch_sizes)
        on_cpu = device_speed.on_cpu(cpu_kernels, hardware.default_threads(), batch_sizes)
    except DecodeError:
        # Memory is short just now. A load that fails on the GPU is planned again with less.
        return 1.0
    ratio = _token_seconds(*on_gpu) / _token_seconds(*on_cpu)
    _TIMES.update({key: ratio})
    return ratio


def _token_seconds(decode: float, prefill: float) -> float:
    return decode + _PREFILL_TO_DECODE_RATIO * prefill / _PREFILL_TOKENS
