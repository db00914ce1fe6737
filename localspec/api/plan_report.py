"""A model's load plan as plain data, which `localspec show` prints."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from localspec.backend.ffi.layout import Offload
from localspec.backend.kernels import Kernels
from localspec.loading.growth import GrowthPlanner
from localspec.loading.load_plan import LoadPlan, ModelPlan
from localspec.loading.placement.cost_model import pass_seconds
from localspec.loading.placement.explain import alternatives
from localspec.options import load_options
from localspec_registry import pairing
from localspec_registry.library import Library
from localspec_registry.pairing import distilled


def kernels_text(ours: Kernels | None, share: float) -> str:
    """Says whose CPU kernels a model runs on."""
    # Rounded down, since the promise of the same text needs all of the weights.
    return f"{ours.name}, {int(100 * share)}% of the weights" if ours else "llama.cpp's"


def report(
    model: str, keywords: Mapping[str, Any], installed: Library | None = None
) -> dict[str, Any]:
    """What `load` would do with these keywords. The keys are those of `show --json`."""
    draft = keywords.get("draft", "auto")
    options = load_options({name: value for name, value in keywords.items() if name != "draft"})
    unplaced = LoadPlan.of(model, draft, options, installed=installed).with_draft_that_fits()
    plan = unplaced.placed()
    [seconds] = pass_seconds(plan.placement.target, threads=plan.target.settings.threads)
    record = distilled.record_of(plan.head.model) if plan.head else None
    return {
        "version": 1,
        "tokens_per_second": round(1 / seconds, 1),
        "models": [
            _model_row(plan.target, "target"),
            *_head_rows(plan),
            *(_model_row(part, "draft") for part in plan.drafts),
        ],
        "states": _states_row(plan, options["parallel"]),
        "context_limit": GrowthPlanner(unplaced, plan).limit(plan, loaded=False),
        "head": plan.head and pairing.check_match(plan.target.model, plan.head.model).reason,
        "distilled": record and dataclasses.asdict(record),
        "projector": plan.target.extra_files.projector,
        "projector_bytes": plan.placement.projector,
        "projector_place": plan.placement.projector_place,
        "memory": _memory_rows(plan),
        "rivals": [dataclasses.asdict(each) for each in alternatives(plan.placements)],
        "notices": plan.notes,
    }


def _model_row(part: ModelPlan, role: str) -> dict[str, Any]:
    estimate, offload = part.memory_request.estimate, part.offload
    on_cpu = offload.layers < len(estimate.layers) or offload.cpu_experts
    return {
        "role": role,
        "name": part.model.name,
        "context": part.settings.size,
        "kv_type": part.settings.kv_type,
        "window_sized": part.settings.windowed,
        "cache_bytes": estimate.cache_bytes,
        "bytes": estimate.total - estimate.head_bytes,
        "place": part.where,
        "gpu_layers": offload.layers,
        "cpu_experts": offload.cpu_experts,
        "kernels": kernels_text(part.kernels, estimate.kernel_share) if on_cpu else None,
    }


def _states_row(plan: LoadPlan, parallel: int) -> dict[str, Any] | None:
    estimate = plan.target.memory_request.estimate
    if not (states := estimate.kv_spec.states):
        return None
    return {
        "bytes": estimate.state_bytes,
        "rollback_tokens": states.rollback_tokens if states.rollback.snapshots else None,
        "most_replies": plan.with_most_states(parallel, plan.machine).target.settings.parallel,
    }


def _head_rows(plan: LoadPlan) -> list[dict[str, Any]]:
    target = plan.target
    if not (plan.head and (estimate := target.memory_request.estimate.cached_head)):
        return []
    last = Offload(tuple((d, len(estimate.layers)) for d, _ in target.offload.shares[-1:]))
    request = dataclasses.replace(target.memory_request, estimate=estimate)
    settings = dataclasses.replace(target.settings, windowed=False)
    model = plan.head.model
    head = dataclasses.replace(
        target, model=model, settings=settings, memory_request=request, offload=last
    )
    return [_model_row(head, "head")]


def _memory_rows(plan: LoadPlan) -> list[dict[str, Any]]:
    placement, machine = plan.placement, plan.machine
    taken = placement.on_devices()
    rows = [(d.name, taken[d.name], d.free, machine.reserve) for d in machine.devices]
    rows.append(("main", placement.host, machine.free, 0))
    return [dict(zip(("name", "bytes", "free", "reserve"), row, strict=True)) for row in rows]
