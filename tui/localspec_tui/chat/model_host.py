"""The one thread on which the chat's model is loaded and run."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import localspec
from localspec.api import internal
from localspec_tui import figures
from localspec_tui.chat import prompts
from localspec_tui.chat.message import Message
from localspec_tui.chat.prompt_cache import ChatPromptCache


@dataclass
class ModelLoad:
    """How far a load has come. The runner's thread sets the fields."""

    name: str
    stage: str = "Starting"
    done: float = 0
    total: float = 0
    cancelled: bool = False

    def report(self, progress: localspec.Progress) -> None:
        if self.cancelled:
            raise localspec.LoadError("The load was cancelled.")
        self.stage = f"{figures.STAGES[progress.stage]} {progress.message}"
        self.done, self.total = progress.done, progress.total


@dataclass(frozen=True)
class ModelState:
    """What the screen shows of the model. `reference` will load it again from any folder."""

    name: str
    reference: str
    drafts: list[str]
    device: str
    context: int
    sampling: dict[str, object]
    sees: bool

    @classmethod
    def of(cls, model: "localspec.Model") -> "ModelState":
        details = internal.model_details.details_of(model)
        file = details.file
        reference = str(file.path) if file.origin == "path" else file.name
        sampling, sees = dict(details.sampling), "images" in model.capabilities
        return cls(model.name, reference, model.drafts, model.device, model.context, sampling, sees)


@dataclass(frozen=True)
class FittedPrompt:
    """How a prompt fits the context. `last_dropped` is the latest of its messages left out."""

    tokens: int
    last_dropped: Message | None

    @classmethod
    def of(cls, reply: "localspec.Reply", messages: list[Message]) -> "FittedPrompt":
        return cls(reply.stats.prompt_tokens, prompts.last_dropped(messages, reply.dropped))


class Job:
    """A reply that is queued or under way. The screen drains `events` on a timer.

    `model` is set once a model has taken the prompt.
    """

    def __init__(self) -> None:
        self.events = collections.deque[localspec.Event | Exception]()
        self.model = ""
        self.cancelled = False
        self._reply: localspec.Reply | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if self._reply:
            self._reply.cancel()

    def run(self, reply: "localspec.Reply") -> Iterator[localspec.Event]:
        """The reply's events, for as long as the job is not cancelled."""
        self._reply = reply
        if self.cancelled:
            reply.cancel()
        return (event for event in reply.events() if not prompts.is_about_dropping(event))


