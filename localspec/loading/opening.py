"""Opens a target and its drafts where the survey has placed them, or lower if that fails."""

import contextlib
import dataclasses
import hashlib
import time
from dataclasses import dataclass

from localspec.backend import native, trial
from localspec.backend.context import LlamaContext
from localspec.backend.head import HeadContext
from localspec.backend.layout import ALL_LAYERS, Offload
from localspec.backend.tokenizer import Tokenizer
from localspec.backend.weights import Weights
from localspec.errors import DecodeError, LoadError, WorkerError
from localspec.interrupt import Interrupt, Interrupted
from localspec.loading import hardware
from localspec.loading.profile import Profile, timer_of
from localspec.loading.survey import Member, Survey
from localspec_registry import outline
from localspec_registry.library import LocalModel
from localspec_registry.progress import Progress, Report, ignore

# The shares of the free memory to plan with, in turn, while allocation fails.
_STEPS_DOWN = (1.0, 0.85, 0.7, 0.5, 0.25, 0.0)


@dataclass(frozen=True)
class Opening:
    """What the models of one load share. Closing `resources` frees them."""

    interrupt: Interrupt
    report: Report
    resources: contextlib.ExitStack

    def weights(self, model: LocalModel, offload: Offload, like: Member, mtp: bool) -> Weights:
        def advance(share: float) -> None:
            self.report(Progress("load", model.name, int(share * size), size))

        size, threads = model.facts.size, like.settings.threads
        self.report(Progress("check", model.name))
        weights = Weights(
            model.path, offload, like.kernels, threads, self.interrupt, mtp=mtp, advance=advance
        )
        self.resources.callback(weights.close)
        self.report(Progress("measure", model.name))
        return weights


class Opened:
    """One model in memory. Its saved states fit any other with the same `key`."""

    def __init__(self, member: Member, opening: Opening, mtp: bool = False) -> None:
        settings, model = member.settings, member.model
        self.weights = opening.weights(model, member.offload, member, mtp)
        member.additions.adapt(self.weights, model.name, settings.threads, opening.interrupt)
        self.context = context = LlamaContext(self.weights, settings)
        opening.resources.callback(context.close)
        context.watch(opening.interrupt)
        arithmetic = (
            native.VERSION,
            member.kernels and member.kernels.build,
            [(device.description, layers) for device, layers in member.offload.shares],
            member.offload.cpu_experts,
            settings.kv_type,
            context.flash_attention,
            *self.weights.adapters.identity,
        )
        self.profile = Profile(
            context,
            timer_of(context.slots[0], context.vocabulary_size, time.perf_counter),
            arithmetic,
            hardware.processor(),
            model.path.name,
            model.facts.size,
            (min(settings.size, 64), settings.threads, settings.verifies),
        )
        size = settings.size if member.demand.footprint.long_rope else None
        whole = arithmetic, self.weights.file.identity, size, settings.verifies
        self.key = _digest(whole)


class OpenedHead:
    """A trained head in memory, on the device of the target's output layer."""

    def __init__(self, model: LocalModel, member: Member, target: Opened, opening: Opening) -> None:
        self.name = model.name
        own, weights, settings = outline.describe(model.path), target.weights, member.settings
        trial.require_sound(weights.path, settings.threads, opening.interrupt, True, model.path)
        if model.path != weights.path:
            last = member.offload.shares[-1:]
            offload = Offload(tuple((device, ALL_LAYERS) for device, _ in last))
            weights = opening.weights(model, offload, member, own.kind == "mtp")
        self.context = HeadContext(target.context, weights, settings, own.kind, own.rates_itself)
        opening.resources.callback(self.context.close)
        self.key = _digest((target.key, weights.file.identity))
        circumstances = self.key, hardware.processor(), min(settings.size, 64), settings.threads
        self.profile = Profile(self.context, self.context.timer, circumstances)


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()[:24]


class Ensemble:
    """`plan` is the survey as it has turned out. Closing `resources` frees everything."""

    def __init__(self, plan: Survey, interrupt: Interrupt, report: Report) -> None:
        with contextlib.ExitStack() as resources:
            opening = Opening(interrupt, report, resources)
            built_in = bool(plan.head and plan.head.model.path == plan.target.model.path)
            self.target = Opened(plan.target, opening, mtp=built_in)
            self.tokenizer = Tokenizer(self.target.weights.vocabulary, self.target.weights.path)
            resources.callback(self.tokenizer.close)
            if self.target.context.max_rows == 1:
                notes = (
                    *(note for note in plan.notes if "lookup" not in note),
                    f"{plan.target.model.name} has a recurrent state that llama.cpp cannot roll "
                    "back, so it decodes without speculation.",
                )
                plan = dataclasses.replace(plan, drafts=(), notes=notes, head=None)
            self.head: OpenedHead | None = None
            if plan.head:
                try:
                    with contextlib.ExitStack() as own:
                        apart = Opening(interrupt, report, own)
                        self.head = OpenedHead(plan.head.model, plan.target, self.target, apart)
                        resources.enter_context(own.pop_all())
                except (LoadError, DecodeError) as error:
                    if plan.head.required:
                        raise
                    plan = plan.without_head(str(error))
            self.plan = plan
            self.drafts = [Opened(member, opening) for member in plan.drafts]
            if interrupt.is_set():
                raise Interrupted
            self.resources = resources.pop_all()


def open_models(survey: Survey, interrupt: Interrupt, report: Report = ignore) -> Ensemble:
    """`report` must not raise, as llama.cpp calls it."""
    tried: list[object] = []
    for share in _STEPS_DOWN:
        plan = survey.placed(share)
        attempt = (
            [(member.where, member.settings) for member in (plan.target, *plan.drafts)],
            plan.head,
        )
        if attempt in tried:
            continue
        if tried:
            note = (
                f"Allocation failed for the first plan, so the target runs on {plan.target.where}, "
                f"with a context of {plan.target.settings.size:,} tokens."
            )
            plan = dataclasses.replace(plan, notes=(*plan.notes, note))
        tried.append(attempt)
        try:
            return Ensemble(plan, interrupt, report)
        except WorkerError:
            raise
        except (LoadError, DecodeError) as error:
            failure = error
    raise failure
