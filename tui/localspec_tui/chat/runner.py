"""The one thread on which the chat's model is loaded and run."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import localspec
from localspec.api.model import engine_of, read_ahead

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Loaded:
    """What the screen shows of the model. `reference` will load it again from any folder."""

    name: str
    reference: str
    drafts: list[str]
    device: str
    context: int
    curve: list[float]
    sampling: dict[str, object]

    @classmethod
    def of(cls, model: localspec.Model) -> "Loaded":
        file = engine_of(model).plan.target.model
        reference = str(file.path) if file.origin == "path" else file.name
        learned = model.cost_curve(), dict(engine_of(model).sampling)
        return cls(model.name, reference, model.drafts, model.device, model.context, *learned)


class Job:
    """A reply that is queued or under way. The screen drains `events` on a timer."""

    def __init__(self) -> None:
        self.events = collections.deque[localspec.Event | Exception]()
        self.curve: list[float] = []
        self.cancelled = False
        self._reply: localspec.Reply | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if self._reply:
            self._reply.cancel()

    def run(self, model: localspec.Model, reply: localspec.Reply) -> None:
        self._reply = reply
        if self.cancelled:
            reply.cancel()
        for event in reply.events():
            if isinstance(event, localspec.Finish):
                self.curve = model.cost_curve()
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
        self._loading = False
        self._jobs: set[Job] = set()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def load(
        self, name: str, loading: dict[str, Any], done: Callable[[Loaded | Exception], object]
    ) -> None:
        """Frees the old model first, since two may not fit. `done` is called on this thread."""

        def task() -> None:
            self._free()
            try:
                self._loading = True
                model = self._model = localspec.load(name, **loading)
            except Exception as error:
                done(error)
            else:
                done(Loaded.of(model))
            finally:
                self._loading = False

        self._submit(task)

    def reply(self, chat: int | None, messages: Messages, options: dict[str, Any]) -> Job:
        job = Job()

        def task() -> None:
            try:
                model = self._model_for(chat)
                job.run(model, model.chat(messages, **options))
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
        messages: Messages,
        max_tokens: int | None,
        counted: Callable[[int], object],
    ) -> None:
        """`counted` is told the prompt's length, on this thread."""
        job = Job()

        def task() -> None:
            # A prompt that is too long is reported when it is sent.
            with contextlib.suppress(localspec.LocalspecError):
                if not job.cancelled:
                    reply = read_ahead(model := self._model_for(chat), messages, max_tokens)
                    counted(reply.stats.prompt_tokens)
                    job.run(model, reply)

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
            lambda: engine_of(self._model).discard(label) if self._model else disk.clear(label)
        )

    def stop(self, seconds: float) -> bool:
        """Frees the model, and tells whether that was done. A load is awaited for `seconds`."""
        for job in list(self._jobs):
            job.cancel()
        self._submit(None)
        self._thread.join(seconds)
        while self._thread.is_alive() and not self._loading:
            self._thread.join(seconds)  # Long chats are being written to disk.
        return not self._thread.is_alive()

    def _submit(self, task: Callable[[], None] | None) -> None:
        self.stop_reading_ahead()
        self._tasks.put(task)

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
        self._free()

    def _model_for(self, chat: int | None) -> localspec.Model:
        """What is typed into a chat that is not in the history never goes to disk."""
        if self._model is None:
            raise localspec.LoadError("No model is loaded. Press F4 to choose one, then Ctrl+R.")
        engine_of(self._model).label = None
        if chat and self.saves:
            engine_of(self._model).label = _label(chat)
            self.chats.add(chat)
        return self._model

    def _free(self) -> None:
        if self._model:
            self._model.close()
        self._model = None


def _label(chat: int) -> str:
    return f"chat {chat}"
