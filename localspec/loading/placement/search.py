"""Lists the ways to place a target and its drafts, and ranks those that fit by their speed.

The search is a pure function of sizes. `docs/placement.md` states the rules.
"""

import dataclasses
import enum
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from localspec.backend.ffi.layout import Device, KVCacheConfig, MemoryEstimate
from localspec.errors import LoadError
from localspec.loading.placement import cost_model
from localspec.loading.placement.layers import FreeMemory, ModelPlacement, fit
from localspec.options import Layers
from localspec_registry.progress import size_text

HOST_SHARE = 0.9
# Main memory that a growing context, and more recurrent states, leave to the rest of the system.
KEPT_FREE = 512 << 20
CONTEXTS = (4096, 8192, 16384, 32768)
# llama_kv_cache clears its buffers when it is made, so all of it is resident from the start. An
# automatic context may take this share of main memory up to the usual size, and half of it beyond.
_USUAL_CONTEXT, _CACHE_SHARE = 8192, 1 / 8
_DRAFT_CONTEXTS = (16384, 8192, 4096, 2048)
# A plan must be so much faster to make up for less than the usual context, or a q8_0 KV cache.
_SHORT_CONTEXT, _QUANTISED_KV = 1.05, 1.10
# No image may ever come, so a projector gets the GPU before a longer context and after all else.
_PROJECTOR_ON_CPU = 1.005


@dataclass(frozen=True)
class Machine:
    """The devices and the main memory that models can be placed in.

    `devices` lists RPC workers first, and each keeps `reserve` bytes free. `memory` and `free` are
    the host's. Firmware reserves a further `carve_out` for an integrated GPU. What a model can
    do without leaves `kept_free` bytes of `free`.
    """

    devices: tuple[Device, ...]
    memory: int
    free: int
    reserve: int
    carve_out: int = 0
    kept_free: int = KEPT_FREE

    def host_bytes(self, taken: Mapping[Device | None, int]) -> int:
        """The main memory among these bytes: the CPU's, and unified memory beyond the carve-out."""
        unified = sum(size for device, size in taken.items() if device and device.unified)
        return taken[None] + max(0, unified - self.carve_out)


@dataclass(frozen=True)
class MemoryRequest:
    """What one model needs, and what the user's options leave the search free to choose.

    `sizes` are the possible contexts, in rising order. A draft that is `required` is never left
    out. `projector` is the bytes that a target's projector will take once it is loaded.
    """

    name: str
    estimate: MemoryEstimate
    sizes: tuple[int, ...]
    may_quantise_kv: bool = False
    layers: Layers = "auto"
    cpu_experts: Layers = "auto"
    required: bool = True
    projector: int = 0
    projector_must_fit: bool = False

    @property
    def kv_types(self) -> list[str]:
        may_quantise = self.may_quantise_kv and self.estimate.kv_spec.quantisable
        return ["f16", "q8_0"] if may_quantise else [self.estimate.cache.kv_type]

    def with_cache(self, cache: KVCacheConfig) -> MemoryEstimate:
        return dataclasses.replace(self.estimate, cache=cache)


class RejectReason(enum.IntEnum):
    """The reason why a placement is ruled out, from the mildest to the gravest."""

    NONE = enum.auto()
    QUANTISES_KV = enum.auto()
    SLOWS_TARGET = enum.auto()
    WASTEFUL = enum.auto()
    NOT_FREE = enum.auto()
    TOO_LARGE = enum.auto()


@dataclass(frozen=True)
class Placement:
    """One way to place a target and its drafts, with its estimated cost.

    `seconds` is the time of a token, and `host` the bytes of main memory. `excess` is the bytes by
    which explicitly requested layers overfill their devices. The `projector`'s bytes are on the CPU
    unless there is a `projector_gpu`.
    """

    target: ModelPlacement
    drafts: tuple[ModelPlacement, ...]
    seconds: float
    host: int
    excess: int
    reject_reason: RejectReason
    projector: int = 0
    projector_gpu: Device | None = None

    @property
    def models(self) -> tuple[ModelPlacement, ...]:
        return self.target, *self.drafts

    @property
    def projector_place(self) -> str:
        return self.projector_gpu.name if self.projector_gpu else "CPU"

    @property
    def projector_on_host(self) -> int:
        return 0 if self.projector_gpu and not self.projector_gpu.unified else self.projector

    def on_devices(self, with_projector: bool = True) -> Counter[str]:
        """The bytes on each device, by its name."""
        taken = Counter[str]()
        if self.projector_gpu and with_projector:
            taken[self.projector_gpu.name] = self.projector
        for placement in self.models:
            taken.update(
                {device.name: size for device, size in placement.memory().items() if device}
            )
        return taken


