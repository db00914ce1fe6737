"""Loads the chat's model or connects to it, and runs its requests one at a time."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent import futures
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import localspec
from localspec.api import internal
from localspec_tui import figures
from localspec_tui.chat import prompts
from localspec_tui.chat.message import Message
from localspec_tui.chat.passages import PassageChooser
from localspec_tui.chat.prompt_cache import DEFAULT_MEGABYTES, ChatPromptCache
from localspec_tui.opening import open_model

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class ModelState:
    """The model as the screen shows it. `reference` will load it again from any folder."""

    name: str
    reference: str
    drafts: list[str]
    device: str
    context: int
    sampling: dict[str, object]
    takes_images: bool
    thinks: bool
    cost_curve: list[float]
    in_server: bool

    @classmethod
    def of(cls, model: "localspec.Model") -> "ModelState":
        summary, capabilities = internal.summary_of(model), model.capabilities
        return cls(
            name=model.name,
            reference=summary.reference,
            drafts=model.drafts,
            device=model.device,
            context=model.context,
            sampling=dict(summary.sampling),
            takes_images="images" in capabilities,
            thinks="thinking" in capabilities,
            cost_curve=model.cost_curve(),
            in_server=summary.server_keywords is not None,
        )


@dataclass(frozen=True)
class ModelRequest:
    """A model's name, and the keywords of `load`."""

    name: str
    keywords: dict[str, Any]


@dataclass
class ModelLoad:
    """A load and its progress, which the loading thread sets. A later load cancels it.

    `notices` say how its options differ from a server's, and what follows from that. With a
    `failure`, its result is the model that it fell back on.
    """

    name: str
    stage: str = "Starting"
    done: float = 0
    total: float = 0
    cancelled: bool = False
    notices: list[str] = field(default_factory=list)
    failure: Exception | None = None
    result: futures.Future[ModelState] = field(init=False)

    def report(self, progress: localspec.Progress) -> None:
        if self.cancelled:
            raise localspec.LoadError("The load was cancelled.")
        self.stage = f"{figures.STAGES[progress.stage]} {progress.message}"
        self.done, self.total = progress.done, progress.total


@dataclass(frozen=True)
class FittedPrompt:
    """A prompt that `model` has accepted. `last_dropped` is the latest message that it lacks.

    `notices` say which passages it has in the place of whole files.
    """

    model: str
    tokens: int
    last_dropped: Message | None
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class PassageSearch:
    """The progress of a search for passages, in passages."""

    done: int
    total: int


ReplyEvent = FittedPrompt | PassageSearch | localspec.Event


