"""Decides everything before a load: which models, how much memory they need, and where they go."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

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
from localspec.loading.placement import explain, search, states
from localspec.loading.placement.layers import ModelPlacement
from localspec.loading.placement.search import CONTEXTS, Machine, MemoryRequest, Placement
from localspec.options import LoadOptions
from localspec_registry import library, pairing
from localspec_registry.errors import StorageError
from localspec_registry.library import LocalModel, ModelName
from localspec_registry.metadata import model_arch
from localspec_registry.metadata.model_arch import ModelArch
from localspec_registry.pairing import borrowed
from localspec_registry.progress import Progress, Report, ignore

Draft = ModelName | Sequence[ModelName] | None
# Makes the unplaced plan of the same target from other candidate drafts, after the given notices.
_Replan = Callable[[Sequence[LocalModel], Sequence[str], Report], "LoadPlan"]
# Buffers are measured for the first context and for this one, and extrapolated beyond it.
_MEASURED_CONTEXT = 32768
# The longest chains that repay their states: those of lookup alone, and those of a draft model or a
# head that takes a pass for each token. A head that drafts a block at once gets the whole block.
_LOOKUP_CHAIN, _DRAFT_CHAIN = 5, 7
# The shares of the free memory to plan with, in turn, while allocation fails.
_RETRY_SHARES = (1.0, 0.85, 0.7, 0.5, 0.25, 0.0)
_SHORT_CHAINS = "For lack of memory, the target verifies at most"


@dataclass(frozen=True)
class ModelPlan:
    """The plan for one model: the target or a draft model.

    Its context may grow to `longest` tokens. `thread_choices` are the numbers of threads to time,
    with the default first.
    """

    model: LocalModel
    settings: ContextSettings
    memory_request: MemoryRequest
    kernels: Kernels | None
    longest: int
    offload: Offload = field(default_factory=Offload)
    extra_files: ExtraFiles = field(default_factory=ExtraFiles)
    thread_choices: tuple[int, ...] = ()

    @property
    def where(self) -> str:
        return self.offload.describe(self.memory_request.estimate)

    @property
    def placement(self) -> ModelPlacement:
        return ModelPlacement(self.memory_request.estimate, self.offload)

    def at(self, placement: ModelPlacement) -> "ModelPlan":
        """This plan with the placement's offload and KV cache."""
        return replace(
            self,
            settings=replace(self.settings, **vars(placement.estimate.cache)),
            memory_request=replace(self.memory_request, estimate=placement.estimate),
            kernels=None if placement.is_off_cpu else self.kernels,
            offload=placement.offload,
        )

    def with_states(self, sequences: int, rollback_tokens: int) -> "ModelPlan":
        """This plan for so many replies at once, with chains of so many draft tokens."""
        estimate = self.memory_request.estimate.with_states(sequences, rollback_tokens)
        return replace(
            self,
            settings=replace(self.settings, parallel=sequences, rollback_tokens=rollback_tokens),
            memory_request=replace(self.memory_request, estimate=estimate),
        )

    def with_head(self, head: MemoryEstimate | None) -> "ModelPlan":
        """This target's plan with the memory of a draft head, or of none."""
        estimate = replace(self.memory_request.estimate, head=head)
        return replace(self, memory_request=replace(self.memory_request, estimate=estimate))


@dataclass(frozen=True)
class HeadPlan:
    """The plan for a trained draft head, whose memory is in the target's estimate.

    If an automatic head cannot be used, `replan` tries its `fallbacks`, the drafts that rank next.
    """

    model: LocalModel
    required: bool
    arch: ModelArch
    fallbacks: Sequence[LocalModel] = field(compare=False)
    replan: _Replan = field(compare=False)


