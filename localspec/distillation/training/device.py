"""Chooses where to train, and in what precision."""

import time

import torch

from localspec.loading import hardware
from localspec.options import LoadOptions


def choose_device(options: LoadOptions, needed_bytes: int) -> torch.device:
    """A GPU that has room, unless the load options keep the model off the GPU."""
    torch.set_num_threads(options["threads"] or hardware.default_threads())
    torch.set_flush_denormal(True)
    if options["gpu_layers"] != 0:
        if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > needed_bytes:
            return torch.device("cuda")
        if torch.backends.mps.is_available() and torch.mps.recommended_max_memory() > needed_bytes:
            return torch.device("mps")
    return torch.device("cpu")


def prefers_bfloat16(device: torch.device) -> bool:
    """It is several times as fast where the hardware has it, and far slower elsewhere."""
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    return 1.5 * _seconds(torch.bfloat16) < _seconds(torch.float32)


def _seconds(kind: torch.dtype) -> float:
    matrix, times = torch.ones(384, 384, dtype=kind), []
    for _ in range(3):
        began = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)
        times.append(time.perf_counter() - began)
    return min(times)
