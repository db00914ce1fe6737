"""Everything that is settled before a load: which models, what they need, and where they go."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from localspec.backend import kernels
from localspec.backend.context import memory_estimate
from localspec.backend.context.params import ContextSettings
from localspec.backend.ffi.layout import Device, MemoryEstimate, Offload
from localspec.backend.kernels import Kernels
from localspec.backend.model import projector
from localspec.backend.rpc import client
from localspec.errors import LoadError, OptionError
from localspec.loading import hardware, integrated, metal
from localspec.loading.extra_files import ExtraFiles
from localspec.loading.placement import explain, search
from localspec.loading.placement.layers import ModelPlacement
from localspec.loading.placement.search import CONTEXTS, Machine, MemoryRequest, Placement
from localspec.options import LoadOptions
from localspec_registry import library, pairing
from localspec_registry.library import LocalModel, ModelName
from localspec_registry.metadata import model_arch
from localspec_registry.metadata.model_arch import ModelArch
from localspec_registry.progress import Progress, Report, ignore

Draft = ModelName | Sequence[ModelName] | None
# Buffers are measured for the first context and for this one, and grow in a line beyond it.
_MEASURED_CONTEXT = 32768
# The shares of the free memory to plan with, in turn, while allocation fails.
_STEPS_DOWN = (1.0, 0.85, 0.7, 0.5, 0.25, 0.0)


@dataclass(frozen=True)
class ModelPlan:
    """One model of the pair or cascade. Its context may grow to `longest` tokens.

    `thread_choices` are the numbers of threads to try for it, the one in its settings first.
    """

    model: LocalModel
    settings: ContextSettings
    memory_request: MemoryRequest
    kernels: Kernels | None
    longest: int
    offload: Offload = dataclasses.field(default_factory=Offload)
    extra_files: ExtraFiles = dataclasses.field(default_factory=ExtraFiles)
    thread_choices: tuple[int, ...] = ()

    @property
    def where(self) -> str:
        return self.offload.describe(self.memory_request.estimate)

    @property
    def placement(self) -> ModelPlacement:
        return ModelPlacement(self.memory_request.estimate, self.offload)


@dataclass(frozen=True)
class HeadPlan:
    """A trained draft head. Its memory is in the target's footprint."""

    model: LocalModel
    required: bool
    arch: ModelArch


