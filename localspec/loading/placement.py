"""Which layers of the target and the drafts go on which device. A pure function of sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from localspec.backend.layout import Device, Footprint, Offload
from localspec.errors import LoadError
from localspec_registry.progress import size_text

# Left free on each GPU for its driver and the desktop, and on the host for everything else.
GPU_RESERVE = 600 << 20
HOST_SHARE = 0.9
# A pass is bound by memory bandwidth, of which a laptop's GPU has about this many times more.
_GPU_ADVANTAGE = 5.0
_DRAFT_PASSES_A_STEP = 3

Layers = int | Literal["auto", "all"]


@dataclass(frozen=True)
class Placement:
    """A draft's offload is None where it is dropped. `notes` are for the user."""

    target: Offload
    drafts: tuple[Offload | None, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Demand:
    """A model that wants memory. One that is `required` is never dropped."""

    name: str
    footprint: Footprint
    layers: Layers = "auto"
    required: bool = True
    cpu_experts: Layers = "auto"


def place(
    target: Demand, drafts: Sequence[Demand], devices: Sequence[Device], host_memory: int
) -> Placement:
    """`devices` lists workers first. The target fills the last device first."""
    room = {device: device.free - GPU_RESERVE for device in devices}
    host = HOST_SHARE * host_memory
    offload = _fill(target, room)
    if on_host(target.footprint, offload) > host:
        spare = sum(max(0, free) for device, free in room.items() if not device.unified)
        raise LoadError(
            f"{target.name} needs {size_text(target.footprint.total)} with its cache, and there "
            f"is room for {size_text(host)} in main memory"
            + (f" and {size_text(spare)} on GPUs" if spare else "")
            + ". Choose a smaller model, quantisation or context, or add a worker with --rpc."
        )
    placed: list[Offload | None] = []
    notes = []
    for draft in drafts:
        on_gpu = _fill(draft, {device: free for device, free in room.items() if not device.remote})
        rest = {d: free - _on_device(draft.footprint, on_gpu, d) for d, free in room.items()}
        squeezed = _fill(target, rest)
        if draft.layers == "auto" and not _earns_gpu(
            target, draft, on_gpu, offload, squeezed, rest
        ):
            on_gpu, rest, squeezed = Offload(), room, offload
        needed = on_host(draft.footprint, on_gpu)
        if on_host(target.footprint, squeezed) + needed > host:
            lack = f"{draft.name} needs {size_text(needed)} that is not free beside {target.name}"
            if draft.required:
                raise LoadError(f"The draft {lack}. Choose a smaller draft or context, or none.")
            notes.append(f"The draft {lack}, so it is left out.")
            placed.append(None)
            continue
        if draft.layers == "auto" and not on_gpu.layers and any(not d.remote for d in devices):
            notes.append(f"The draft {draft.name} runs on the CPU: the target needs the GPU more.")
        room, offload, host = rest, squeezed, host - needed
        placed.append(on_gpu)
    count = len(target.footprint.layers)
    if devices and target.layers == "auto" and offload.layers < count:
        notes.append(f"{offload.layers} of {count} layers of {target.name} fit in GPU memory.")
    if not devices and target.layers not in ("auto", 0):
        notes.append("There is no GPU for gpu_layers to use; see `localspec doctor`.")
    return Placement(offload, tuple(placed), tuple(notes))


def _fill(demand: Demand, room: dict[Device, int]) -> Offload:
    """As many layers as fit; or as many as were asked for, spread by room if they do not."""
    experts, asked = demand.footprint.experts, demand.cpu_experts
    kept = 0 if asked == "auto" or not any(experts) else len(experts)
    kept = min(kept, asked) if isinstance(asked, int) and asked >= 0 else kept
    remaining = _sizes(demand.footprint, kept)
    if isinstance(demand.layers, int) and demand.layers >= 0:
        del remaining[: max(0, len(remaining) - demand.layers)]
    wanted = len(remaining)
    counts = dict.fromkeys(room, 0)
    for device in reversed(room):
        free = room[device] - demand.footprint.compute
        while remaining and remaining[-1] <= free:
            free -= remaining.pop()
            counts[device] += 1
    workers = sum(device.remote for device in room)
    # A number of layers is an order. So is a worker: whoever names one expects it to be used.
    unused = any(device.remote and not count for device, count in counts.items())
    if room and ((demand.layers != "auto" and remaining) or (workers and unused and not remaining)):
        counts = _spread(wanted, room)
    shares = tuple((device, count) for device, count in counts.items() if count)
    return Offload(shares, kept if shares else 0)


def _sizes(footprint: Footprint, kept: int) -> list[int]:
    return [
        size - (footprint.experts[n] if n < kept else 0) for n, size in enumerate(footprint.layers)
    ]


def _spread(layers: int, room: dict[Device, int]) -> dict[Device, int]:
    counts = {}
    total = sum(max(free, 1) for free in room.values())
    for device, free in room.items():
        counts[device] = round(layers * max(free, 1) / total)
        layers, total = layers - counts[device], total - max(free, 1)
    return counts


def _earns_gpu(
    target: Demand,
    draft: Demand,
    on_gpu: Offload,
    alone: Offload,
    squeezed: Offload,
    room: dict[Device, int],
) -> bool:
    """Whether a step is shorter with the draft on the GPU, for the target layers it displaces."""
    if on_gpu.layers < len(draft.footprint.layers):
        return False
    if any(_on_device(target.footprint, squeezed, d) > max(0, room[d]) for d, _ in on_gpu.shares):
        return False
    lost = _pass_cost(target.footprint, squeezed) - _pass_cost(target.footprint, alone)
    saved = _pass_cost(draft.footprint, Offload()) - _pass_cost(draft.footprint, on_gpu)
    # A verifying pass has several rows, and on a CPU they cost about as much again as the first.
    return _DRAFT_PASSES_A_STEP * saved > 2 * lost


def _pass_cost(footprint: Footprint, offload: Offload) -> float:
    split = len(footprint.layers) - offload.layers
    return sum(footprint.layers[:split]) + sum(footprint.layers[split:]) / _GPU_ADVANTAGE


def _on_device(footprint: Footprint, offload: Offload, wanted: Device) -> int:
    start = len(footprint.layers) - offload.layers
    for device, count in offload.shares:
        if device == wanted:
            return (
                sum(_sizes(footprint, offload.cpu_experts)[start : start + count])
                + footprint.compute
            )
        start += count
    return 0


def on_host(footprint: Footprint, offload: Offload) -> int:
    """Unified memory is the host's, so what lies there counts here, once."""
    apart = [device for device, _ in offload.shares if not device.unified]
    moved = sum(_on_device(footprint, offload, device) - footprint.compute for device in apart)
    return footprint.total - moved + (footprint.tied if apart else 0)
