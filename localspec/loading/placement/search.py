"""Tries the ways to place a target and its drafts, and takes the fastest that fits.

It is a pure function of sizes. `docs/placement.md` states the rules.
"""

import dataclasses
import enum
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from localspec.backend.ffi.layout import Device, KVCacheConfig, MemoryEstimate
from localspec.errors import LoadError
from localspec.loading.placement import cost_model
from localspec.loading.placement.layers import ModelPlacement, Room, fit
from localspec.options import Layers
from localspec_registry.progress import size_text

HOST_SHARE = 0.9
CONTEXTS = (4096, 8192, 16384, 32768)
# llama.cpp clears a whole cache when it makes it, so all of it is resident from the start. In main
# memory, a context that nobody asked for gets this share up to the usual size, and half beyond.
_USUAL_CONTEXT, _CACHE_SHARE = 8192, 1 / 8
_DRAFT_CONTEXTS = (16384, 8192, 4096, 2048)
# A plan must be so much faster to make up for less than the usual context, or a rounded cache.
_SHORT_CONTEXT, _ROUNDED_CACHE = 1.05, 1.10
# No image may ever come, so a projector gets the GPU before a longer context and after all else.
_PROJECTOR_ON_CPU = 1.005


@dataclass(frozen=True)
class Machine:
    """`devices` lists workers first, and each keeps `reserve` bytes free.

    `memory` is the host's. Firmware keeps a further `carve_out` for an integrated GPU.
    """

    devices: tuple[Device, ...]
    memory: int
    free: int
    reserve: int
    carve_out: int = 0


@dataclass(frozen=True)
class MemoryRequest:
    """A model that wants memory, for one of the context `sizes`, which go up.

    Its cache may become q8_0 if `may_round`. A draft that is `required` is never left out.
    A target's `projector` takes so many bytes once it is loaded.
    """

    name: str
    estimate: MemoryEstimate
    sizes: tuple[int, ...]
    may_round: bool = False
    layers: Layers = "auto"
    cpu_experts: Layers = "auto"
    required: bool = True
    projector: int = 0
    projector_must_fit: bool = False

    @property
    def kv_types(self) -> list[str]:
        rounds = self.may_round and self.estimate.kv_spec.quantisable
        return ["f16", "q8_0"] if rounds else [self.estimate.cache.kv_type]

    def with_cache(self, cache: KVCacheConfig) -> MemoryEstimate:
        return dataclasses.replace(self.estimate, cache=cache)


class RejectReason(enum.IntEnum):
    """Why a plan is ruled out, from the mildest reason to the gravest."""

    NONE = enum.auto()
    ROUNDS_TARGET = enum.auto()
    SLOWS_TARGET = enum.auto()
    WASTEFUL = enum.auto()
    NOT_FREE = enum.auto()
    TOO_LARGE = enum.auto()


@dataclass(frozen=True)
class Placement:
    """`seconds` is the expected time of a token, and `host` the bytes of main memory.

    `excess` is by how much layers that were asked for overfill their devices. The `projector`'s
    bytes are on the CPU unless there is a `projector_gpu`.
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
        for placement in (self.target, *self.drafts):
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
    """All plans that were weighed, the chosen one first."""

    def rank(plan: Placement) -> tuple[float, ...]:
        cache = plan.target.estimate.cache
        cost = plan.seconds * (_SHORT_CONTEXT if cache.size < _USUAL_CONTEXT else 1)
        cost *= _ROUNDED_CACHE if cache.kv_type != target.kv_types[0] else 1
        cost *= _PROJECTOR_ON_CPU if plan.projector and not plan.projector_gpu else 1
        return plan.reject_reason, plan.excess, round(cost, 9), -cache.size

    bare = sorted(_plans(target, (), machine), key=rank)
    if bare[0].reject_reason != RejectReason.NONE:
        raise _refusal(target, bare, machine)
    if not drafts:
        return bare
    required = any(draft.required for draft in drafts)
    asked_for = required or any(draft.layers not in ("auto", 0) for draft in drafts)
    drafted = [_beside(bare[0], p, asked_for, machine) for p in _plans(target, drafts, machine)]
    drafted.sort(key=rank)
    if asked_for and drafted[0].reject_reason == RejectReason.NONE:
        return drafted
    if required:
        needed = min(sum(placement.estimate.total for placement in plan.drafts) for plan in drafted)
        raise LoadError(
            f"The draft {' with '.join(draft.name for draft in drafts)} needs {size_text(needed)} "
            f"that is not free beside {target.name}. Choose a smaller draft or context, or none."
        )
    return sorted(bare + drafted, key=rank)


def against_head(with_head: MemoryRequest, without: MemoryRequest, machine: Machine) -> str:
    """Why a head that nobody asked for should be left out, if it should.

    Unlike a draft model it may take layers from a GPU, as it gains more than a few of those do.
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
    displaces = (
        cost_model.pass_seconds(plan.target)[0] > cost_model.pass_seconds(alone.target)[0] + 1e-9
    )
    if displaces and plan.seconds > alone.seconds:
        return "it takes GPU memory that the target needs more."
    return ""


