"""Opens a target and its drafts where the survey has placed them, or lower if that fails."""

import contextlib
import dataclasses
import hashlib
import time

from localspec.backend import native
from localspec.backend.context import LlamaContext
from localspec.backend.tokenizer import Tokenizer
from localspec.backend.weights import Weights
from localspec.errors import DecodeError, LoadError, WorkerError
from localspec.interrupt import Interrupt
from localspec.loading import hardware
from localspec.loading.profile import Profile, timer_of
from localspec.loading.survey import Member, Survey

# The shares of the free memory to plan with, in turn, while allocation fails.
_STEPS_DOWN = (1.0, 0.85, 0.7, 0.5, 0.25, 0.0)


class Opened:
    """One model in memory. Its saved states fit any other with the same `key`."""

    def __init__(
        self, member: Member, interrupt: Interrupt, resources: contextlib.ExitStack
    ) -> None:
        settings, model = member.settings, member.model
        self.weights = Weights(
            model.path, member.offload, member.kernels, settings.threads, interrupt
        )
        resources.callback(self.weights.close)
        self.context = context = LlamaContext(self.weights, settings)
        resources.callback(context.close)
        context.watch(interrupt)
        arithmetic = (
            native.VERSION,
            member.kernels and member.kernels.build,
            [(device.description, layers) for device, layers in member.offload.shares],
            member.offload.cpu_experts,
            settings.kv_type,
            context.flash_attention,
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
        self.key = hashlib.sha256(repr(whole).encode(errors="replace")).hexdigest()[:24]


class Ensemble:
    """`plan` is the survey as it has turned out. Closing `resources` frees everything."""

    def __init__(self, plan: Survey, interrupt: Interrupt) -> None:
        with contextlib.ExitStack() as resources:
            self.target = Opened(plan.target, interrupt, resources)
            self.tokenizer = Tokenizer(self.target.weights.vocabulary)
            resources.callback(self.tokenizer.close)
            if self.target.context.max_rows == 1:
                notes = (
                    *(note for note in plan.notes if "lookup" not in note),
                    f"{plan.target.model.name} has a recurrent state that llama.cpp cannot roll "
                    "back, so it decodes without speculation.",
                )
                plan = dataclasses.replace(plan, drafts=(), notes=notes)
            self.plan = plan
            self.drafts = [Opened(member, interrupt, resources) for member in plan.drafts]
            self.resources = resources.pop_all()


def open_models(survey: Survey, interrupt: Interrupt) -> Ensemble:
    tried: list[object] = []
    for share in _STEPS_DOWN:
        plan = survey.placed(share)
        attempt = [(member.where, member.settings) for member in (plan.target, *plan.drafts)]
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
            return Ensemble(plan, interrupt)
        except WorkerError:
            raise
        except (LoadError, DecodeError) as error:
            failure = error
    raise failure
