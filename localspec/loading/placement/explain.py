"""Puts a placement into words: notices for the user, and why each alternative lost."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from localspec.loading.placement.search import (
    CONTEXTS,
    Machine,
    MemoryRequest,
    Placement,
    RejectReason,
    place,
)
from localspec_registry.progress import size_text

# The system can find about so much more than it reports as free, before swapping is noticeable.
_SPARED_BY_THE_SYSTEM = 1 << 30
_REJECT_REASONS = {
    RejectReason.SLOWS_TARGET: "takes GPU memory that the target needs",
    RejectReason.WASTEFUL: "takes much main memory that nobody asked for",
    RejectReason.NOT_FREE: "needs more main memory than is free",
    RejectReason.TOO_LARGE: "does not fit in memory",
}


@dataclass(frozen=True)
class Alternative:
    """The best placement with a `choice` that the chosen one did not make.

    `time` is relative to the chosen one's.
    """

    choice: str
    place: str
    time: float
    why_not: str


def alternatives(plans: Sequence[Placement]) -> list[Alternative]:
    """The runner-up for each choice. `plans` are ranked, with the chosen one first."""
    best: dict[tuple[int, str], Placement] = {}
    chosen = plans[0]
    for plan in plans:
        for choice in enumerate(_choices(plan)):
            known = best.setdefault(choice, plan)
            # The user can allow a q8_0 cache, so a far faster placement that needs one is shown.
            held_back = (
                plan.reject_reason == RejectReason.QUANTISES_KV and plan.excess <= known.excess
            )
            if held_back and known is not chosen and plan.seconds < 0.85 * known.seconds:
                best[choice] = plan
    return [
        Alternative(choice, _where(plan), plan.seconds / chosen.seconds, _why_not(plan, chosen))
        for (_, choice), plan in sorted(best.items(), key=lambda item: item[0][0])
        if plan is not chosen
    ]


def notices(
    plans: Sequence[Placement],
    target: MemoryRequest,
    drafts: Sequence[MemoryRequest],
    machine: Machine,
) -> Iterator[str]:
    """What the user should know about the first of the ranked `plans`."""
    plan, name = plans[0], target.name
    estimate, offload = plan.target.estimate, plan.target.offload
    cache, count = estimate.cache, len(estimate.layers)
    if machine.devices and target.layers == "auto" and offload.layers < count:
        yield f"{offload.layers} of {count} layers of {name} fit in GPU memory."
    if offload.cpu_experts and target.cpu_experts == "auto":
        yield f"{name} keeps the experts of {offload.cpu_experts} of {count - 1} layers on the CPU."
    if not machine.devices and target.layers not in ("auto", 0):
        yield "There is no GPU for gpu_layers to use; see `localspec doctor`."
    if plan.excess:
        yield (
            f"The layers asked for take {size_text(plan.excess)} more than is free beside "
            "gpu_reserve. If the load fails or is slow, lower gpu_layers or draft_gpu_layers."
        )
    if cache.kv_type != target.kv_types[0]:
        yield (
            f"To fit, {name} keeps its cache as q8_0, which can change its words a little. "
            "Set kv_type to f16 to prevent that."
        )
    has_gpu = any(not device.remote for device in machine.devices)
    if drafts and not plan.drafts:
        reason = _why_left_out(plans, may_use_gpu=has_gpu and drafts[0].layers == "auto")
        yield f"The draft {drafts[0].name} is left out: {reason}."
    for draft, placement in zip(drafts, plan.drafts, strict=False):
        if has_gpu and draft.layers == "auto" and not placement.offload.layers:
            yield f"The draft {draft.name} runs on the CPU: the GPU has no room for it."
        if (size := placement.estimate.cache.size) < min(cache.size, draft.sizes[-1]):
            yield f"To save memory, the draft {draft.name} rests beyond {size:,} tokens of text."

    # The rest is about main memory that other programs hold.
    size, free, on_devices = cache.size, size_text(machine.free), plan.on_devices()
    is_unified = any(device.unified and on_devices[device.name] for device in machine.devices)
    needed = plan.host - plan.projector_on_host
    if is_unified and needed > machine.free + _SPARED_BY_THE_SYSTEM:
        yield (
            f"{name} needs {size_text(needed)} and {free} is free, so the machine may swap or a "
            "reply may fail. Close other programs or models, or choose a smaller model."
        )
    elif size == CONTEXTS[0] and any(other.host > machine.free for other in plans):
        [if_free, *_] = place(target, drafts, dataclasses.replace(machine, free=machine.memory))
        if if_free.target.estimate.cache.size > size and if_free.host > machine.free:
            yield (
                f"Only {free} of memory is free, so {name} starts with a context of {size:,} "
                "tokens. Close other programs to let it grow further."
            )


def _choices(plan: Placement) -> list[str]:
    """The placement's answer to each of five questions, always in the same order."""
    cache, offload = plan.target.estimate.cache, plan.target.offload
    draft = "no draft model"
    if plan.drafts:
        draft = f"the draft on the {'GPU' if plan.drafts[0].offload.layers else 'CPU'}"
    return [
        draft,
        f"a context of {cache.size:,}",
        f"a cache of {cache.kv_type}",
        "a window-sized cache" if cache.windowed else "a whole cache",
        "experts on the CPU" if offload.cpu_experts else "whole layers",
    ]


def _where(plan: Placement) -> str:
    return plan.target.offload.describe(plan.target.estimate)


def _why_not(plan: Placement, chosen: Placement) -> str:
    ours, theirs = plan.target.estimate.cache, chosen.target.estimate.cache
    if plan.reject_reason in _REJECT_REASONS:
        return _REJECT_REASONS[plan.reject_reason]
    if plan.excess > chosen.excess:
        return "does not fit in GPU memory"
    if plan.seconds > 1.025 * chosen.seconds:
        return "slower"
    if ours.kv_type == "q8_0" and theirs.kv_type != "q8_0":
        return "rounds the target's cache; ask for it with kv_type q8_0"
    if chosen.projector_gpu and not plan.projector_gpu:
        return "leaves the projector no room on the GPU"
    return "a longer context fits" if ours.size < theirs.size else "no faster"


def _why_left_out(plans: Sequence[Placement], may_use_gpu: bool) -> str:
    lost = next(other for other in plans if other.drafts)
    if lost.reject_reason != RejectReason.NONE:
        return "too little memory is free"
    if plans[0].target.offload.layers and not lost.drafts[0].offload.layers:
        cause = "the GPU has no room for it, and " if may_use_gpu else ""
        return f"{cause}on the CPU it would not save time"
    return "it would not save time"
