"""`localspec show`."""

import dataclasses
from typing import TYPE_CHECKING, Any

from localspec.backend.ffi.layout import Offload
from localspec.options import load_options
from localspec_registry import pairing
from localspec_registry.progress import size_text
from localspec_tui import figures
from localspec_tui.cli.loads import required, with_settings
from localspec_tui.cli.output import print_json, print_table, say
from localspec_tui.cli.parameters import AsJson, Loading, OptionalModel, loads_a_model

if TYPE_CHECKING:
    from localspec.loading.load_plan import LoadPlan, ModelPlan


@loads_a_model
def show(loading: Loading, model: OptionalModel = None, as_json: AsJson = False) -> None:
    """Show where a model would go and why, without loading it."""
    model, loading = with_settings(model, loading)
    if as_json:
        print_json(_report(required(model), loading))
    else:
        print_plan(required(model), loading)


def print_plan(model: str, loading: Loading) -> None:
    report = _report(model, loading)
    print_table(
        ("ROLE", "MODEL", "CONTEXT", "CACHE", "MEMORY", "PLACE", "CPU KERNELS"),
        (
            (
                *(each["role"], each["name"], f"{each['context']:,}"),
                f"{size_text(each['cache_bytes'])}, {each['kv_type']}"
                + (", window-sized" if each["window_sized"] else ""),
                *(size_text(each["bytes"]), each["place"], each["kernels"] or "-"),
            )
            for each in report["models"]
        ),
    )
    if report["context_limit"] > report["models"][0]["context"]:
        say(f"\nThe context grows as needed, up to {report['context_limit']:,} tokens.")
    if report["head"]:
        say(f"\nThe head is {report['head']}.")
    if report["projector"]:
        say(
            f"\nIt reads images with {report['projector']}, which is loaded for the first one. "
            f"It takes about {size_text(report['projector_bytes'])} on {report['projector_place']}."
        )
    say()
    print_table(
        ("MEMORY", "PLANNED", "FREE", "RESERVE"),
        (
            (each["name"], *(size_text(each[key]) for key in ("bytes", "free", "reserve")))
            for each in report["memory"]
        ),
    )
    if alternatives := report["rivals"]:
        say("\nThe best plan with each other choice. Times are estimated from sizes, not measured.")
        print_table(
            ("WITH", "TIME A TOKEN", "TARGET ON", "WHY NOT"),
            ((r["choice"], f"{r['time']:.2f}×", r["place"], r["why_not"]) for r in alternatives),
        )
    if report["notices"]:
        say("\n" + "\n".join(report["notices"]))


def _report(model: str, loading: Loading) -> dict[str, Any]:
    from localspec.loading.growth import GrowthPlanner
    from localspec.loading.load_plan import LoadPlan
    from localspec.loading.placement.explain import alternatives

    draft = loading.pop("draft", "auto")
    unplaced = LoadPlan.of(model, draft, load_options(loading))
    survey = unplaced.placed()
    return {
        "version": 1,
        "models": [
            _member(survey.target, "target"),
            *_head(survey),
            *(_member(member, "draft") for member in survey.drafts),
        ],
        "context_limit": GrowthPlanner(unplaced, survey).limit(survey, loaded=False),
        "head": survey.head and pairing.check_match(survey.target.model, survey.head.model).reason,
        "projector": survey.target.extra_files.projector,
        "projector_bytes": survey.placement.projector,
        "projector_place": survey.placement.projector_place,
        "memory": _memory(survey),
        "rivals": [dataclasses.asdict(rival) for rival in alternatives(survey.placements)],
        "notices": survey.notes,
    }


def _member(member: "ModelPlan", role: str) -> dict[str, Any]:
    estimate, offload = member.memory_request.estimate, member.offload
    on_cpu = offload.layers < len(estimate.layers) or offload.cpu_experts
    return {
        "role": role,
        "name": member.model.name,
        "context": member.settings.size,
        "kv_type": member.settings.kv_type,
        "window_sized": member.settings.windowed,
        "cache_bytes": estimate.cache_bytes,
        "bytes": estimate.total - estimate.head_bytes,
        "place": member.where,
        "gpu_layers": offload.layers,
        "cpu_experts": offload.cpu_experts,
        "kernels": figures.kernels(member.kernels, estimate.kernel_share) if on_cpu else None,
    }


def _head(survey: "LoadPlan") -> list[dict[str, Any]]:
    target = survey.target
    if not (survey.head and (estimate := target.memory_request.estimate.cached_head)):
        return []
    last = Offload(tuple((d, len(estimate.layers)) for d, _ in target.offload.shares[-1:]))
    demand = dataclasses.replace(target.memory_request, estimate=estimate)
    settings = dataclasses.replace(target.settings, windowed=False)
    model = survey.head.model
    head = dataclasses.replace(
        target, model=model, settings=settings, memory_request=demand, offload=last
    )
    return [_member(head, "head")]


def _memory(survey: "LoadPlan") -> list[dict[str, Any]]:
    plan, machine = survey.placement, survey.machine
    taken = plan.on_devices()
    rows = [(d.name, taken[d.name], d.free, machine.reserve) for d in machine.devices]
    rows.append(("main", plan.host, machine.free, 0))
    return [dict(zip(("name", "bytes", "free", "reserve"), row, strict=True)) for row in rows]