class ModelHost:
    """Tasks run in order, so a message that is sent during a load simply waits for it.

    Every callback is called on the runner's thread. `updated` gets the model's state whenever a
    request may have changed it.
    """

    def __init__(self, cache: ChatPromptCache, updated: Callable[[ModelState], object]) -> None:
        self._tasks = queue.SimpleQueue[Callable[[], None] | None]()
        self._cache, self._updated = cache, updated
        self._model: localspec.Model | None = None
        self._reading_ahead = Job()
        self.loading: ModelLoad | None = None
        self.curve: list[float] = []
        self._opening = False
        self._jobs: set[Job] = set()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def load(
        self, name: str, options: dict[str, Any], done: Callable[[ModelState | Exception], object]
    ) -> None:
        """Frees the old model first, since two may not fit."""
        self._cancel_load()
        loading = self.loading = ModelLoad(name)

        def task() -> None:
            self._free()
            outcome: ModelState | Exception
            try:
                self._opening = True
                model = self._model = localspec.load(name, progress=loading.report, **options)
                outcome, self.curve = ModelState.of(model), model.cost_curve()
            except Exception as error:
                outcome = error
            self._opening = False
            if not loading.cancelled:
                self.loading = None
                done(outcome)

        self._submit(task)

    def reply(
        self,
        chat: int | None,
        messages: list[Message],
        options: dict[str, Any],
        job: Job,
        fitted: Callable[[FittedPrompt], object] | None = None,
    ) -> Job:
        def task() -> None:
            try:
                model, label = self._require_model(), self._cache.label(chat)
                prompt = prompts.prompt_for(model, messages)
                reply, notices = prompts.ask(model, prompt, label, options)
                job.model = ModelState.of(model).reference
                job.events.extend(notices)
                if fitted:
                    fitted(FittedPrompt.of(reply, messages))
                for event in job.run(reply):
                    job.events.append(event)
                    if isinstance(event, localspec.Notice):
                        self._update()
                self._cache.discard_unsent(self._model)
            except Exception as error:
                job.events.append(error)
            self._jobs.discard(job)
            self._update()

        self._jobs.add(job)
        self._submit(task)
        return job

    def read_ahead(
        self,
        chat: int | None,
        messages: list[Message],
        options: dict[str, Any],
        fitted: Callable[[FittedPrompt], object],
    ) -> None:
        """The last message is what the box holds."""
        job = Job()

        def task() -> None:
            # A prompt that is too long is reported when it is sent.
            with contextlib.suppress(localspec.LocalspecError):
                if job.cancelled:
                    return
                model = self._require_model()
                label = self._cache.label(chat, unsent=bool(messages[-1].text()))
                prompt = prompts.prompt_for(model, messages)
                reply = prompts.prefill(model, prompt, label, options)
                fitted(FittedPrompt.of(reply, messages))
                # What growing the context has cost is told with the next reply.
                for _ in job.run(reply):
                    pass
            self._update()

        self._submit(task)
        self._reading_ahead = job

    def fit(
        self,
        messages: list[Message],
        options: dict[str, Any],
        fitted: Callable[[FittedPrompt], object],
    ) -> None:
        """Works out how a prompt would fit, without running the model.

        If not even its last turn fits, the next prompt will leave out all of it.
        """

        def task() -> None:
            with contextlib.suppress(localspec.LocalspecError):
                model = self._require_model()
                prompt = prompts.prompt_for(model, messages, sending=False)
                try:
                    fitted(FittedPrompt.of(prompts.prefill(model, prompt, None, options), messages))
                except localspec.ContextError:
                    fitted(FittedPrompt(0, messages[-1]))

        self._submit(task)

    def stop_reading_ahead(self) -> None:
        self._reading_ahead.cancel()

    def discard(self, chat: int) -> None:
        """Deletes a chat's cached prompts."""
        self._cache.delete_files(chat)
        # The task in progress may still write some, so it is done once more in turn.
        self._submit(lambda: self._cache.discard(chat, self._model))

    def stop(self, seconds: float) -> bool:
        """Frees the model, and tells whether that was done. A load is awaited for `seconds`."""
        for job in list(self._jobs):
            job.cancel()
        self._cancel_load()
        self._submit(None)
        self._thread.join(seconds)
        while self._thread.is_alive() and not self._opening:
            self._thread.join(seconds)  # Long chats are being written to disk.
        return not self._thread.is_alive()

    def _cancel_load(self) -> None:
        if loading := self.loading:
            loading.cancelled = True

    def _submit(self, task: Callable[[], None] | None) -> None:
        self.stop_reading_ahead()
        self._tasks.put(task)

    def _work(self) -> None:
        while task := self._tasks.get():
            self._cache.clean(self._model)
            task()
            self._cache.clean(self._model)
        self._free()

    def _require_model(self) -> "localspec.Model":
        if self._model is None:
            raise localspec.LoadError("No model is loaded. Press F4 to choose one, then Ctrl+R.")
        return self._model

    def _update(self) -> None:
        with contextlib.suppress(localspec.LocalspecError):  # The next request reports it.
            if self._model:
                self.curve = self._model.cost_curve()
                self._updated(ModelState.of(self._model))

    def _free(self) -> None:
        """Closing writes the cached prompts, and a chat may be deleted meanwhile."""
        if self._model:
            self._cache.clean(self._model)
            self._cache.discard_unsent(self._model)
            self._model.close()
            self._model = None
            self._cache.clean(None)