@dataclass(frozen=True)
class LoadPlan:
    """The plan for a target with its drafts, and the notices (`notes`) for the user.

    `of` measures the models, and `placed` then assigns them to devices. After that, `placements`
    has every placement that was considered, with the chosen one first. A recurrent target gets
    states for `sequences` replies at once, if memory allows.
    """

    target: ModelPlan
    drafts: tuple[ModelPlan, ...]
    machine: Machine
    notes: tuple[str, ...]
    placements: tuple[Placement, ...] = ()
    head: HeadPlan | None = None
    sequences: int = 1

    @property
    def placement(self) -> Placement:
        return self.placements[0]

    @property
    def models(self) -> tuple[ModelPlan, ...]:
        return self.target, *self.drafts

    @property
    def memory_requests(self) -> tuple[MemoryRequest, list[MemoryRequest]]:
        return self.target.memory_request, [draft.memory_request for draft in self.drafts]

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.machine.devices

    @property
    def longest_chain(self) -> int:
        """The most draft tokens that a recurrent target should be able to undo."""
        if not (self.head or self.drafts):
            return _LOOKUP_CHAIN
        block = self.head.arch.block_size if self.head else 0
        return block if block and not self.drafts else max(block, _DRAFT_CHAIN)

    @classmethod
    def of(
        cls,
        name: ModelName,
        draft: Draft,
        options: LoadOptions,
        report: Report = ignore,
        installed: library.Library | None = None,
    ) -> "LoadPlan":
        """The unplaced plan. No weights are loaded to make it."""
        installed = installed or library.scan()
        target = library.resolve(name, installed)
        if target.info.unfit:
            raise LoadError(f"{target.name} is {target.info.unfit}. Choose a language model.")
        report(Progress("check", target.name))
        candidates, named = _draft_candidates(target, draft, installed), draft != "auto"
        workers = dict.fromkeys(options["rpc"] or ())
        devices = [device for endpoint in workers for device in client.connect(endpoint)]
        gpus, notes = integrated.usable_gpus(options)
        devices += metal.with_real_free_memory(gpus, target.path)

        trained = target.info.context_or(CONTEXTS[0])
        if isinstance(fixed := options["context"], int):
            sizes, longest = [fixed], fixed
        else:
            sizes, longest = sorted({min(size, trained) for size in CONTEXTS}), trained
        largest = max(sizes[-1], min(longest, _MEASURED_CONTEXT))
        if sizes[0] > trained:
            notes.append(f"{target.name} was trained on {trained} tokens, and may ramble beyond.")
        if not (named or candidates):
            notes.append(_no_draft_notice(target, installed))
        threads = (options["threads"],) if options["threads"] else hardware.thread_choices()
        cpu_kernels = kernels.start() if options["kernels"] == "auto" else None
        auto_kv = options["kv_type"] == "auto"
        cache = "f16" if auto_kv else options["kv_type"], options["flash_attention"]

        def measure(model: LocalModel, is_target: bool) -> ModelPlan:
            limit = longest if is_target else model.info.context_or(longest)
            own_sizes = tuple(min(size, limit) for size in sizes)
            layers = options["gpu_layers"] if is_target else options["draft_gpu_layers"]
            extra = ExtraFiles.of(model, options) if is_target else ExtraFiles()
            settings = ContextSettings(
                own_sizes[0], threads[0], *cache, is_target, options["parallel"]
            )
            settings = replace(settings, has_projector=bool(extra.projector))
            for_gpu = bool(devices) and layers != 0
            estimate = memory_estimate.measure(
                model.path, settings, min(largest, limit), cpu_kernels, for_gpu, extra.adapters
            )
            images = projector.memory_for(extra.projector) if extra.projector else 0
            request = MemoryRequest(
                model.name,
                estimate,
                own_sizes,
                auto_kv,
                layers,
                options["cpu_experts"],
                named,
                images,
            )
            return ModelPlan(
                model, settings, request, cpu_kernels, limit, Offload(), extra, threads
            )

        def measure_head(model: LocalModel) -> MemoryEstimate:
            if workers:
                raise LoadError("A head cannot run beside a worker. Choose a draft model.")
            for_gpu = bool(devices) and options["gpu_layers"] != 0
            return memory_estimate.measure_head(
                target.path, model.path, alone.settings, largest, cpu_kernels, for_gpu
            )

        def with_drafts(
            candidates: Sequence[LocalModel], earlier_notes: Sequence[str], report: Report
        ) -> LoadPlan:
            target_plan, drafts, head, notes = alone, [], None, [*earlier_notes]
            for tried, model in enumerate(candidates, 1):
                try:
                    if pairing.is_head(model):
                        model = borrowed.in_own_file(model, report)
                        target_plan = alone.with_head(measure_head(model))
                        arch, fallbacks = model_arch.describe(model.path), candidates[tried:]
                        head = HeadPlan(model, named, arch, () if named else fallbacks, with_drafts)
                    else:
                        drafts.append(measure(model, is_target=False))
                except (LoadError, StorageError) as error:
                    if named:
                        raise
                    notes.append(f"The draft {model.name} is left out. {error}")
                if not named and (head or drafts):
                    break
            # A recurrent target is placed with the fewest states, and its drafts follow it.
            sequences = 1 if alone.memory_request.estimate.kv_spec.states else options["parallel"]
            target_plan, *drafts = (
                each.with_states(sequences, states.LEAST_ROLLBACK)
                for each in (target_plan, *drafts)
            )
            memory, free = hardware.total_memory(), hardware.available_memory()
            reserve, carve_out = options["gpu_reserve"] << 20, hardware.carve_out(devices)
            machine = Machine(tuple(devices), memory, free, reserve, carve_out)
            return cls(target_plan, tuple(drafts), machine, tuple(notes), head=head)

        alone = measure(target, is_target=True)
        return with_drafts(candidates, [*notes, *alone.extra_files.notes], report)

    def with_threads(self, threads: int) -> "LoadPlan":
        """All models get the same number, since OpenMP ends and starts threads at each change."""
        target, *drafts = (
            replace(each, settings=replace(each.settings, threads=threads)) for each in self.models
        )
        return replace(self, target=target, drafts=tuple(drafts))

    def without_head(self, reason: str) -> "LoadPlan":
        assert self.head
        notes = (*self.notes, f"The draft head {self.head.model.name} is left out: {reason}")
        return replace(self, target=self.target.with_head(None), notes=notes, head=None)

    def with_next_draft(self, reason: str, report: Report) -> "LoadPlan":
        """This unplaced plan with the best of its head's fallbacks in place of the head."""
        assert self.head
        return self.head.replan(self.head.fallbacks, self.without_head(reason).notes, report)

    def with_draft_that_fits(self, report: Report = ignore) -> "LoadPlan":
        """This unplaced plan, or that of a later draft if there is no room for its head."""
        if not (self.head and self.head.fallbacks and (reason := self._why_not_head(self.machine))):
            return self
        head = self.head
        if head.arch.kind == "mtp":
            # Another model's MTP head needs as much room, and would first be copied to the disk.
            others = [model for model in head.fallbacks if model.origin != borrowed.ORIGIN]
            head = replace(head, fallbacks=others)
        return replace(self, head=head).with_next_draft(reason, report).with_draft_that_fits(report)

    def _why_not_head(self, machine: Machine) -> str:
        if not self.head or self.head.required:
            return ""
        headless = self.target.with_head(None).memory_request
        return search.why_not_head(self.target.memory_request, headless, machine)

    def placed(self, share: float = 1.0) -> "LoadPlan":
        """The plan with all choices made, within `share` of the free memory."""
        devices = tuple(replace(each, free=int(share * each.free)) for each in self.devices)
        machine = replace(self.machine, devices=devices, free=int(share * self.machine.free))
        return self.placed_with_fewest_states(machine).with_most_states(self.sequences, machine)

    def with_most_states(self, sequences: int, machine: Machine) -> "LoadPlan":
        """This placed plan with as many recurrent states as it can use and has room for."""
        placement = states.with_most_states(self.placement, machine, sequences, self.longest_chain)
        if not (given := placement.target.estimate.kv_spec.states):
            return self
        target, *drafts = (
            each.with_states(given.sequences, given.rollback_tokens) for each in self.models
        )
        notes = [note for note in self.notes if not note.startswith(_SHORT_CHAINS)]
        if given.rollback_tokens < states.rollback_limit(given.sequences, self.longest_chain):
            notes.append(f"{_SHORT_CHAINS} {given.rollback_tokens} draft tokens at a time.")
        return replace(
            self,
            target=target,
            drafts=tuple(drafts),
            notes=tuple(notes),
            placements=(placement, *self.placements[1:]),
        )

    def placed_with_fewest_states(self, machine: Machine) -> "LoadPlan":
        """The plan with each model's offload and KV cache chosen."""
        target, drafts = self.memory_requests
        if reason := self._why_not_head(machine):
            return self.without_head(reason).placed_with_fewest_states(machine)
        ranked = search.place(target, drafts, machine)
        notes = [*self.notes, *explain.notices(ranked, target, drafts, self.machine)]
        models, free = [], self.machine.free
        # The placement has no drafts if it leaves them out.
        for model, placement in zip(self.models, ranked[0].models, strict=False):
            model = model.at(placement)
            free -= machine.host_bytes(placement.memory())
            if model.kernels and free < 0:
                # Repacked weights are private memory, which the system could only swap out.
                model = replace(model, kernels=None)
                notes.append(
                    f"Too little memory is free to repack {model.model.name}, so it runs on "
                    "llama.cpp's slower kernels. Close other programs, or choose a smaller model."
                )
            models.append(model)
        on_our_kernels = bool(models[0].kernels) and not models[0].offload.layers
        ranked[0] = states.with_rollback(ranked[0], machine, on_our_kernels)
        models[0] = models[0].at(ranked[0].target)
        return LoadPlan(
            models[0], tuple(models[1:]), self.machine, tuple(notes), tuple(ranked), self.head
        )

    def attempts(self) -> Iterator["LoadPlan"]:
        """The placed plan, and then ever smaller ones to try if allocation fails."""
        tried: list[object] = []
        for share in _RETRY_SHARES:
            plan = self.placed(share)
            outcome = [(each.where, each.settings) for each in plan.models], plan.head
            if outcome in tried:
                continue
            if tried:
                note = (
                    f"Allocation failed for the first plan, so the target runs on "
                    f"{plan.target.where}, with a context of {plan.target.settings.size:,} tokens."
                )
                plan = replace(plan, notes=(*plan.notes, note))
            tried.append(outcome)
            yield plan


def _draft_candidates(
    target: LocalModel, draft: Draft, installed: library.Library
) -> list[LocalModel]:
    """The drafts that were named, or for "auto" the usable ones with the best first."""
    if draft is None:
        return []
    if draft == "auto":
        return pairing.usable(target, installed)
    names = [draft] if isinstance(draft, str | os.PathLike) else draft
    if not isinstance(names, list | tuple):
        raise OptionError(f'draft must be "auto", None, a model or a list, not {draft!r:.60}.')
    drafts = [pairing.resolve_draft(target, name, installed) for name in names]
    for model in drafts:
        pairing.require_match(target, model)
    if sum(map(pairing.is_head, drafts)) > 1:
        raise OptionError("draft may name only one head. Keep one, beside any draft models.")
    return drafts


def _no_draft_notice(target: LocalModel, installed: library.Library) -> str:
    better = pairing.better_in_catalog(target, installed)
    advice = f" For more speed: localspec pull {better.name}" if better else ""
    return f"No installed model can draft for {target.name}, so it speculates by lookup.{advice}"
