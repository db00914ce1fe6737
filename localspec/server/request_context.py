"""One request: its place in the queue, its work, and its cancelling when the client leaves."""

import asyncio
import contextlib
import itertools
import logging
import re
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from localspec.api.internal import grow_context
from localspec.api.model import Model
from localspec.api.reply import Reply
from localspec.events import Event, Finish, Notice, Prefill, Step
from localspec.server import bodies
from localspec.server.api_error import GONE, APIError
from localspec.server.bodies import Body
from localspec.server.calls import CallFilter, InvalidCallError
from localspec.server.formatter import ChoiceState, ResponseFormatter, to_json
from localspec.server.generate_request import GenerateRequest
from localspec.server.names import ServedModel
from localspec.server.pool import ModelPool, PoolEntry
from localspec.server.recent import RecentItems
from localspec.server.security import DROPPED_HEADER
from localspec.server.threads import in_thread

log = logging.getLogger(__name__)
PING_SECONDS = 10.0
_MOST_NAMES_LOGGED = 12
_Body = TypeVar("_Body", bound=Body)
_Result = TypeVar("_Result")
_Batch = tuple[ChoiceState, list[Event]]


@dataclass
class ServerState:
    """Beside those that decode together, up to `queue` may wait. `requests` are in hand.

    `truncate` is None where the server leaves that to each request.
    """

    pool: ModelPool
    queue: int
    truncate: bool | None
    requests: int = 0
    recent: RecentItems = field(default_factory=RecentItems)
    # A parsed body can take thirty times its size.
    parsing: asyncio.Lock = field(default_factory=asyncio.Lock)
    stopped: asyncio.Event = field(default_factory=asyncio.Event)

    def require_place(self) -> None:
        if self.requests >= self.pool.parallel + self.queue:
            raise APIError(429, f"{self.queue} requests are already waiting. Try again shortly.")


