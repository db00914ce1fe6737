"""One run of `distill`: rounds of generation and training, then the verdict, then the library."""

import contextlib
import hashlib
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from localspec.api.model import reference_of
from localspec.distillation import head_file, verdict
from localspec.distillation.dataset import Dataset
from localspec.distillation.generation import Generation
from localspec.distillation.head_file import HeadFile
from localspec.distillation.phases import Clock, Phase, PhaseReport, Training, run_phase
from localspec.distillation.state import RunState, Stage, delete_run, run_folder
from localspec.errors import DistillError
from localspec.loading import hardware
from localspec.loading.load_plan import LoadPlan
from localspec.options import LoadOptions
from localspec.text.input.messages import Message
from localspec_registry import library, pairing
from localspec_registry.convert import heads
from localspec_registry.install.installer import install_distilled
from localspec_registry.library import LocalModel
from localspec_registry.metadata import model_arch
from localspec_registry.metadata.distilled import DistillRecord, weights_digest
from localspec_registry.pairing import distilled
from localspec_registry.progress import Progress, Report, ignore, size_text

# So much of the disk is left to other programs. So many tokens, twice over, must have room, as
# the held-out chats may have that many.
_SPARE_DISK, _LEAST_TOKENS = 500_000_000, 16_000
# A run that has less than this share of its budget left counts as finished.
_SLACK = 0.02
# On a slow machine the first chats may take this share of what is left to reach their replies.
_MOST_GENERATION_SHARE = 0.75


@dataclass(frozen=True)
class DistilledHead:
    """A head in the library. It is the model's draft from now on if its `record` `wins`."""

    name: str
    path: Path
    record: DistillRecord


