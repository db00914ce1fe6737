"""Keeps the weights of one load in memory while its contexts are freed and made anew."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from localspec.backend.ffi.layout import ALL_LAYERS, Offload
from localspec.backend.model.llama_model import LlamaModel
from localspec.interrupt import Interrupt
from localspec.loading.extra_files import ExtraFiles
from localspec.loading.load_plan import LoadPlan, ModelPlan
from localspec_registry.library import LocalModel
from localspec_registry.progress import Progress, Report


@dataclass(frozen=True)
class WeightsSpec:
    """The settings for loading one model's weights. Equal `key`s give the same weights."""

    key: tuple[object, ...]
    model: LocalModel
    model_plan: ModelPlan
    offload: Offload
    extra_files: ExtraFiles
    mtp: bool


def specs_of(plan: LoadPlan) -> list[WeightsSpec]:
    """The specs of the target, of each draft model, and last of a head that has its own file."""

    def spec(
        role: object, model: LocalModel, like: ModelPlan, offload: Offload, mtp: bool
    ) -> WeightsSpec:
        shares = tuple((device.name, layers) for device, layers in offload.shares)
        key = role, shares, offload.cpu_experts, bool(like.kernels), mtp
        extra_files = like.extra_files if role == "target" else ExtraFiles()
        return WeightsSpec(key, model, like, offload, extra_files, mtp)

    target, head = plan.target, plan.head
    built_in = bool(head and head.model.path == target.model.path)
    specs = [spec("target", target.model, target, target.offload, built_in)]
    specs += [spec(n, each.model, each, each.offload, False) for n, each in enumerate(plan.drafts)]
    if head and not built_in:
        # A head goes with the target's output layer.
        last = Offload(tuple((device, ALL_LAYERS) for device, _ in target.offload.shares[-1:]))
        specs.append(spec("head", head.model, target, last, head.arch.kind == "mtp"))
    return specs


class LoadedWeights:
    """The `LlamaModel`s that are in memory, by their specs' keys."""

    def __init__(self) -> None:
        self._loaded: dict[object, LlamaModel] = {}

    def __contains__(self, spec: WeightsSpec) -> bool:
        return spec.key in self._loaded

    def __iter__(self) -> Iterator[LlamaModel]:
        return iter(self._loaded.values())

    def get(self, spec: WeightsSpec, interrupt: Interrupt, report: Report) -> LlamaModel:
        """The weights, loaded if need be. `report` must not raise, as llama.cpp calls it."""
        if spec not in self:
            self._loaded[spec.key] = _load(spec, interrupt, report)
        return self._loaded[spec.key]

    def keep_only(self, specs: Collection[WeightsSpec]) -> None:
        """Frees all other weights. No context may still be using them."""
        kept = {spec.key for spec in specs}
        for key in reversed(list(self._loaded)):
            if key not in kept:
                self._loaded.pop(key).close()


def _load(spec: WeightsSpec, interrupt: Interrupt, report: Report) -> LlamaModel:
    def advance(share: float) -> None:
        report(Progress("load", model.name, int(share * size), size))

    model, kernels, threads = spec.model, spec.model_plan.kernels, spec.model_plan.settings.threads
    size = model.info.size
    report(Progress("check", model.name))
    weights = LlamaModel(
        model.path, spec.offload, kernels, threads, interrupt, mtp=spec.mtp, advance=advance
    )
    try:
        report(Progress("measure", model.name))
        spec.extra_files.adapt(weights, model.name, threads, interrupt)
    except BaseException:
        weights.close()
        raise
    return weights
