"""Loads a target and its drafts as a plan says, and loads them again when the plan changes."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from localspec.backend.context.head import HeadContext
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.ffi import native
from localspec.backend.model import file_watch, preflight
from localspec.backend.model.llama_model import LlamaModel
from localspec.backend.model.tokenizer import Tokenizer
from localspec.errors import DecodeError, LoadError, WorkerError
from localspec.interrupt import Interrupt, Interrupted
from localspec.loading import hardware, metal
from localspec.loading.load_plan import HeadPlan, LoadPlan, ModelPlan
from localspec.loading.loaded_weights import LoadedWeights, specs_of
from localspec.loading.profile import Profile, make_timer
from localspec.loading.threads import threads_for
from localspec_registry import pairing
from localspec_registry.progress import Report, ignore

_Result = TypeVar("_Result")


class _HeadFailed(Exception):
    """An automatic head could not be loaded, and another draft can take its place."""


class LoadedModel:
    """A loaded target or draft model: its weights, its context and its cost curve.

    A saved KV state fits any model with the same `key`, unless `long_rope` differs: LongRoPE
    rotates keys differently in a long context.
    """

    def __init__(
        self,
        model_plan: ModelPlan,
        weights: LlamaModel,
        interrupt: Interrupt,
        contexts: contextlib.ExitStack,
    ) -> None:
        settings, model, self.weights = model_plan.settings, model_plan.model, weights
        self.context = context = LlamaContext(weights, settings)
        contexts.callback(context.close)
        context.watch(interrupt)
        # Everything that changes the values in the KV cache.
        numerics = (
            native.VERSION,
            model_plan.kernels and model_plan.kernels.build,
            [(device.description, layers) for device, layers in model_plan.offload.shares],
            model_plan.offload.cpu_experts,
            settings.kv_type,
            context.flash_attention,
            *self.weights.adapters.identity,
        )
        self.profile = Profile(
            context,
            make_timer(context.sequences[0], weights, time.perf_counter),
            numerics,
            hardware.processor(),
            model.path.name,
            model.info.size,
            (min(settings.size, 64), settings.threads, settings.verifies),
            # A recurrent model's pass also saves what it needs to undo each of its tokens.
            *([context.max_tree_size] if context.recurrent else []),
            mixture=weights.is_mixture,
        )
        size = settings.size if model_plan.memory_request.estimate.long_rope else None
        identity = numerics, self.weights.file.identity, size, settings.verifies
        self.key = _digest(identity)
        original_size = weights.metadata(
            f"{weights.architecture}.rope.scaling.original_context_length"
        )
        self.long_rope = bool(size) and context.cells > int(
            original_size or model.info.trained_context
        )


class LoadedHead:
    """A loaded draft head: its context and its cost curve."""

    def __init__(
        self,
        head: HeadPlan,
        weights: LlamaModel,
        target: LoadedModel,
        contexts: contextlib.ExitStack,
    ) -> None:
        self.name, own, settings = head.model.name, head.arch, target.context.settings
        self.context = HeadContext(target.context, weights, settings, own.kind, own.rates_itself)
        contexts.callback(self.context.close)
        self.key = _digest((target.key, weights.file.identity))
        conditions = self.key, hardware.processor(), min(settings.size, 64), settings.threads
        self.profile = Profile(self.context, self.context.timer, conditions)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:24]


class LoadedModels:
    """The target, drafts, head and tokenizer of one load. Closing `resources` frees them all.

    `plan` is what was loaded, and `unplaced` is the plan that it was placed from.
    """

    def __init__(
        self, unplaced: LoadPlan, plan: LoadPlan, interrupt: Interrupt, report: Report
    ) -> None:
        self.unplaced = unplaced
        self._weights, self._contexts = LoadedWeights(), contextlib.ExitStack()
        with contextlib.ExitStack() as resources:
            resources.callback(self._weights.keep_only, ())
            resources.callback(self._contexts.close)
            self._open(plan, interrupt, report, first=True)
            self.tokenizer = Tokenizer(self.target.weights.vocabulary, self.target.weights.path)
            resources.callback(self.tokenizer.close)
            self.resources = resources.pop_all()

    @property
    def needs_new_contexts(self) -> bool:
        return any(weights.needs_new_contexts for weights in self._weights)

    def can_reopen(self, plan: LoadPlan) -> bool:
        """Whether the plan can be loaded: weights that move are read from their files again."""
        if all(spec in self._weights for spec in specs_of(plan)):
            return True
        adapters = list(map(file_watch.identity_of, plan.target.extra_files.adapters))
        in_place = all(weights.file.is_at_its_path() for weights in self._weights)
        return in_place and adapters == self.target.weights.adapters.identity

    def reopen(
        self, plans: Iterable[LoadPlan], interrupt: Interrupt, before_unload: Callable[[], None]
    ) -> None:
        """Frees all contexts, and makes those of the first plan that works.

        Weights that do not move stay loaded. `before_unload` is called before the target's weights
        are freed, or if the projector has to move.
        """

        def attempt(plan: LoadPlan) -> None:
            self._contexts.close()
            specs = specs_of(plan)
            if target_moves := specs[0] not in self._weights:
                self.tokenizer.detach()
            if (
                target_moves
                or plan.placement.projector_place != self.plan.placement.projector_place
            ):
                before_unload()
            self._weights.keep_only(specs)
            for weights in self._weights:
                weights.needs_new_contexts = False
            self._open(plan, interrupt, ignore, first=False)

        _first_that_works(plans, attempt)

    def _open(self, plan: LoadPlan, interrupt: Interrupt, report: Report, first: bool) -> None:
        def weights(index: int) -> LlamaModel:
            return self._weights.get(specs[index], interrupt, report)

        specs = specs_of(plan)
        if first:
            self._threads = threads_for(plan.target, weights(0), interrupt)
        plan = plan.with_threads(self._threads)
        self.target = LoadedModel(plan.target, weights(0), interrupt, self._contexts)
        self.head: LoadedHead | None = None
        if head := plan.head:
            try:
                if first:
                    threads, path = plan.target.settings.threads, plan.target.model.path
                    preflight.check_loadable(path, threads, interrupt, True, head.model.path)
                with contextlib.ExitStack() as own:
                    its_weights = self.target.weights if specs[0].mtp else weights(-1)
                    self.head = LoadedHead(head, its_weights, self.target, own)
                    self._contexts.enter_context(own.pop_all())
            except (LoadError, DecodeError) as error:
                if head.required:
                    raise
                if first and head.fallbacks:
                    raise _HeadFailed(str(error)) from error
                self._weights.keep_only(specs[: 1 + len(plan.drafts)])
                plan = plan.without_head(str(error))
        self.plan: LoadPlan = plan
        for device, mapped in plan.target.placement.weights().items():
            if device and device.metal:
                total = plan.placement.on_devices()[device.name]
                self._contexts.enter_context(
                    metal.record_usage(plan.target.model.path, mapped, total)
                )
        self.drafts = [
            LoadedModel(model_plan, weights(index), interrupt, self._contexts)
            for index, model_plan in enumerate(plan.drafts, 1)
        ]
        if interrupt.is_set():
            raise Interrupted


def open_models(unplaced: LoadPlan, interrupt: Interrupt, report: Report = ignore) -> LoadedModels:
    """Loads the first of the plan's attempts that works. `report` must not raise."""
    models = _open_with_any_draft(unplaced, interrupt, report)
    loaded = models.plan.head
    if unplaced.head and not (loaded and loaded.model == unplaced.head.model):
        pairing.record_acceptance(unplaced.target.model, unplaced.head.model, 0, 0)
    return models


def _open_with_any_draft(plan: LoadPlan, interrupt: Interrupt, report: Report) -> LoadedModels:
    unplaced = plan.with_draft_that_fits(report)
    try:
        return _first_that_works(
            unplaced.attempts(), lambda placed: LoadedModels(unplaced, placed, interrupt, report)
        )
    except _HeadFailed as failure:
        reason = str(failure)
    # The next draft may need another placement, or the target's own MTP layer, so all is reloaded.
    return _open_with_any_draft(unplaced.with_next_draft(reason, report), interrupt, report)


def _first_that_works(plans: Iterable[LoadPlan], attempt: Callable[[LoadPlan], _Result]) -> _Result:
    for plan in plans:
        try:
            return attempt(plan)
        except WorkerError:
            raise
        except (LoadError, DecodeError) as error:
            failure = error
    raise failure
