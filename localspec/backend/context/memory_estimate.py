"""Estimates a model's memory from llama.cpp's log of a load that allocates nothing."""

import contextlib
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from localspec.backend.context.head import HeadContext
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.context.params import ContextParams, ContextSettings
from localspec.backend.ffi import native
from localspec.backend.ffi.layout import (
    EXPERTS,
    VALUE_BYTES,
    KVCacheConfig,
    KVCacheSpec,
    MemoryEstimate,
    Offload,
    RecurrentStates,
    RollbackSpec,
    padded,
)
from localspec.backend.kernels import Kernels
from localspec.backend.model import preflight
from localspec.backend.model.llama_model import LlamaModel
from localspec.interrupt import Interrupt
from localspec_registry.metadata import model_arch, modelfile

_SIZE = r": size = +([\d.]+) MiB"
_STATE = _SIZE + r".*rs_seq"
_STATE_COUNTS = _SIZE + r" \( *(\d+) cells,.* (\d+) rs_seq"
_WINDOW = r"(?s)creating +SWA KV cache.*?" + _SIZE
_COMPUTE = r"(?:compute|output) buffer size = +([\d.]+) MiB"
_MANY_ROLLBACK_TOKENS = 15
# A quantised cache needs flash attention, which every back end has for these heads.
_COMMON_HEADS = ([64, 64], [128, 128], [256, 256])
# The ggml types IQ2_XXS, IQ2_XS, IQ3_XXS, IQ1_S, IQ3_S, IQ2_S and IQ1_M.
_GRID_TYPES = (16, 17, 18, 19, 21, 22, 29)


def measure(
    path: Path,
    settings: ContextSettings,
    largest: int,
    kernels: Kernels | None,
    for_gpu: bool,
    adapters: Sequence[Path] = (),
) -> MemoryEstimate:
    """Estimates a model with the cache of `settings`, and any other of up to `largest` tokens.

    llama.cpp puts each tensor of the `adapters` with the matrix that it changes. A recurrent
    model is estimated with one sequence, which `MemoryEstimate.with_states` changes.
    """
    with contextlib.closing(_load_sizes_only(path, settings, kernels, for_gpu)) as weights:

        def context_log(sized: ContextSettings) -> list[str]:
            with native.logged() as log:
                LlamaContext(weights, sized).close()
            # A hybrid's context is made a second time if our kernels decline its graphs.
            starts = [at for at, line in enumerate(log) if "constructing llama_context" in line]
            return log[max(starts, default=0) :]

        measure_cache = _recurrent_kv_spec if weights.recurrent else _kv_spec
        kv_spec = measure_cache(weights, settings, largest, context_log)
    arch = model_arch.describe(path)
    # An MTP layer keeps its place among the blocks, and counts as the head's.
    return _estimate(weights, settings, kv_spec, lambda name: not arch.is_in_mtp(name), adapters)


def measure_head(
    target: Path,
    path: Path,
    settings: ContextSettings,
    largest: int,
    kernels: Kernels | None,
    for_gpu: bool,
) -> MemoryEstimate:
    """Estimates what a head adds to its target. A built-in head has the target's own `path`."""
    preflight.check_loadable(target, settings.threads, Interrupt(), computes=False, head=path)
    arch, built_in = model_arch.describe(path), path == target
    with contextlib.ExitStack() as resources:
        weights = target_weights = _load_sizes_only(
            target, settings, kernels, for_gpu, mtp=built_in
        )
        resources.callback(target_weights.close)
        if not built_in:
            weights = _load_sizes_only(path, settings, kernels, for_gpu, mtp=arch.kind == "mtp")
            resources.callback(weights.close)

        def context_log(sized: ContextSettings) -> list[str]:
            with (
                contextlib.closing(LlamaContext(target_weights, sized)) as context,
                native.logged() as log,
            ):
                HeadContext(context, weights, sized, arch.kind, arch.rates_itself).close()
            return log

        kv_spec = _kv_spec(weights, settings, largest, context_log)
        # The target copies each state that the head reads, for every token of a batch.
        states = 4 * (arch.target_width * len(arch.target_layers) or arch.state_width)
        compute = kv_spec.compute + states * ContextParams(target_weights, settings).chunk
    values = 0 if arch.kind == "assistant" else kv_spec.values
    kv_spec = KVCacheSpec(values, compute, kv_spec.compute_per_token)
    return _estimate(weights, settings, kv_spec, lambda name: not built_in or arch.is_in_mtp(name))


def _load_sizes_only(
    path: Path, settings: ContextSettings, kernels: Kernels | None, for_gpu: bool, mtp: bool = False
) -> LlamaModel:
    weights = LlamaModel(path, Offload(), kernels, settings.threads, Interrupt(), True, mtp)
    # The batch, and so the compute buffer, is larger where there is a GPU to use it.
    weights.offloaded = for_gpu
    return weights


