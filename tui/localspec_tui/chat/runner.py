"""The one thread on which the chat's model is loaded and run."""

import collections
import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import localspec
from localspec.interrupt import Interrupt
from localspec.model import engine_of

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

    @classmethod
    def of(cls, model: localspec.Model) -> "Loaded":
        file = engine_of(model).plan.target.model
        reference = str(file.path) if file.origin == "path" else file.name
        curve = model.cost_curve()
        return cls(model.name, reference, model.drafts, model.device, model.context, curve)


class Job:
    """A reply that is queued or under way. The screen drains `events` on a timer."""

    def __init__(self) -> None:
        self.events = collections.deque[localspec.Event | Exception]()
        self.curve: list[float] = []
        self._cancelled = False
        self._reply: localspec.Reply | None = None

    def cancel(self) -> None:
        self._cancelled = True
        if self._reply:
            self._reply.cancel()

    def run(self, model: localspec.Model, messages: Messages, options: dict[str, Any]) -> None:
        self._reply = model.chat(messages, **options)
        if self._cancelled:
            self._reply.cancel()
        for event in self._reply.events():
            if isinstance(event, localspec.Finish):
                self.curve = model.cost_curve()
            self.events.append(event)


class Runner:
    """Tasks run in order, so a message that is sent during a load simply waits for it."""

    def __init__(self) -> None:
        self._tasks = queue.SimpleQueue[Callable[[], None] | None]()
        self._model: localspec.Model | None = None
        self._reading_ahead = Interrupt()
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
                model = self._model = localspec.load(name, **loading)
            except Exception as error:
                done(error)
            else:
                done(Loaded.of(model))

        self._submit(task)

    def reply(self, messages: Messages, options: dict[str, Any], afresh: bool = False) -> Job:
        """With `afresh`, the drafters first forget the replies that they have seen."""
        job = Job()
        self._jobs.add(job)
        self._submit(functools.partial(self._reply, job, messages, options, afresh))
        return job

    def read_ahead(
        self, messages: Messages, max_tokens: int | None, counted: Callable[[int], object]
    ) -> None:
        """`counted` is told the prompt's length, on this thread."""
        interrupt = Interrupt()

        def task() -> None:
            from localspec.readahead import read_ahead

            # A prompt that is too long is reported when it is sent.
            with contextlib.suppress(localspec.LocalspecError):
                if self._model and not interrupt.is_set():
                    engine = engine_of(self._model)
                    tokens = engine.prompts.chat(messages, max_tokens).tokens
                    counted(len(tokens))
                    read_ahead(engine, tokens, interrupt)

        self._submit(task)
        self._reading_ahead = interrupt

    def stop_reading_ahead(self) -> None:
        self._reading_ahead.set()

    def stop(self, seconds: float) -> bool:
        """Frees the model, and tells whether that was done in time."""
        for job in list(self._jobs):
            job.cancel()
        self._submit(None)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _submit(self, task: Callable[[], None] | None) -> None:
        self.stop_reading_ahead()
        self._tasks.put(task)

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
        self._free()

    def _reply(self, job: Job, messages: Messages, options: dict[str, Any], afresh: bool) -> None:
        try:
            if self._model is None:
                raise localspec.LoadError(
                    "No model is loaded. Press F4 to choose one, then Ctrl+R."
                )
            if afresh:
                engine_of(self._model).decoder.speculator.successors.clear()
            job.run(self._model, messages, options)
        except Exception as error:
            job.events.append(error)
        finally:
            self._jobs.discard(job)

    def _free(self) -> None:
        if self._model:
            self._model.close()
        self._model = None
