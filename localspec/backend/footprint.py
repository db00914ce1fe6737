"""How much memory a model will take, asked of llama.cpp without allocating any."""

import contextlib
import re
from pathlib import Path

from localspec.backend import native
from localspec.backend.context import LlamaContext
from localspec.backend.kernels import Kernels
from localspec.backend.layout import EXPERTS, Footprint, Offload
from localspec.backend.settings import ContextSettings
from localspec.backend.weights import Weights
from localspec.interrupt import Interrupt
from localspec_registry import modelfile
from localspec_registry.header import read_header

_CACHE = re.compile(r": size = +([\d.]+) MiB")
_COMPUTE = re.compile(r"(?:compute|output) buffer size = +([\d.]+) MiB")


def measure(
    path: Path, settings: ContextSettings, kernels: Kernels | None, for_gpu: bool
) -> Footprint:
    weights = Weights(path, Offload(), kernels, settings.threads, Interrupt(), sizes_only=True)
    # The batch, and so the compute buffer, is larger where there is a GPU to use it.
    weights.offloaded = for_gpu
    with contextlib.closing(weights), native.logged() as log:
        LlamaContext(weights, settings).close()
    cache, compute = (
        int(sum(map(float, pattern.findall("".join(log)))) * 2**20)
        for pattern in (_CACHE, _COMPUTE)
    )
    blocks: dict[int, int] = {}
    experts: dict[int, int] = {}
    others: dict[str, int] = {}
    for part in modelfile.parts(path):
        for tensor in read_header(part).tensors:
            if block := re.match(r"blk\.(\d+)\.", tensor.name):
                blocks[int(block[1])] = blocks.get(int(block[1]), 0) + tensor.size
                routed = tensor.size if re.search(EXPERTS, tensor.name) else 0
                experts[int(block[1])] = experts.get(int(block[1]), 0) + routed
            else:
                others[tensor.name] = tensor.size
    embeddings = sum(size for name, size in others.items() if "token_embd" in name)
    # Embeddings stay on the host. Where they double as the output layer, a GPU gets a copy.
    tied = 0 if "output.weight" in others else others.get("token_embd.weight", 0)
    return Footprint(
        blocks=tuple(blocks[index] + cache // len(blocks) for index in sorted(blocks)),
        output=sum(others.values()) - embeddings + tied,
        embeddings=embeddings,
        tied=tied,
        compute=compute,
        served=weights.served,
        experts=tuple(experts[index] for index in sorted(blocks)),
    )
