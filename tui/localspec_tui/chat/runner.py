"""The one thread on which the chat's model is loaded and run."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import localspec
from localspec_tui import figures
from localspec_tui.chat.message import Message

if TYPE_CHECKING:
    from localspec.engine.engine import Engine


@dataclass
class Loading:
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
class Loaded:
    """What the screen shows of the model. `reference` will load it again from any folder."""

    name: str
    reference: str
    drafts: list[str]
    device: str
    context: int
    sampling: dict[str, object]

    @classmethod
    def of(cls, model: "localspec.Model") -> "Loaded":
        file = _engine(model).plan.target.model
        reference = str(file.path) if file.origin == "path" else file.name
        sampling = dict(_engine(model).sampling)
        return cls(model.name, reference, model.drafts, model.device, model.context, sampling)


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

    def run(self, reply: "localspec.Reply") -> None:
        self._reply = reply
        if self.cancelled:
            reply.cancel()
        for event in reply.events():
            self.events.append(event)


class Runner:
    """Tasks run in order, so a message that is sent during a load simply waits for it.

    The model may have kept the text of any of `chats`.
    """

    def __init__(self) -> None:
        self._tasks = queue.SimpleQueue[Callable[[], None] | None]()
        self.saves = True
        self.chats: set[int] = set()
        self._model: localspec.Model | None = None
        self._reading_ahead = Job()
        self.loading: Loading | None = None
        self.curve: list[float] = []
        self._opening = False
        self._jobs: set[Job] = set()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def load(
        self, name: str, options: dict[str, Any], done: Callable[[Loaded | Exception], object]
    ) -> None:
        """Frees the old model first, since two may not fit. `done` is called on this thread."""
        self._cancel_load()
        loading = self.loading = Loading(name)

        def task() -> None:
            self._free()
            outcome: Loaded | Exception
            try:
                self._opening = True
                model = self._model = localspec.load(name, progress=loading.report, **options)
                outcome, self.curve = Loaded.of(model), model.cost_curve()
            except Exception as error:
                outcome = error
            self._opening = False
            if not loading.cancelled:
                self.loading = None
                done(outcome)

        self._submit(task)

    def reply(
        self, chat: int | None, messages: list[Message], options: dict[str, Any], job: Job
    ) -> Job:
        def task() -> None:
            try:
                model = self._model_for(chat)
                reply, notices = _ask(model, _prompt(model, messages), options)
                job.model = Loaded.of(model).reference
                job.events.extend(notices)
                job.run(reply)
                self.curve = model.cost_curve()
            except Exception as error:
                job.events.append(error)
            finally:
                self._jobs.discard(job)

        self._jobs.add(job)
        self._submit(task)
        return job

    def read_ahead(
        self,
        chat: int | None,
        messages: list[Message],
        options: dict[str, Any],
        counted: Callable[[int], object],
    ) -> None:
        """`counted` is told the prompt's length, on this thread."""
        job = Job()

        def task() -> None:
            from localspec.api.model import read_ahead

            # A prompt that is too long is reported when it is sent.
            with contextlib.suppress(localspec.LocalspecError):
                if not job.cancelled:
                    model = self._model_for(chat)
                    reply = read_ahead(model, _prompt(model, messages), **options)
                    counted(reply.stats.prompt_tokens)
                    job.run(reply)

        self._submit(task)
        self._reading_ahead = job

    def stop_reading_ahead(self) -> None:
        self._reading_ahead.cancel()

    def discard(self, chat: int) -> None:
        """Drops what is kept of a deleted chat's text."""
        from localspec.engine import disk

        disk.clear(label := _label(chat))
        # A model that is being closed may still write it, so it is dropped once more in turn.
        self._submit(
            lambda: _engine(self._model).discard(label) if self._model else disk.clear(label)
        )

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
            task()
        self._free()

    def _model_for(self, chat: int | None) -> "localspec.Model":
        """What is typed into a chat that is not in the history never goes to disk."""
        if self._model is None:
            raise localspec.LoadError("No model is loaded. Press F4 to choose one, then Ctrl+R.")
        _engine(self._model).label = None
        if chat and self.saves:
            _engine(self._model).label = _label(chat)
            self.chats.add(chat)
        return self._model

    def _free(self) -> None:
        if self._model:
            self._model.close()
        self._model = None


def _ask(
    model: "localspec.Model", prompt: list[dict[str, Any]], options: dict[str, Any]
) -> tuple["localspec.Reply", list["localspec.Notice"]]:
    """A tool's schema is its server's to correct, so one that cannot be enforced is left out."""
    with contextlib.suppress(localspec.GrammarError):
        return model.chat(prompt, **options), []
    usable, notices = [], []
    for tool in options.get("tools") or ():
        try:
            model.chat("Hi", tools=[tool]).cancel()
        except localspec.GrammarError as error:
            notices.append(localspec.Notice(f"The tool {tool['name']} is left out. {error}"))
        else:
            usable.append(tool)
    fewer: dict[str, Any] = options | {"tools": usable or None}
    return model.chat(prompt, **fewer), notices


def _label(chat: int) -> str:
    return f"chat {chat}"


def _engine(model: "localspec.Model") -> "Engine":
    from localspec.api.model import engine_of

    return engine_of(model)


def _prompt(model: "localspec.Model", messages: list[Message]) -> list[dict[str, Any]]:
    """A model that cannot see is told the names of earlier images, and refuses a new one."""
    sees = "images" in model.capabilities
    return [part for m in messages for part in m.for_prompt(sees or m is messages[-1])]
