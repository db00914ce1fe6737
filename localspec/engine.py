"""A target and its drafts in memory, from loading to freeing."""

import contextlib
import dataclasses
import threading
from collections.abc import Sequence

from localspec import hardware
from localspec.backend import native
from localspec.backend.context import LlamaContext
from localspec.backend.tokenizer import Tokenizer
from localspec.backend.weights import Weights
from localspec.decoding.loop import Decoder
from localspec.decoding.speculator import Speculator
from localspec.drafters.custom import CustomDrafter
from localspec.drafters.model import DraftModel
from localspec.drafters.protocol import Drafter
from localspec.errors import DecodeError, LoadError
from localspec.interrupt import Interrupt
from localspec.profile import Profile
from localspec.survey import Member, Survey
from localspec.text.prompts import Prompts
from localspec.turns import Turns
from localspec_registry import pairing

# The shares of the devices' free memory to plan with, in turn, while allocation fails.
_STEPS_DOWN = (1.0, 0.85, 0.7, 0.5, 0.25, 0.0)


class Engine:
    @classmethod
    def start(cls, survey: Survey, drafters: Sequence[Drafter]) -> "Engine":
        tried: list[list[str]] = []
        for share in _STEPS_DOWN:
            plan = survey.placed(share)
            places = [member.where for member in (plan.target, *plan.drafts)]
            if places in tried:
                continue
            if tried:
                note = f"Allocation failed as planned, so the target runs on {places[0]}."
                plan = dataclasses.replace(plan, notes=(*plan.notes, note))
            tried.append(places)
            try:
                return cls(plan, drafters)
            except (LoadError, DecodeError) as error:
                failure = error
        raise failure

    def __init__(self, plan: Survey, drafters: Sequence[Drafter]) -> None:
        self.plan = plan
        self.turns = Turns()
        self.notices = list(plan.notes)
        self._closing = threading.Lock()
        self._profiles: list[Profile] = []
        with contextlib.ExitStack() as resources:
            weights, target, profile = self._open(plan.target, resources)
            self.served = weights.served
            self.tokenizer = Tokenizer(weights.vocabulary)
            resources.callback(self.tokenizer.close)
            self.prompts = Prompts(self.tokenizer, weights.chat_template, target.size)
            if target.max_rows == 1:
                self.notices = [
                    *(note for note in plan.notes if "lookup" not in note),
                    f"{plan.target.model.name} has a recurrent state that llama.cpp cannot roll "
                    "back, so it decodes without speculation.",
                ]
                self.plan = dataclasses.replace(plan, drafts=())
            self.drafts = []
            for member in self.plan.drafts:
                _, context, own = self._open(member, resources)
                name, size = member.model.name, target.vocabulary_size
                self.drafts.append(DraftModel(name, context, own.curve, size, context.shortlist))
            ends, size = self.tokenizer.end_tokens, target.vocabulary_size
            custom = [CustomDrafter(drafter, n, size) for n, drafter in enumerate(drafters)]
            speculator = Speculator(target, profile.curve, self.drafts, ends, custom)
            self.decoder = Decoder(target, speculator, ends)
            self._resources = resources.pop_all()
        native.release_threads()

    def finish(self, reply: Interrupt) -> None:
        """Called on a reply's own thread when it ends. The next may come from any thread."""
        native.release_threads()
        self.turns.finish(reply)

    def close(self) -> None:
        with self._closing:
            if self.turns.closed:
                return
            self.turns.close()
            self._resources.close()
            for profile in self._profiles:
                profile.save()
            for member, draft in zip(self.plan.drafts, self.drafts, strict=True):
                if draft.tries:
                    target = self.plan.target.model
                    pairing.record_acceptance(target, member.model, draft.hits, draft.tries)

    def _open(
        self, member: Member, resources: contextlib.ExitStack
    ) -> tuple[Weights, LlamaContext, Profile]:
        weights = Weights(
            member.model.path, member.offload, member.kernels, member.settings.threads
        )
        resources.callback(weights.close)
        context = LlamaContext(weights, member.settings)
        resources.callback(context.close)
        profile = Profile(
            context,
            native.VERSION,
            member.kernels and member.kernels.build,
            hardware.processor(),
            member.model.path.name,
            member.model.facts.size,
            dataclasses.replace(member.settings, size=min(member.settings.size, 64)),
            [(device.description, layers) for device, layers in member.offload.shares],
        )
        self._profiles.append(profile)
        return weights, context, profile