def context_sizes(smallest: int, largest: int) -> list[int]:
    """The sizes that a growing context may have: four for each doubling, and the largest."""
    steps = (quarters << power for power in range(6, 23) for quarters in range(4, 8))
    return [size for size in steps if smallest < size < largest] + [largest]


def place(
    target: MemoryRequest, drafts: Sequence[MemoryRequest], machine: Machine
) -> list[Placement]:
    """Every placement that was considered, the best first. Raises `LoadError` if none fits."""

    def rank(plan: Placement) -> tuple[float, ...]:
        cache = plan.target.estimate.cache
        cost = plan.seconds * (_SHORT_CONTEXT if cache.size < _USUAL_CONTEXT else 1)
        cost *= _QUANTISED_KV if cache.kv_type != target.kv_types[0] else 1
        cost *= _PROJECTOR_ON_CPU if plan.projector and not plan.projector_gpu else 1
        return plan.reject_reason, plan.excess, round(cost, 9), -cache.size

    draftless = sorted(_candidates(target, (), machine), key=rank)
    if draftless[0].reject_reason != RejectReason.NONE:
        raise _too_large(target, draftless, machine)
    if not drafts:
        return draftless
    required = any(draft.required for draft in drafts)
    asked_for = required or any(draft.layers not in ("auto", 0) for draft in drafts)
    drafted = [
        _against_draftless(draftless[0], p, asked_for, machine)
        for p in _candidates(target, drafts, machine)
    ]
    drafted.sort(key=rank)
    if asked_for and drafted[0].reject_reason == RejectReason.NONE:
        return drafted
    if required:
        needed = min(sum(placement.estimate.total for placement in plan.drafts) for plan in drafted)
        raise LoadError(
            f"The draft {' with '.join(draft.name for draft in drafts)} needs {size_text(needed)} "
            f"that is not free beside {target.name}. Choose a smaller draft or context, or none."
        )
    return sorted(draftless + drafted, key=rank)


def why_not_head(with_head: MemoryRequest, without: MemoryRequest, machine: Machine) -> str:
    """The reason to leave out an automatic head, or an empty string to keep it.

    Unlike a draft model, a head may push layers off the GPU, as it gains more than a few of them
    do.
    """
    alone = place(without, (), machine)[0]
    try:
        plan = place(with_head, (), machine)[0]
    except LoadError:
        return "too little memory is free."
    if plan.excess > alone.excess or (plan.host > machine.free >= alone.host):
        return "too little memory is free."
    if plan.target.estimate.cache.kv_type != alone.target.estimate.cache.kv_type:
        return "the target's cache would have to be rounded to make room for it."
    if cost_model.is_slower(plan.target, alone.target) and plan.seconds > alone.seconds:
        return "it takes GPU memory that the target needs more."
    return ""


def _candidates(
    target: MemoryRequest, drafts: Sequence[MemoryRequest], machine: Machine
) -> Iterator[Placement]:
    free_memory = {device: device.free - machine.reserve for device in machine.devices}
    kv_spec = target.estimate.kv_spec
    for size, kv_type in itertools.product(target.sizes, target.kv_types):
        saves = kv_spec.window_values > 0 and kv_spec.window_cells < size
        for placements, left in _draft_placements(drafts, size, free_memory):
            for windowed in (False, True) if saves else (False,):
                estimate = target.with_cache(KVCacheConfig(size, kv_type, windowed))
                for placement in fit(estimate, left, target.layers, target.cpu_experts):
                    yield _evaluate(placement, placements, target, machine)