def _estimate(
    weights: LlamaModel,
    settings: ContextSettings,
    kv_spec: KVCacheSpec,
    counts: Callable[[str], bool],
    adapters: Sequence[Path] = (),
) -> MemoryEstimate:
    headers = [each for path in (weights.path, *adapters) for each in modelfile.headers_of(path)]
    blocks, experts, others = Counter[int](), Counter[int](), Counter[str]()
    architecture, largest, in_grids = headers[0].text("general.architecture"), 0, 0
    # llama.cpp counts a declared MTP layer among those to offload, even without its tensors.
    blocks.update(dict.fromkeys(range(headers[0].number(f"{architecture}.block_count")), 0))
    tensors = [tensor for header in headers for tensor in header.tensors]
    for tensor in tensors:
        size = tensor.size if counts(tensor.name) else 0
        if block := re.match(rf"blk\.(\d+)\.({EXPERTS})?", tensor.name):
            blocks[int(block[1])] += size
            experts[int(block[1])] += size if block[2] else 0
            largest = max(largest, size)
            in_grids += size if tensor.kind in _GRID_TYPES else 0
        else:
            others[tensor.name] += size
    embeddings = sum(size for name, size in others.items() if "token_embd" in name)
    # Embeddings stay on the host. Where they double as the output layer, a GPU gets a copy.
    tied = 0 if "output.weight" in others else others["token_embd.weight"]
    return MemoryEstimate(
        blocks=tuple(blocks[index] for index in sorted(blocks)),
        experts=tuple(experts[index] for index in sorted(blocks)),
        expert_share=weights.expert_share,
        output=others.total() - embeddings + tied,
        embeddings=embeddings,
        tied=tied,
        kv_spec=kv_spec,
        cache=KVCacheConfig(settings.size, settings.kv_type),
        kernel_share=weights.kernel_share,
        long_rope="rope_factors_long.weight" in others,
        largest_matrix=largest,
        attention_layers=sum(tensor.name.endswith(".attn_output.weight") for tensor in tensors),
        grid_share=in_grids / max(1, blocks.total()),
    )


def _kv_spec(
    weights: LlamaModel,
    settings: ContextSettings,
    largest: int,
    context_log: Callable[[ContextSettings], list[str]],
) -> KVCacheSpec:
    """`context_log` makes and frees a context, and returns what llama.cpp logged meanwhile."""
    sizes = sorted({settings.size, largest})
    logs = [_joined(context_log(dataclasses.replace(settings, size=size))) for size in sizes]

    def logged(pattern: str, log: str = logs[-1]) -> float:
        return _bytes_in(log, pattern)

    context_params = ContextParams(weights, settings)
    bytes_per_value = padded(max(largest, context_params.batch)) * VALUE_BYTES[settings.kv_type]
    slope = (logged(_COMPUTE) - logged(_COMPUTE, logs[0])) / max(1, largest - settings.size)
    return KVCacheSpec(
        values=(logged(_SIZE) - logged(_STATE)) / bytes_per_value,
        compute=logged(_COMPUTE) - slope * largest,
        compute_per_token=slope,
        # A sequence cannot tell when a hybrid model has lost part of its window.
        window_values=0 if weights.recurrent else logged(_WINDOW) / bytes_per_value,
        window_cells=padded(weights.window * context_params.sequences + context_params.batch),
        quantisable=settings.flash_attention is not False
        and weights.head_sizes() in _COMMON_HEADS
        and weights.architecture != "grok",
    )


def _recurrent_kv_spec(
    weights: LlamaModel,
    settings: ContextSettings,
    largest: int,
    context_log: Callable[[ContextSettings], list[str]],
) -> KVCacheSpec:
    """Finds what each state takes, from a context with one sequence and one with many states."""
    many = dataclasses.replace(settings, rollback_tokens=_MANY_ROLLBACK_TOKENS)
    log = other_log = _joined(context_log(many))
    if not (found := re.search(_STATE_COUNTS, log)):
        return _kv_spec(weights, settings, largest, context_log)
    kv_spec = _kv_spec(weights, dataclasses.replace(settings, parallel=1), largest, context_log)
    count, ours = int(found[2]) * (1 + int(found[3])), not weights.offloaded
    if weights.kernels and settings.verifies:
        # It is not known yet whether the model will get a GPU, or the memory for our kernels.
        weights.offloaded = ours
        other_log = _joined(context_log(many))
        weights.offloaded = not ours

    def rollback_in(text: str) -> RollbackSpec:
        _, cells, snapshots = re.findall(_STATE_COUNTS, text)[0]
        return RollbackSpec(int(snapshots) > 0, int(cells) - settings.parallel)

    rollbacks = map(rollback_in, (log, other_log) if ours else (other_log, log))
    size = _bytes_in(log, _STATE) / count
    states = RecurrentStates(size, 0.0, 1, settings.rollback_tokens, ours, *rollbacks)
    added = _bytes_in(log, _COMPUTE) - kv_spec.compute - kv_spec.compute_per_token * settings.size
    compute = max(0.0, added) / (count - states.count) if count > states.count else 0.0
    return dataclasses.replace(
        kv_spec,
        compute=kv_spec.compute - compute * states.count,
        states=dataclasses.replace(states, compute=compute),
    )


def _joined(log: Sequence[str]) -> str:
    """Our kernels share the CPU's compute buffer, and a dry run logs it for both."""
    return "".join(line for line, _ in itertools.groupby(log))


def _bytes_in(log: str, pattern: str) -> float:
    return sum(map(float, re.findall(pattern, log))) * 2.0**20
