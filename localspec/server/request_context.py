"""A request's life in the server: its place in the queue, its work, and its cancellation."""

import asyncio
import contextlib
import itertools
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from localspec.api.internal import grow_context
from localspec.api.model import Model
from localspec.api.reply import Reply
from localspec.events import Event, Finish, Notice, Prefill, Stats, Step
from localspec.server import bodies
from localspec.server.api_error import GONE, APIError
from localspec.server.bodies import Body
from localspec.server.calls import CallFilter, InvalidCallError
from localspec.server.formatter import ChoiceState, ResponseFormatter, to_json
from localspec.server.generate_request import GenerateRequest
from localspec.server.names import ServedModel
from localspec.server.pool import ModelPool
from localspec.server.response_store import ResponseStore
from localspec.server.security import DROPPED_HEADER
from localspec.server.threads import in_thread

log = logging.getLogger(__name__)
PING_SECONDS = 10.0
_MOST_NAMES_LOGGED = 12
_Body = TypeVar("_Body", bound=Body)
_Result = TypeVar("_Result")


@dataclass
class ServerState:
    """The state that all requests share. `requests` counts those that hold a place.

    Beside those that decode together, up to `queue` may wait. `truncate` is None where the server
    leaves that to each request.
    """

    pool: ModelPool
    queue: int
    truncate: bool | None
    requests: int = 0
    responses: ResponseStore = field(default_factory=ResponseStore)
    # A parsed body can take thirty times its size.
    parsing: asyncio.Lock = field(default_factory=asyncio.Lock)
    stopped: asyncio.Event = field(default_factory=asyncio.Event)

    def require_place(self) -> None:
        if self.requests >= self.pool.parallel + self.queue:
            raise APIError(429, f"{self.queue} requests are already waiting. Try again shortly.")