@dataclass(frozen=True)
class LoadPlan:
    """Once it is `placed`, `plans` has all that were weighed, the chosen one first."""

    target: ModelPlan
    drafts: tuple[ModelPlan, ...]
    machine: Machine
    notes: tuple[str, ...]
    placements: tuple[Placement, ...] = ()
    head: HeadPlan | None = None

    @property
    def placement(self) -> Placement:
        return self.placements[0]

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.machine.devices

    @classmethod
    def of(
        cls,
        name: ModelName,
        draft: Draft,
        options: LoadOptions,
        report: Report = ignore,
        installed: library.Library | None = None,
    ) -> "LoadPlan":
        installed = installed or library.scan()
        target = library.resolve(name, installed)
        if target.info.unfit:
            raise LoadError(f"{target.name} is {target.info.unfit}. Choose a language model.")
        report(Progress("check", target.name))
        drafts = _drafts(target, draft, installed)
        found = [
            device
            for endpoint in dict.fromkeys(options["rpc"] or ())
            for device in client.connect(endpoint)
        ]
        gpus, notes = integrated.usable_gpus(options)
        found += metal.with_real_free_memory(gpus, target.path)

        trained, asked = _trained(target, CONTEXTS[0]), options["context"]
        automatic = sorted({min(size, trained) for size in CONTEXTS})
        sizes = [asked] if isinstance(asked, int) else automatic
        longest = asked if isinstance(asked, int) else trained
        largest = max(sizes[-1], min(longest, _MEASURED_CONTEXT))
        if sizes[0] > trained:
            notes.append(f"{target.name} was trained on {trained} tokens, and may ramble beyond.")
        if draft == "auto" and not drafts:
            notes.append(_no_draft(target, installed))
        choices = (options["threads"],) if options["threads"] else hardware.thread_choices()
        ours = kernels.start() if options["kernels"] == "auto" else None

        def model_plan(model: LocalModel, verifies: bool) -> ModelPlan:
            limit = longest if verifies else _trained(model, longest)
            own = tuple(min(size, limit) for size in sizes)
            layers = options["gpu_layers"] if verifies else options["draft_gpu_layers"]
            may_round = options["kv_type"] == "auto"
            cache = "f16" if may_round else options["kv_type"], options["flash_attention"]
            settings = ContextSettings(own[0], choices[0], *cache, verifies, options["parallel"])
            extra_files = ExtraFiles.of(model, options) if verifies else ExtraFiles()
            settings = dataclasses.replace(settings, has_projector=bool(extra_files.projector))
            for_gpu = bool(found) and layers != 0
            needs = memory_estimate.measure(
                model.path, settings, min(largest, limit), ours, for_gpu, extra_files.adapters
            )
            experts, required = options["cpu_experts"], draft != "auto"
            images = projector.memory_for(extra_files.projector) if extra_files.projector else 0
            memory_request = MemoryRequest(
                model.name, needs, own, may_round, layers, experts, required, images
            )
            return ModelPlan(
                model, settings, memory_request, ours, limit, Offload(), extra_files, choices
            )

        def with_head(alone: ModelPlan, model: LocalModel) -> ModelPlan:
            if options["rpc"]:
                raise LoadError("A head cannot run beside a worker. Choose a draft model.")
            for_gpu = bool(found) and options["gpu_layers"] != 0
            paths = target.path, model.path
            needs = memory_estimate.measure_head(*paths, alone.settings, largest, ours, for_gpu)
            return _with_head(alone, needs)

        verifier, model_plans, head = model_plan(target, True), [], None
        notes += verifier.extra_files.notes
        for model in drafts:
            try:
                if pairing.is_head(model):
                    verifier = with_head(verifier, model)
                    head = HeadPlan(model, draft != "auto", model_arch.describe(model.path))
                else:
                    model_plans.append(model_plan(model, False))
            except LoadError as error:
                if draft != "auto":
                    raise
                notes.append(f"The draft {model.name} is left out. {error}")
            if draft == "auto" and (head or model_plans):
                break
        memory, free = hardware.total_memory(), hardware.available_memory()
        reserve, carve_out = options["gpu_reserve"] << 20, hardware.carve_out(found)
        machine = Machine(tuple(found), memory, free, reserve, carve_out)
        return cls(verifier, tuple(model_plans), machine, tuple(notes), head=head)

    def with_threads(self, threads: int) -> "LoadPlan":
        """All models get the same number, since OpenMP ends and starts threads at each change."""
        target, *drafts = (
            dataclasses.replace(each, settings=dataclasses.replace(each.settings, threads=threads))
            for each in (self.target, *self.drafts)
        )
        return dataclasses.replace(self, target=target, drafts=tuple(drafts))

    def without_head(self, reason: str) -> "LoadPlan":
        assert self.head
        notes = (*self.notes, f"The draft head {self.head.model.name} is left out: {reason}")
        return dataclasses.replace(
            self, target=_with_head(self.target, None), notes=notes, head=None
        )

    def placed(self, share: float = 1.0) -> "LoadPlan":
        """With each model's cache and offload, if only `share` of all free memory is trusted."""
        trusted = tuple(dataclasses.replace(d, free=int(share * d.free)) for d in self.devices)
        free = self.machine.free
        machine = dataclasses.replace(self.machine, devices=trusted, free=int(share * free))
        requests = self.target.memory_request, [draft.memory_request for draft in self.drafts]
        if self.head and not self.head.required:
            bare = _with_head(self.target, None).memory_request
            if reason := search.against_head(self.target.memory_request, bare, machine):
                return self.without_head(reason).placed(share)
        plans = search.place(*requests, machine)
        model_plans, notes = [], [*self.notes, *explain.notices(plans, *requests, machine)]
        notes += explain.memory_notices(plans, *requests, self.machine)
        placements = plans[0].target, *plans[0].drafts
        # The drafts have no seats where they are left out.
        for model_plan, placement in zip((self.target, *self.drafts), placements, strict=False):
            ours, memory = model_plan.kernels, placement.memory()
            unified = sum(size for device, size in memory.items() if device and device.unified)
            free -= memory[None] + max(0, unified - machine.carve_out)
            if placement.is_off_cpu:
                ours = None
            elif ours and free < 0:
                # Packed weights are private memory, which the system could only swap out.
                ours = None
                notes.append(
                    f"Too little memory is free to repack {model_plan.model.name}, so it runs on "
                    "llama.cpp's slower kernels. Close other programs, or choose a smaller model."
                )
            settings = dataclasses.replace(model_plan.settings, **vars(placement.estimate.cache))
            memory_request = dataclasses.replace(
                model_plan.memory_request, estimate=placement.estimate
            )
            model_plans.append(
                dataclasses.replace(
                    model_plan,
                    settings=settings,
                    memory_request=memory_request,
                    kernels=ours,
                    offload=placement.offload,
                )
            )
        drafts = tuple(model_plans[1:])
        return LoadPlan(model_plans[0], drafts, self.machine, tuple(notes), tuple(plans), self.head)

    def attempts(self) -> Iterator["LoadPlan"]:
        """The placed survey, and then ever smaller ones for when allocation fails."""
        tried: list[object] = []
        for share in _STEPS_DOWN:
            plan = self.placed(share)
            model_plans = [
                (model_plan.where, model_plan.settings)
                for model_plan in (plan.target, *plan.drafts)
            ]
            if (model_plans, plan.head) in tried:
                continue
            if tried:
                note = (
                    f"Allocation failed for the first plan, so the target runs on "
                    f"{plan.target.where}, with a context of {plan.target.settings.size:,} tokens."
                )
                plan = dataclasses.replace(plan, notes=(*plan.notes, note))
            tried.append((model_plans, plan.head))
            yield plan


