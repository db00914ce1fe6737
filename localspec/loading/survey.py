"""Everything that is settled before a load: which models, what they need, and where they go."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

from localspec.backend import devices, footprint, kernels, rpc
from localspec.backend.kernels import Kernels
from localspec.backend.layout import Device, Offload
from localspec.backend.settings import ContextSettings
from localspec.errors import LoadError, OptionError
from localspec.loading import hardware, placement
from localspec.loading.placement import Demand
from localspec.options import LoadOptions
from localspec_registry import library, pairing
from localspec_registry.library import LocalModel, ModelName

DEFAULT_CONTEXT = 4096

Draft = ModelName | Sequence[ModelName] | None


@dataclass(frozen=True)
class Member:
    """One model of the pair or cascade."""

    model: LocalModel
    settings: ContextSettings
    demand: Demand
    kernels: Kernels | None
    offload: Offload = dataclasses.field(default_factory=Offload)

    @property
    def where(self) -> str:
        return self.offload.describe(self.demand.footprint)


@dataclass(frozen=True)
class Survey:
    target: Member
    drafts: tuple[Member, ...]
    devices: tuple[Device, ...]
    notes: tuple[str, ...]

    @classmethod
    def of(cls, name: ModelName, draft: Draft, options: LoadOptions) -> "Survey":
        installed = library.scan()
        target = library.resolve(name, installed)
        if target.facts.unfit:
            raise LoadError(f"{target.name} is {target.facts.unfit}. Choose a language model.")
        drafts = _drafts(target, draft, installed)
        found = [
            device
            for endpoint in dict.fromkeys(options["rpc"] or ())
            for device in rpc.connect(endpoint)
        ]
        found += devices.gpus()

        trained = target.facts.trained_context or DEFAULT_CONTEXT
        size = options["context"] or min(DEFAULT_CONTEXT, trained)
        notes = []
        if size > trained:
            notes.append(f"{target.name} was trained on {trained} tokens, and may ramble beyond.")
        if draft == "auto" and not drafts:
            notes.append(_no_draft(target, installed))
        threads = options["threads"] or hardware.default_threads()
        started = kernels.start() if options["kernels"] == "auto" else None
        ours = started if isinstance(started, Kernels) else None

        def member(model: LocalModel, verifies: bool) -> Member:
            own_size = size if verifies else min(size, model.facts.trained_context or size)
            layers = options["gpu_layers"] if verifies else options["draft_gpu_layers"]
            cache = options["kv_type"], options["flash_attention"]
            settings = ContextSettings(own_size, threads, *cache, verifies, options["parallel"])
            needs = footprint.measure(model.path, settings, ours, bool(found) and layers != 0)
            experts = options["cpu_experts"] if verifies else "auto"
            demand = Demand(model.name, needs, layers, draft != "auto", experts)
            return Member(model, settings, demand, ours)

        verifier, members = member(target, True), []
        for model in drafts:
            try:
                members.append(member(model, False))
            except LoadError as error:
                if draft != "auto":
                    raise
                notes.append(f"The draft {model.name} is left out. {error}")
        return cls(verifier, tuple(members), tuple(found), tuple(notes))

    def placed(self, share: float = 1.0) -> "Survey":
        """With each model's offload, if only `share` of the devices' free memory is trusted."""
        trusted = [dataclasses.replace(d, free=int(share * d.free)) for d in self.devices]
        demands = [draft.demand for draft in self.drafts]
        plan = placement.place(self.target.demand, demands, trusted, hardware.total_memory())
        members, notes, free = [], list(self.notes + plan.notes), hardware.available_memory()
        offloads = (plan.target, *plan.drafts)
        for member, offload in zip((self.target, *self.drafts), offloads, strict=True):
            if offload is None:
                continue
            needs, ours = member.demand.footprint, member.kernels
            free -= placement.on_host(needs, offload)
            if offload.layers >= len(needs.layers) and not offload.cpu_experts:
                ours = None
            elif ours and free < 0:
                # Packed weights are private memory, which the system could only swap out.
                ours = None
                notes.append(
                    f"Too little memory is free to repack {member.model.name}, so it runs on "
                    "llama.cpp's slower kernels. Close other programs, or choose a smaller model."
                )
            members.append(dataclasses.replace(member, offload=offload, kernels=ours))
        return Survey(members[0], tuple(members[1:]), self.devices, tuple(notes))


def _drafts(target: LocalModel, draft: Draft, installed: library.Library) -> list[LocalModel]:
    if draft == "auto":
        return pairing.choose(target, installed)
    names = [draft] if isinstance(draft, str | os.PathLike) else [] if draft is None else draft
    if not isinstance(names, list | tuple):
        raise OptionError(f'draft must be "auto", None, a model or a list, not {draft!r:.60}.')
    drafts = [library.resolve(name, installed) for name in names]
    for model in drafts:
        pairing.require_match(target, model)
    return drafts


def _no_draft(target: LocalModel, installed: library.Library) -> str:
    better = pairing.better_in_catalog(target, installed)
    advice = f" For more speed: localspec pull {better.name}" if better else ""
    return f"No installed model can draft for {target.name}, so it speculates by lookup.{advice}"