class ModelHost:
    """The owner of the chat's model. The event loop calls it, and reads the replies.

    All that blocks runs in order on one thread, so a message that is sent during a load waits for
    it. That thread calls `updated` whenever a request may have changed the model's state. A request
    that finds the model's server gone first calls `lost`, which is to start another load.
    """

    def __init__(
        self,
        cache: ChatPromptCache,
        updated: Callable[[ModelState], object],
        lost: Callable[[], object],
    ) -> None:
        self._cache, self._updated, self._lost = cache, updated, lost
        self.passages = PassageChooser()
        self._thread = futures.ThreadPoolExecutor(1)
        self._model: localspec.Model | None = None
        self._load: ModelLoad | None = None
        self._in_load = self._in_server = False
        self._request_lock = asyncio.Lock()
        self._read_ahead: asyncio.Task[object] | None = None
        self._chats_to_discard: set[int] = set()

    @property
    def loading(self) -> ModelLoad | None:
        return self._load if self._load and not self._load.result.done() else None

    def load(
        self, wanted: ModelRequest, fallback: ModelRequest | None, settings: Mapping[str, Any]
    ) -> ModelLoad:
        """Any reply must have been stopped. A later one waits for the fallback too."""

        def work() -> ModelState:
            try:
                return self._open(wanted, settings, load)
            except Exception as error:
                if load.cancelled or not fallback or fallback == wanted:
                    raise
                load.name, load.failure = fallback.name, error
            return self._open(fallback, settings, load)

        self._interrupt()
        load = self._load = ModelLoad(wanted.name)
        load.result = self._thread.submit(work)
        return load

    async def reply(
        self,
        chat: int | None,
        messages: list[Message],
        options: dict[str, Any],
        on_event: Callable[[ReplyEvent], None],
    ) -> localspec.Finish:
        """Hands on each event of a reply but the last. Cancelling the task cancels the reply."""

        loop, ended = asyncio.get_running_loop(), threading.Event()

        def show(search: PassageSearch) -> None:
            if not ended.is_set():
                on_event(search)

        def searching(done: int, total: int) -> None:
            if ended.is_set():
                raise futures.CancelledError
            loop.call_soon_threadsafe(show, PassageSearch(done, total))

        def start() -> tuple["localspec.Reply", list[ReplyEvent]]:
            model = self._require_model()
            arranged, told = self.passages.arrange(model, messages, options, searching)
            prompt = prompts.prompt_for(model, arranged)
            reply, notices = prompts.start_reply(model, prompt, self._cache.label(chat), options)
            return reply, [replace(self._fitted(reply, messages), notices=told), *notices]

        self.stop_reading_ahead()
        async with self._one_request():
            try:
                reply, first_events = await self._call(start)
                for first in first_events:
                    on_event(first)
                async with contextlib.aclosing(reply.aevents()) as events:
                    while not isinstance(event := await anext(events), localspec.Finish):
                        if isinstance(event, localspec.Notice):
                            self._thread.submit(self._report_state)
                        if not prompts.is_about_dropping(event):
                            on_event(event)
                return event
            finally:
                ended.set()
                self._thread.submit(lambda: self._cache.discard_unsent(self._model))

    async def read_ahead(
        self,
        chat: int | None,
        messages: list[Message],
        options: dict[str, Any],
        on_fitted: Callable[[FittedPrompt], None],
    ) -> None:
        """Prefills a prompt whose last message is still being typed. Any request cancels this."""

        def start() -> tuple["localspec.Reply", FittedPrompt]:
            model = self._require_model()
            label = self._cache.label(chat, unsent=bool(messages[-1].text()))
            arranged, _ = self.passages.arrange(model, messages, options, None)
            reply = prompts.prefill(model, prompts.prompt_for(model, arranged), label, options)
            return reply, self._fitted(reply, messages)

        self.stop_reading_ahead()
        self._read_ahead = asyncio.current_task()
        # A prompt that is too long, and the cost of growing the context, are told with the reply.
        with contextlib.suppress(localspec.LocalspecError):
            async with self._one_request():
                reply, fitted = await self._call(start)
                on_fitted(fitted)
                await reply.atext()

    async def fit(self, messages: list[Message], options: dict[str, Any]) -> FittedPrompt:
        """Works out how a prompt would fit the context, without running the model."""

        def work() -> FittedPrompt:
            model = self._require_model()
            arranged, _ = self.passages.arrange(model, messages, options, None)
            prompt = prompts.prompt_for(model, arranged, sending=False)
            try:
                return self._fitted(prompts.prefill(model, prompt, None, options), messages)
            except localspec.ContextError:
                # Not even its last turn fits, so the next prompt will leave out all of it.
                return FittedPrompt("", 0, messages[-1])

        return await self._call(work)

    def stop_reading_ahead(self) -> None:
        if self._read_ahead:
            self._read_ahead.cancel()

    def discard(self, chat: int) -> None:
        """Deletes a chat's cached prompts."""
        self.stop_reading_ahead()
        self._cache.delete_files(chat)
        # A request that is under way may still cache some, so the rest waits for its end.
        self._chats_to_discard.add(chat)
        if not self._request_lock.locked():
            self._clean_cache()

    def stop(self, seconds: float) -> bool:
        """Frees the model, and tells whether that was done.

        A load or a server is awaited only for `seconds`.
        """
        self._interrupt()
        self._clean_cache()
        freed = self._thread.submit(self._free)
        # Long chats take longer to write to disk, and that is waited for.
        while not futures.wait([freed], seconds).done:
            if self._in_load or self._in_server:
                return False
        return True

    def _interrupt(self) -> None:
        self.stop_reading_ahead()
        if self._load:
            self._load.cancelled = True

    @contextlib.asynccontextmanager
    async def _one_request(self) -> AsyncIterator[None]:
        async with self._request_lock:
            if (model := self._model) and internal.has_lost_server(model) and not self.loading:
                self._lost()
            self._clean_cache()
            try:
                yield
            finally:
                self._clean_cache()
                self._thread.submit(self._report_state)

    async def _call(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _clean_cache(self) -> None:
        chats, self._chats_to_discard = self._chats_to_discard, set()

        def work() -> None:
            for chat in chats:
                self._cache.discard(chat, self._model)
            self._cache.clean(self._model)

        self._thread.submit(work)

    # The methods below run on the thread.

    def _open(
        self, request: ModelRequest, settings: Mapping[str, Any], load: ModelLoad
    ) -> ModelState:
        """Frees the old model first, since two may not fit."""
        self._free()
        self._in_load = True
        try:
            notify, own = load.notices.append, {"disk_cache": DEFAULT_MEGABYTES}
            self._model = open_model(
                request.name, request.keywords, settings, notify, load.report, own
            )
            self._in_server = (state := ModelState.of(self._model)).in_server
            return state
        finally:
            self._in_load = False

    def _require_model(self) -> "localspec.Model":
        if self._model is None:
            raise localspec.LoadError("No model is loaded. Press F4 to choose one, then Ctrl+R.")
        return self._model

    def _fitted(self, reply: "localspec.Reply", messages: list[Message]) -> FittedPrompt:
        model = internal.summary_of(self._require_model()).reference
        last_dropped = prompts.last_dropped(messages, reply.dropped)
        return FittedPrompt(model, reply.stats.prompt_tokens, last_dropped)

    def _report_state(self) -> None:
        with contextlib.suppress(localspec.LocalspecError):  # The next request reports it.
            self._updated(ModelState.of(self._require_model()))

    def _free(self) -> None:
        """Closing writes the cached prompts, and a chat may be deleted meanwhile."""
        if self._model:
            self._cache.clean(self._model)
            self._cache.discard_unsent(self._model)
            self._model.close()
            self._model = None
        self._cache.clean(None)