class _UnwatchedStream(StreamingResponse):
    """A stream without Starlette's watch for a disconnect, which keeps the reply in a cycle."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


class RequestContext:
    """One HTTP request, as a route's handler sees it.

    Its work runs as a task, which is cancelled when the client leaves or the server stops. It keeps
    its place until that task has ended. The task never waits for the client, so a slow reader holds
    no place.
    """

    def __init__(self, state: ServerState, request: Request) -> None:
        self.state, self.request, self.pool = state, request, state.pool
        self._has_place = False
        self._work: asyncio.Task[Any] | None = None
        self._progressed = asyncio.Event()
        self._failure: APIError | None = None
        self._model = ""
        self._choices: list[ChoiceState] = []
        self._ignored: list[str] = []

    @property
    def abandoned(self) -> bool:
        """Whether the work has been cancelled. A thread that does the work may ask."""
        return bool(self._work and self._work.cancelling())

    async def read_body(self, kind: type[_Body]) -> _Body:
        """A slow client holds no place while it sends, unless it has sent much."""
        self.state.require_place()
        data = await bodies.read(self.request, when_large=self._take_place)
        self._take_place()
        async with self.state.parsing:
            body, self._ignored = await in_thread(lambda: _parse(kind, data))
        return body

    async def call(
        self,
        name: str,
        work: Callable[[Model, ServedModel], _Result],
        keep_alive: float | None = None,
    ) -> _Result:
        """Runs `work` on a thread, with the model in memory."""

        async def run() -> _Result:
            served = await self._find(name)
            async with self.pool.use(served, keep_alive) as entry:
                return await in_thread(work, entry.model, served)

        self._take_place()
        task = self._start(run)
        await asyncio.wait([task])
        if self._failure:
            raise self._failure
        return cast(_Result, task.result())

    async def generate(self, request: GenerateRequest, formatter: ResponseFormatter) -> Response:
        """A stream starts with the first step, so that an error before it keeps its status."""
        formatter.is_stream = request.stream
        work = self._start(lambda: self._decode(request, formatter))
        while not (work.done() or (request.stream and formatter.choices)):
            await self._wait_for_progress(PING_SECONDS)
        if error := self._failure:
            in_stream = formatter.started or formatter.streams_error(error)
            if not (request.stream and in_stream):
                raise error
        headers = {DROPPED_HEADER: str(self._dropped)} if self._dropped else {}
        if not request.stream:
            return json_response(formatter.body(), headers=headers)
        headers |= {"Content-Type": formatter.media_type, "Cache-Control": "no-cache"}
        return _UnwatchedStream(self._stream(work, formatter), headers=headers)

    def release(self, status: int) -> None:
        """Gives up the place and writes the log's line, once the work has ended."""
        if self._work and not self._work.done():
            self._work.add_done_callback(lambda _: self.release(status))
            return
        if self._has_place:
            self.state.requests -= 1
        if self._has_place or status >= 400:
            log.info(self._summary(self._failure.status if self._failure else status))

    @property
    def _dropped(self) -> int:
        return max((choice.reply.dropped for choice in self._choices), default=0)

    def _take_place(self) -> None:
        if not self._has_place:
            self.state.require_place()
            self.state.requests += 1
            self._has_place = True

    def _start(self, work: Callable[[], Awaitable[object]]) -> asyncio.Task[object]:
        """The task never raises. What ends it early is kept in `_failure`."""

        async def client_leaves() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass

        def cancel(_: object) -> None:
            if self._work and not self.abandoned:  # A second time would end its wait for a thread.
                self._work.cancel()

        async def run() -> object:
            causes = [*map(asyncio.create_task, (client_leaves(), self.state.stopped.wait()))]
            for cause in causes:
                cause.add_done_callback(cancel)
            try:
                return await work()
            except asyncio.CancelledError:
                if self.state.stopped.is_set():
                    self._failure = APIError(503, "The server was stopped.")
                else:
                    self._failure = APIError(GONE, "The client has left.")
            except Exception as error:
                self._failure = APIError.of(error)
            finally:
                for cause in causes:
                    cause.cancel()
                self._progressed.set()
            return None

        self._work = asyncio.create_task(run())
        return self._work

    async def _find(self, name: str) -> ServedModel:
        served = await self.pool.find(name)
        self._model = served.name
        return served

    async def _decode(self, request: GenerateRequest, formatter: ResponseFormatter) -> None:
        async def read(choice: ChoiceState) -> None:
            step: list[Event] = []
            async with contextlib.aclosing(choice.reply.aevents()) as events:
                async for event in events:
                    if isinstance(event, Notice) and event.message not in entry.details.notices:
                        log.info(event.message)
                    if isinstance(event, Prefill) and not choice.stats.tokens:
                        choice.stats = choice.reply.stats
                    if isinstance(event, Finish) and request.prefill_only:
                        step.append(Finish("length", replace(event.stats, tokens=0)))
                    elif not request.prefill_only:
                        try:
                            step += choice.filter.passed(event)
                        except InvalidCallError:
                            formatter.add_step(choice, step)
                            raise
                    if isinstance(event, Prefill | Step | Finish):
                        formatter.add_step(choice, step)
                        self._progressed.set()
                        step = []
                    if choice.reason:  # A formatter may end it before the model does.
                        break

        served = await self._find(request.model)
        async with self.pool.use(served, request.keep_alive) as entry:
            request = await in_thread(request.with_files_read, entry.model, lambda: self.abandoned)
            async with entry.prompt_lock:
                if request.context:
                    await in_thread(grow_context, entry.model, request.context)
                replies = request.start(entry.model, served.preset, self.state.truncate)
                wanted = itertools.takewhile(lambda _: not self.abandoned, replies)
                ready: list[Reply] = await in_thread(list, wanted)
                in_pieces = request.stream and formatter.calls_in_pieces
                self._choices = [
                    ChoiceState(index, reply, reply.stats, CallFilter(in_pieces))
                    for index, reply in enumerate(ready)
                ]
            formatter.model, formatter.choices = served.name, self._choices
            readers = [asyncio.create_task(read(choice)) for choice in self._choices]
            try:
                await asyncio.gather(*readers)
            finally:
                for reader in readers:  # That cancels its reply too.
                    reader.cancel()

    async def _wait_for_progress(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._progressed.wait()
        self._progressed.clear()

    async def _stream(
        self, work: asyncio.Task[object], formatter: ResponseFormatter
    ) -> AsyncIterator[str]:
        clock = asyncio.get_running_loop().time
        ping_due = clock() + PING_SECONDS
        while not (work.done() or formatter.finished):
            if (text := formatter.take_text()) or clock() >= ping_due:
                yield text or formatter.ping()
                ping_due = clock() + PING_SECONDS
            await self._wait_for_progress(max(ping_due - clock(), PING_SECONDS / 10))
        # The last frames wait for the work, so that the place is free before the client asks again.
        await asyncio.wait([work])
        if formatter.finished:
            yield formatter.take_text() + formatter.last_line
        else:
            yield formatter.take_text(self._failure)

    def _summary(self, status: int) -> str:
        """The log's line, which has nothing that a client wrote but its route and fields' names."""
        words = [self.request.method, _printable(self.request.scope["path"]), str(status)]
        words += [f"model={self._model}"] if self._model else []
        if stats := [choice.reply.stats for choice in self._choices]:
            words += stats_words(stats)
        if self._dropped:
            words.append(f"dropped={self._dropped}")
        if invalid := sum(len(choice.filter.invalid) for choice in self._choices):
            words.append(f"invalid_calls={invalid}")
        if self._ignored:
            words.append(f"ignored={','.join(map(_printable, self._ignored))}")
        return " ".join(words)


def json_response(value: object, status: int = 200, headers: Any = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def _parse(kind: type[_Body], data: bytes) -> tuple[_Body, list[str]]:
    """The body, and the names of the fields that are ignored."""
    body = kind.parse(data)
    return body, list(dict.fromkeys(body.ignored()))[:_MOST_NAMES_LOGGED]


def stats_words(stats: Sequence[Stats]) -> list[str]:
    """The figures of a request's replies, for its line in the log."""
    return [
        f"prompt={sum(s.prompt_tokens for s in stats)}",
        f"cached={sum(s.cached_tokens for s in stats)}",
        f"tokens={sum(s.tokens for s in stats)}",
        f"speed={sum(s.tokens_per_second for s in stats):.1f}/s",
        f"accepted={sum(s.accepted for s in stats)}/{sum(s.drafted for s in stats)}",
    ]


def _printable(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./:-]", "?", name[:60])