def _draft_placements(
    drafts: Sequence[MemoryRequest], size: int, free_memory: FreeMemory
) -> Iterator[tuple[tuple[ModelPlacement, ...], FreeMemory]]:
    """The ways to place the drafts, each with the memory that it leaves free.

    Several drafts shrink their KV caches alike, and the last leaves the GPU first.
    """
    if not drafts:
        yield (), free_memory
        return
    longest = min(size, max(draft.sizes[-1] for draft in drafts))
    sizes = [longest, *(shorter for shorter in _DRAFT_CONTEXTS if shorter < longest)]
    local = [device for device in free_memory if not device.remote]
    on_gpu = range(len(drafts) if local else 0, -1, -1)
    kinds = (0, -1) if any(len(draft.kv_types) > 1 for draft in drafts) else (0,)
    for count, most, kind in itertools.product(on_gpu, sizes, kinds):
        placements, left = [], dict(free_memory)
        for index, draft in enumerate(drafts):
            cache = KVCacheConfig(min(most, draft.sizes[-1]), draft.kv_types[kind])
            layers = 0 if draft.layers == "auto" and index >= count else draft.layers
            [placement] = fit(draft.with_cache(cache), {d: left[d] for d in local}, layers, 0)
            if layers == "auto" and not placement.is_off_cpu:
                break
            memory = placement.memory()
            left = {device: free - memory.get(device, 0) for device, free in left.items()}
            placements.append(placement)
        else:
            yield tuple(placements), left


def _evaluate(
    target: ModelPlacement,
    drafts: tuple[ModelPlacement, ...],
    memory_request: MemoryRequest,
    machine: Machine,
) -> Placement:
    taken, caches = Counter[Device | None](), 0.0
    for placement in (target, *drafts):
        taken.update(placement.memory())
        blocks = range(len(placement.estimate.blocks))
        for device, span in placement.offload.spans(placement.estimate).items():
            if not device or device.unified:
                caches += placement.estimate.cache_bytes * len(blocks[span]) / len(blocks)

    # A model that fits only without its projector can still be given text.
    without_projector, projector_gpu = machine.host_bytes(taken), None
    if memory_request.projector and target.offload.layers:
        spare = {d: d.free - machine.reserve - taken[d] for d in machine.devices if not d.remote}
        roomy = (device for device in spare if spare[device] >= memory_request.projector)
        projector_gpu = max(roomy, key=spare.__getitem__, default=None)
    taken[projector_gpu] += memory_request.projector
    host, least_size = machine.host_bytes(taken), memory_request.sizes[0]
    excess = sum(max(0, n - d.free + machine.reserve) for d, n in taken.items() if d)
    size, reject_reason = target.estimate.cache.size, RejectReason.NONE
    share = _CACHE_SHARE if size <= _USUAL_CONTEXT else _CACHE_SHARE / 2
    if (
        host if memory_request.projector_must_fit else without_projector
    ) > HOST_SHARE * machine.memory:
        reject_reason = RejectReason.TOO_LARGE
    elif size > least_size and host > machine.free:
        reject_reason = RejectReason.NOT_FREE
    elif size > least_size and caches > share * (machine.memory + machine.carve_out):
        reject_reason = RejectReason.WASTEFUL
    seconds = cost_model.token_seconds(target, drafts, least_size)
    return Placement(
        target,
        drafts,
        seconds,
        host,
        excess,
        reject_reason,
        memory_request.projector,
        projector_gpu,
    )


def _against_draftless(
    alone: Placement, plan: Placement, asked_for: bool, machine: Machine
) -> Placement:
    """Rejects a placement whose drafts harm the target, compared with the target `alone`.

    No draft may change the target's output, and an automatic one may not slow its forward pass.
    """
    ours, before, reasons = plan.target, alone.target, [plan.reject_reason]
    if ours.estimate.cache.kv_type != before.estimate.cache.kv_type:
        reasons.append(RejectReason.QUANTISES_KV)
    if not asked_for:
        if cost_model.is_slower(ours, before) or ours.offload.layers < before.offload.layers:
            reasons.append(RejectReason.SLOWS_TARGET)
        # What a GPU holds is never swapped out, but what the CPU reads would be.
        if plan.host > machine.free and not all(placement.is_off_cpu for placement in plan.models):
            reasons.append(RejectReason.NOT_FREE)
    return dataclasses.replace(plan, reject_reason=max(reasons))


def _too_large(target: MemoryRequest, plans: Sequence[Placement], machine: Machine) -> LoadError:
    needed = min(plan.target.estimate.total for plan in plans)
    dedicated = [max(0, d.free - machine.reserve) for d in machine.devices if not d.unified]
    on_gpus = sum(dedicated) + machine.carve_out
    return LoadError(
        f"{target.name} needs {size_text(needed)} with its cache, and there is room for "
        f"{size_text(HOST_SHARE * machine.memory)} in main memory"
        + (f" and {size_text(on_gpus)} on GPUs" if on_gpus else "")
        + ". Choose a smaller model, quantisation or context, or add a worker with --rpc."
    )