class _UnwatchedStream(StreamingResponse):
    """The exchange sees its client leave. Starlette's own watch would keep the reply in a cycle."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


class RequestContext:
    """Its place is kept until its work has ended, whenever the client leaves."""

    def __init__(self, service: ServerState, request: Request) -> None:
        self.request, self.pool = request, service.pool
        self.service, self._seated = service, False
        self._work: asyncio.Task[Any] | None = None
        # Decoding fills this at its own pace, so a slow client never holds a place.
        self._batches = asyncio.Queue[_Batch | APIError]()
        self._failure: APIError | None = None
        self._model = ""
        self._replies: list[Reply] = []
        self._answers: list[ChoiceState] = []
        self._ignored: list[str] = []

    @property
    def abandoned(self) -> bool:
        """Whether the client has left. A thread that does the work may ask."""
        return bool(self._work and self._work.cancelling())

    async def body(self, kind: type[_Body]) -> _Body:
        """A slow client holds no place while it sends, unless it has sent much."""
        self.service.require_place()
        data = await bodies.read(self.request, when_large=self._sit)
        self._sit()
        async with self.service.parsing:
            body, self._ignored = await in_thread(lambda: _parsed(kind, data))
        return body

    async def call(
        self,
        name: str,
        work: Callable[[Model, ServedModel], _Result],
        keep_alive: float | None = None,
    ) -> _Result:
        """Runs `work` on a thread, with the model in memory."""

        async def run() -> _Result:
            named = await self._find(name)
            async with self.pool.use(named, keep_alive) as loaded:
                return await in_thread(work, loaded.model, named)

        self._sit()
        task = self._start(run())
        await asyncio.wait([task])
        if self._failure:
            raise self._failure
        return task.result()

    async def answer(self, ask: GenerateRequest, writer: ResponseFormatter) -> Response:
        """A stream starts with the first event, so that a refusal before it keeps its status."""
        work = self._start(self._decode(ask, writer))
        first = None
        while not first and not (ask.stream and self._replies):
            first = await self._next(PING_SECONDS)
        if isinstance(first, APIError) and not (ask.stream and writer.streams(first)):
            raise first
        dropped = max((reply.dropped for reply in self._replies), default=0)
        headers = {DROPPED_HEADER: str(dropped)} if dropped else {}
        if ask.stream:
            headers |= {"Content-Type": writer.media_type, "Cache-Control": "no-cache"}
            return _UnwatchedStream(self._stream(work, first, writer), headers=headers)
        batch = first
        while not isinstance(batch, APIError):
            assert batch
            list(writer.follow(*batch, stream=False))
            if await _has_ended(work, writer):
                return json_response(writer.whole(), headers=headers)
            batch = await self._batches.get()
        raise batch

    def leave(self, status: int) -> None:
        """Gives up the place and writes the log's line, once the work has ended."""
        if self._work and not self._work.done():
            self._work.add_done_callback(lambda _: self.leave(status))
            return
        self.service.requests -= self._seated
        if self._seated or status >= 400:
            log.info(self._summary(self._failure.status if self._failure else status))
        # A cancelled task's traceback leads back here, and the cycle would keep the reply.
        self._work = None

    def _sit(self) -> None:
        if not self._seated:
            self.service.require_place()
            self.service.requests += 1
            self._seated = True

    def _start(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        async def client_leaves() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass

        def cancel(_: object) -> None:
            if not task.cancelling():  # A second time would end its wait for a thread.
                task.cancel()

        def tell(_: object) -> None:
            for cause in causes:
                cause.cancel()
            if task.cancelled() and self.service.stopped.is_set():
                self._failure = APIError(503, "The server was stopped.")
            elif task.cancelled():
                self._failure = APIError(GONE, "The client has left.")
            elif error := task.exception():
                self._failure = APIError.of(error)
            if self._failure:
                self._batches.put_nowait(self._failure)

        self._work = task = asyncio.create_task(work)
        causes = [*map(asyncio.create_task, (client_leaves(), self.service.stopped.wait()))]
        for cause in causes:
            cause.add_done_callback(cancel)
        task.add_done_callback(tell)
        return task

    async def _find(self, name: str) -> ServedModel:
        named = await self.pool.find(name)
        self._model = named.name
        return named

    async def _decode(self, ask: GenerateRequest, writer: ResponseFormatter) -> None:
        named = await self._find(ask.model)
        async with self.pool.use(named, ask.keep_alive) as loaded:
            async with loaded.preparing:
                if ask.context:
                    await in_thread(grow_context, loaded.model, ask.context)
                replies = ask.start(loaded.model, named.preset, self.service.truncate)
                wanted = itertools.takewhile(lambda _: not self.abandoned, replies)
                self._replies = await in_thread(list, wanted)
            writer.model = named.name
            in_pieces = ask.stream and writer.calls_in_pieces
            writer.answers = self._answers = [
                ChoiceState(index, reply, reply.stats, CallFilter(in_pieces))
                for index, reply in enumerate(self._replies)
            ]
            try:
                await asyncio.gather(*(self._read(each, ask, loaded) for each in self._answers))
            finally:
                for reply in self._replies:
                    reply.cancel()

    async def _read(self, answer: ChoiceState, ask: GenerateRequest, loaded: PoolEntry) -> None:
        batch: list[Event] = []
        async with contextlib.aclosing(answer.reply.aevents()) as events:
            async for event in events:
                if isinstance(event, Notice) and event.message not in loaded.notices:
                    log.info(event.message)
                if isinstance(event, Prefill) and not answer.stats.tokens:
                    answer.stats = answer.reply.stats
                if isinstance(event, Finish) and ask.prefill_only:
                    batch.append(Finish("length", replace(event.stats, tokens=0)))
                elif not ask.prefill_only:
                    try:
                        batch += answer.filter.passed(event)
                    except InvalidCallError:
                        self._batches.put_nowait((answer, batch))
                        raise
                if isinstance(event, Prefill | Step | Finish):
                    self._batches.put_nowait((answer, batch))
                    batch = []

    async def _next(self, seconds: float) -> _Batch | APIError | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._batches.get()
        return None

    async def _stream(
        self, work: asyncio.Task[None], batch: _Batch | APIError | None, writer: ResponseFormatter
    ) -> AsyncIterator[str]:
        clock = asyncio.get_running_loop().time
        yield "".join(map(writer.line, writer.opening()))
        due = clock() + PING_SECONDS
        while not isinstance(batch, APIError):
            lines = "".join(map(writer.line, writer.follow(*batch, stream=True))) if batch else ""
            if await _has_ended(work, writer):
                yield lines + writer.last_line
                return
            if lines or clock() >= due:
                yield lines or writer.ping()
                due = clock() + PING_SECONDS
            batch = await self._next(max(due - clock(), PING_SECONDS / 10))
        yield "".join(map(writer.line, writer.failed(batch)))

    def _summary(self, status: int) -> str:
        """Holds nothing that a client wrote but its route and the names of fields."""
        words = [self.request.method, _printable(self.request.scope["path"]), str(status)]
        words += [f"model={self._model}"] if self._model else []
        if stats := [reply.stats for reply in self._replies]:
            accepted, drafted = sum(s.accepted for s in stats), sum(s.drafted for s in stats)
            words += [
                f"prompt={sum(s.prompt_tokens for s in stats)}",
                f"cached={sum(s.cached_tokens for s in stats)}",
                f"tokens={sum(s.tokens for s in stats)}",
                f"speed={sum(s.tokens_per_second for s in stats):.1f}/s",
                f"accepted={accepted}/{drafted}",
            ]
        if dropped := max((reply.dropped for reply in self._replies), default=0):
            words.append(f"dropped={dropped}")
        if invalid := sum(len(answer.filter.invalid) for answer in self._answers):
            words.append(f"invalid_calls={invalid}")
        if self._ignored:
            words.append(f"ignored={','.join(map(_printable, self._ignored))}")
        return " ".join(words)


def json_response(value: object, status: int = 200, headers: Any = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def _parsed(kind: type[_Body], data: bytes) -> tuple[_Body, list[str]]:
    """With the names of the fields that are ignored."""
    body = kind.parse(data)
    return body, list(dict.fromkeys(body.ignored()))[:_MOST_NAMES_LOGGED]


async def _has_ended(work: asyncio.Task[None], writer: ResponseFormatter) -> bool:
    """If so, the place is free before the client can ask again."""
    if ended := all(answer.reason for answer in writer.answers):
        await asyncio.wait([work])
    return ended


def _printable(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./:-]", "?", name[:60])
