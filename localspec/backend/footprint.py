"""How much memory a model will take, asked of llama.cpp without allocating any."""

import contextlib
import dataclasses
import itertools
import re
from collections import Counter
from pathlib import Path

from localspec.backend import native
from localspec.backend.context import LlamaContext
from localspec.backend.kernels import Kernels
from localspec.backend.layout import EXPERTS, VALUE_BYTES, Cache, Footprint, Growth, Offload, padded
from localspec.backend.settings import ContextSettings, Dimensions
from localspec.backend.weights import Weights
from localspec.interrupt import Interrupt
from localspec_registry import modelfile
from localspec_registry.header import read_header

_SIZE = r": size = +([\d.]+) MiB"
_STATE = _SIZE + r".*rs_seq"
_WINDOW = r"(?s)creating +SWA KV cache.*?" + _SIZE
_COMPUTE = r"(?:compute|output) buffer size = +([\d.]+) MiB"
# A quantised cache needs flash attention, which every back end has for these heads.
_COMMON_HEADS = ([64, 64], [128, 128], [256, 256])


def measure(
    path: Path, settings: ContextSettings, largest: int, kernels: Kernels | None, for_gpu: bool
) -> Footprint:
    """With the cache of `settings`. It holds for others too, of up to `largest` tokens."""
    weights = Weights(path, Offload(), kernels, settings.threads, Interrupt(), sizes_only=True)
    # The batch, and so the compute buffer, is larger where there is a GPU to use it.
    weights.offloaded = for_gpu
    with contextlib.closing(weights):
        growth = _growth(weights, settings, largest)
    headers = [read_header(part) for part in modelfile.parts(path)]
    blocks, experts, others = Counter[int](), Counter[int](), Counter[str]()
    for tensor in (tensor for header in headers for tensor in header.tensors):
        if block := re.match(rf"blk\.(\d+)\.({EXPERTS})?", tensor.name):
            blocks[int(block[1])] += tensor.size
            experts[int(block[1])] += tensor.size if block[2] else 0
        else:
            others[tensor.name] = tensor.size
    embeddings = sum(size for name, size in others.items() if "token_embd" in name)
    # Embeddings stay on the host. Where they double as the output layer, a GPU gets a copy.
    tied = 0 if "output.weight" in others else others["token_embd.weight"]
    prefix = f"{headers[0].text('general.architecture')}.expert"
    used, count = (headers[0].number(f"{prefix}_{key}") for key in ("used_count", "count"))
    return Footprint(
        blocks=tuple(blocks[index] for index in sorted(blocks)),
        experts=tuple(experts[index] for index in sorted(blocks)),
        active=used / count if 0 < used < count else 1.0,
        output=others.total() - embeddings + tied,
        embeddings=embeddings,
        tied=tied,
        growth=growth,
        cache=Cache(settings.size, settings.kv_type),
        served=weights.served,
        long_rope="rope_factors_long.weight" in others,
    )


def _growth(weights: Weights, settings: ContextSettings, largest: int) -> Growth:
    logs = []
    for size in sorted({settings.size, largest}):
        with native.logged() as log:
            LlamaContext(weights, dataclasses.replace(settings, size=size)).close()
        # Our kernels share the CPU's compute buffer, and a dry run logs it for both.
        logs.append("".join(line for line, _ in itertools.groupby(log)))

    def logged(pattern: str, log: str = logs[-1]) -> float:
        return sum(map(float, re.findall(pattern, log))) * 2**20

    dimensions = Dimensions(weights, settings)
    a_value = padded(max(largest, dimensions.chunk)) * VALUE_BYTES[settings.kv_type]
    slope = (logged(_COMPUTE) - logged(_COMPUTE, logs[0])) / max(1, largest - settings.size)
    return Growth(
        values=(logged(_SIZE) - logged(_STATE)) / a_value,
        compute=logged(_COMPUTE) - slope * largest,
        compute_a_token=slope,
        state=logged(_STATE),
        # A slot cannot tell when a hybrid model has lost part of its window.
        window_values=0 if weights.recurrent else logged(_WINDOW) / a_value,
        window_cells=padded(weights.window * dimensions.slots + dimensions.chunk),
        quantisable=settings.flash_attention is not False
        and weights.head_sizes() in _COMMON_HEADS
        and weights.architecture != "grok",
    )