def _with_head(target: ModelPlan, head: MemoryEstimate | None) -> ModelPlan:
    needs = dataclasses.replace(target.memory_request.estimate, head=head)
    return dataclasses.replace(
        target, memory_request=dataclasses.replace(target.memory_request, estimate=needs)
    )


def _trained(model: LocalModel, default: int) -> int:
    """No text fits in less than two tokens, so such a figure says nothing."""
    return model.info.trained_context if model.info.trained_context > 1 else default


def _drafts(target: LocalModel, draft: Draft, installed: library.Library) -> list[LocalModel]:
    """For "auto", the candidates: the first that loads is taken."""
    if draft == "auto":
        return pairing.usable(target, installed)
    names = [draft] if isinstance(draft, str | os.PathLike) else [] if draft is None else draft
    if not isinstance(names, list | tuple):
        raise OptionError(f'draft must be "auto", None, a model or a list, not {draft!r:.60}.')
    drafts = [pairing.resolve_draft(target, name, installed) for name in names]
    for model in drafts:
        pairing.require_match(target, model)
    if sum(map(pairing.is_head, drafts)) > 1:
        raise OptionError("draft may name only one head. Keep one, beside any draft models.")
    return drafts


def _no_draft(target: LocalModel, installed: library.Library) -> str:
    better = pairing.better_in_catalog(target, installed)
    advice = f" For more speed: localspec pull {better.name}" if better else ""
    return f"No installed model can draft for {target.name}, so it speculates by lookup.{advice}"