def _plans(
    target: MemoryRequest, drafts: Sequence[MemoryRequest], machine: Machine
) -> Iterator[Placement]:
    room = {device: device.free - machine.reserve for device in machine.devices}
    kv_spec = target.estimate.kv_spec
    for size, kv_type in itertools.product(target.sizes, target.kv_types):
        saves = kv_spec.window_values > 0 and kv_spec.window_cells < size
        for placements, left in _draft_placements(drafts, size, room):
            for windowed in (False, True) if saves else (False,):
                estimate = target.with_cache(KVCacheConfig(size, kv_type, windowed))
                for placement in fit(estimate, left, target.layers, target.cpu_experts):
                    yield _weigh(placement, placements, target, machine)


def _draft_placements(
    drafts: Sequence[MemoryRequest], size: int, room: Room
) -> Iterator[tuple[tuple[ModelPlacement, ...], Room]]:
    """With the room that they leave. A cascade's caches shrink alike, and its last go first."""
    if not drafts:
        yield (), room
        return
    longest = min(size, max(draft.sizes[-1] for draft in drafts))
    sizes = [longest, *(shorter for shorter in _DRAFT_CONTEXTS if shorter < longest)]
    local = [device for device in room if not device.remote]
    on_gpu = range(len(drafts) if local else 0, -1, -1)
    kinds = range(max(len(draft.kv_types) for draft in drafts))
    for count, most, kind in itertools.product(on_gpu, sizes, kinds):
        placements, left = [], dict(room)
        for index, draft in enumerate(drafts):
            cache = KVCacheConfig(min(most, draft.sizes[-1]), draft.kv_types[: kind + 1][-1])
            layers = 0 if draft.layers == "auto" and index >= count else draft.layers
            [placement] = fit(draft.with_cache(cache), {d: left[d] for d in local}, layers, 0)
            if layers == "auto" and not placement.is_off_cpu:
                break
            memory = placement.memory()
            left = {device: free - memory.get(device, 0) for device, free in left.items()}
            placements.append(placement)
        else:
            yield tuple(placements), left


def _weigh(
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

    def on_host() -> int:
        unified = sum(taken[device] for device in machine.devices if device.unified)
        return taken[None] + max(0, unified - machine.carve_out)

    # A model that fits only without its projector can still be given text.
    for_text, projector_gpu = on_host(), None
    if memory_request.projector and target.offload.layers:
        spare = {d: d.free - machine.reserve - taken[d] for d in machine.devices if not d.remote}
        roomy = (device for device in spare if spare[device] >= memory_request.projector)
        projector_gpu = max(roomy, key=spare.__getitem__, default=None)
    taken[projector_gpu] += memory_request.projector
    host, least_size = on_host(), memory_request.sizes[0]
    excess = sum(max(0, n - d.free + machine.reserve) for d, n in taken.items() if d)
    size, reject_reason = target.estimate.cache.size, RejectReason.NONE
    share = _CACHE_SHARE if size <= _USUAL_CONTEXT else _CACHE_SHARE / 2
    if (host if memory_request.projector_must_fit else for_text) > HOST_SHARE * machine.memory:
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


def _beside(alone: Placement, plan: Placement, asked_for: bool, machine: Machine) -> Placement:
    """No draft changes what the target writes, and one that nobody asked for costs it nothing."""
    ours, before, reasons = plan.target, alone.target, [plan.reject_reason]
    if ours.estimate.cache.kv_type != before.estimate.cache.kv_type:
        reasons.append(RejectReason.ROUNDS_TARGET)
    if not asked_for:
        slower = cost_model.pass_seconds(ours)[0] > cost_model.pass_seconds(before)[0] + 1e-9
        if slower or ours.offload.layers < before.offload.layers:
            reasons.append(RejectReason.SLOWS_TARGET)
        # What a GPU holds is never swapped out, but what the CPU reads would be.
        if plan.host > machine.free and not all(
            placement.is_off_cpu for placement in (ours, *plan.drafts)
        ):
            reasons.append(RejectReason.NOT_FREE)
    return dataclasses.replace(plan, reject_reason=max(reasons))


def _refusal(target: MemoryRequest, plans: Sequence[Placement], machine: Machine) -> LoadError:
    needed = min(plan.target.estimate.total for plan in plans)
    apart = [max(0, d.free - machine.reserve) for d in machine.devices if not d.unified]
    on_gpus = sum(apart) + machine.carve_out
    return LoadError(
        f"{target.name} needs {size_text(needed)} with its cache, and there is room for "
        f"{size_text(HOST_SHARE * machine.memory)} in main memory"
        + (f" and {size_text(on_gpus)} on GPUs" if on_gpus else "")
        + ". Choose a smaller model, quantisation or context, or add a worker with --rpc."
    )