class Distillation:
    """The work on one target, for `budget` seconds in all, with `disk` bytes for its data."""

    def __init__(
        self,
        target: LocalModel,
        budget: float,
        disk: int,
        options: LoadOptions,
        report: Report,
        clock: Clock = time.monotonic,
    ) -> None:
        self._target, self._budget, self._disk = target, budget, disk
        self._options, self._report, self._clock = options, report, clock
        self._weights, self._arch = weights_digest(target.path), model_arch.describe(target.path)

    def run(
        self, prompts: Sequence[list[Message]], chats: Sequence[list[Message]]
    ) -> DistilledHead:
        with run_folder(self._weights) as self._folder:
            earlier = self._earlier_head()
            state = RunState.read(self._folder)
            if earlier and not state and 60 * earlier.record.minutes > (1 - _SLACK) * self._budget:
                spent = f"{earlier.name} has had {earlier.record.minutes:.0f} minutes already."
                self._report(Progress("note", f"{spent} Give more minutes to go on from it."))
                return earlier
            if state:
                start, base = state, head_file.base_in(self._folder)
            else:
                start, base = self._begin(earlier, bool(prompts), bool(chats))
            given = hashlib.sha256(ascii((prompts, chats)).encode()).hexdigest()
            self._state = start.with_task(self._budget, given)
            self._dataset = Dataset(self._folder, 3 * self._arch.width)
            self._check_room(base)
            if not state:
                shutil.rmtree(self._folder, ignore_errors=True)
                self._folder.mkdir()
                if base:  # The library's file may go before the run ends.
                    shutil.copyfile(base, self._folder / head_file.BASE)
            self._state.write(self._folder)
            while phase := self._state.next_phase(self._budget, self._dataset.can_train()):
                if phase[0] == "generate":
                    self._generate(phase[1], prompts, chats)
                else:
                    self._train(phase[1])
            if not (self._folder / head_file.TRAINED).exists():
                raise DistillError(
                    f"That time is too short to train a head for {self._target.name}. "
                    "Give more minutes, and the work goes on from there."
                )
            try:
                head = self._judge_and_install(earlier)
            except OSError as error:
                raise DistillError(
                    f"The head cannot be written: {error.strerror}. The same command tries again."
                ) from error
            delete_run(self._folder)
            return head

    def _earlier_head(self) -> DistilledHead | None:
        found = distilled.heads_of(self._target, library.scan())
        return next((DistilledHead(h.name, h.path, record) for h, record in found), None)

    def _begin(
        self, earlier: DistilledHead | None, has_prompts: bool, has_chats: bool
    ) -> tuple[RunState, Path | None]:
        """A new run's state, and the head that it starts from."""
        if earlier:
            state, base = RunState([], earlier.record.base), earlier.path
            state.earlier_seconds, state.curve = 60 * earlier.record.minutes, earlier.record.curve
            record: DistillRecord | None = earlier.record
        elif other := self._base_head(has_prompts, has_chats):
            self._report(Progress("note", f"Starting from the head {other.name}."))
            state, base, record = RunState([], other.name), other.path, distilled.record_of(other)
        else:
            return RunState(head_file.layers_for(self._arch)), None
        if record:  # The new head knows whatever its base has seen.
            state.tokens, state.prompts, state.chats = record.tokens, record.prompts, record.chats
        state.layers = model_arch.describe(base).target_layers
        return state, base

    def _base_head(self, has_prompts: bool, has_chats: bool) -> LocalModel | None:
        """The best EAGLE-3 head that fits, if it is likely to suit these weights.

        It may know the user's prompts or chats only if this run is given that kind of text too.
        """
        fitting = [head for head in library.scan().heads if head.info.architecture == "eagle3"]
        for candidate in pairing.ranked(self._target, fitting):
            record = distilled.record_of(head := candidate.model)
            if record and (bool(record.prompts) > has_prompts or bool(record.chats) > has_chats):
                continue
            if candidate.vocab.match != "none" and (candidate.usable or record):
                with contextlib.suppress(DistillError):
                    needed = HeadFile.read(head.path, self._target.path).training_bytes
                    if needed < hardware.available_memory():
                        return head
        return None

    def _check_room(self, base: Path | None) -> None:
        """Refuses at once what would fail after hours, and lowers the bound to the free space."""
        head = HeadFile.read(base, self._target.path) if base else HeadFile.new(self._target.path)
        if (needed := head.training_bytes) > (free := hardware.available_memory()):
            raise DistillError(
                f"Training needs {size_text(needed)} of memory, and {size_text(free)} are free. "
                "Close other programs, or unload your server's models with `localspec stop`."
            )
        room = shutil.disk_usage(self._folder.parent).free + self._dataset.size()
        room -= _SPARE_DISK + head.checkpoint_bytes
        if (least := 2 * _LEAST_TOKENS * self._dataset.row_bytes) > room:
            raise DistillError(
                f"The disk of {self._folder.parent} needs {size_text(least - room)} more room."
            )
        if least > self._disk:
            raise DistillError(f"This model needs a disk of {math.ceil(least / 1e6)} MB or more.")
        self._disk = min(self._disk, room)
        where = f"up to {size_text(self._disk)} in {self._folder.parent}"
        self._report(Progress("note", f"Until the run ends, its data take {where}."))

    def _generate(
        self, seconds: float, prompts: Sequence[list[Message]], chats: Sequence[list[Message]]
    ) -> None:
        """The oldest shards make room, as the head has learned from them already."""
        dataset, state = self._dataset, self._state
        shard = dataset.new_shard()
        for old in dataset.shards():
            if dataset.size() > self._disk // 2:
                dataset.delete(old)
        room, seed = self._disk - dataset.size(), hash((state.tokens, int(shard)))
        most = max(seconds, _MOST_GENERATION_SHARE * (self._budget - state.seconds))
        given = prompts, chats, state.answered
        task = Generation(self._phase(seconds), shard, room, most, *given, seed)
        self._follow("generate", "generation", task)

    def _train(self, seconds: float) -> None:
        state = self._state
        left = max(seconds, state.training_left(self._budget))
        task = Training(self._phase(seconds), state.training_seconds, left, state.best)
        self._follow("train", "training.phase", task)

    def _phase(self, seconds: float) -> Phase:
        model, path, layers = reference_of(self._target), self._target.path, self._state.layers
        return Phase(model, path, self._options, self._folder, layers, seconds, self._clock)

    def _follow(self, stage: Stage, module: str, task: object) -> None:
        """Runs a phase, and keeps the state as of the last point that the phase has saved."""
        before = self._state

        def take(report: PhaseReport | None) -> None:
            if not report:
                return
            state = before.after(stage, report)
            if report.saved:
                state.write(self._folder)
                self._state = state
            doing = "writing chats" if stage == "generate" else "training"
            right = f", first guess right {state.curve[-1][1]:.0%}" if state.curve else ""
            message = f"{doing}, {state.tokens:,} tokens{right}"
            total = round(self._budget)
            self._report(Progress("distill", message, min(total, round(state.seconds)), total))

        run_phase(module, task, take)

    def _judge_and_install(self, earlier: DistilledHead | None) -> DistilledHead:
        state, target, installed = self._state, self._target, library.scan()
        own = {head.name for head, _ in distilled.heads_of(target, installed)}
        others = installed.subset({each.name for each in installed.everything} - own)
        plan = LoadPlan.of(reference_of(target), "auto", self._options, installed=others)
        plan = plan.with_draft_that_fits().placed()
        rival = "".join(each.model.name for each in filter(None, [plan.head, *plan.drafts]))
        candidate = self._folder / "candidate.gguf"
        heads.finish(self._folder / head_file.TRAINED, candidate, target, "The head", ignore)

        def timed(done: int, total: int) -> None:
            self._report(Progress("measure", f"the head against {rival or 'lookup'}", done, total))

        timed(0, 0)
        speedup = verdict.speedup(reference_of(target), candidate, rival, self._options, timed)
        record = DistillRecord(
            target=target.name,
            weights=self._weights,
            minutes=round(state.seconds / 60, 2),
            tokens=state.tokens,
            prompts=state.prompts,
            chats=state.chats,
            base=state.base,
            acceptance=round(state.best, 4),
            curve=state.curve,
            rival=rival,
            speedup=round(speedup, 3),
        )
        name = install_distilled(candidate, record, earlier.name if earlier else None, self._report)
        return DistilledHead(name, library.resolve(name).path, record)
