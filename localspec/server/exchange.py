"""One request's place in the queue, its reply, and its cancelling when the client leaves."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from localspec.api.model import Model
from localspec.api.reply import Reply
from localspec.events import Event, Finish
from localspec.server.bodies import ChatBody, CompletionBody
from localspec.server.refusal import Refusal
from localspec.server.shapes import Shapes
from localspec_registry.errors import LocalspecError


class Queue:
    """So many requests decode in `parallel`, and up to `size` more wait."""

    def __init__(self, parallel: int, size: int) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._parallel, self._size = parallel, size

    @property
    def requests(self) -> int:
        return len(self._tasks)

    def require_place(self) -> None:
        if self.requests >= self._parallel + self._size:
            raise Refusal(429, f"{self._size} requests are already waiting. Try again shortly.")

    def hold(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


class _Exchange:
    """Decoding fills `events` at its own pace, so a slow client never holds a place."""

    reply: Reply

    def __init__(self, model: Model, request: Request, body: ChatBody | CompletionBody) -> None:
        self.events = asyncio.Queue[Event | Exception]()
        self.decoding = asyncio.create_task(self._decode(model, body))
        self._watching = asyncio.create_task(self._watch(request))
        self.decoding.add_done_callback(lambda _: self._watching.cancel())

    async def next(self) -> Event:
        event = await self.events.get()
        if isinstance(event, Exception):
            raise Refusal.of(event) if isinstance(event, LocalspecError) else event
        return event

    async def _decode(self, model: Model, body: ChatBody | CompletionBody) -> None:
        try:
            self.reply = await asyncio.to_thread(body.start, model)
            async with contextlib.aclosing(self.reply.aevents()) as events:
                async for event in events:
                    self.events.put_nowait(event)
        except Exception as error:
            self.events.put_nowait(error)

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.decoding.cancel()
        self.events.put_nowait(ClientDisconnect())


async def answer(
    model: Model, queue: Queue, request: Request, body: ChatBody | CompletionBody
) -> Response:
    """A stream starts with the first event, so that a refusal before it keeps its status."""
    queue.require_place()
    exchange = _Exchange(model, request, body)
    queue.hold(exchange.decoding)
    shapes, event = Shapes(model.name, chat=isinstance(body, ChatBody)), await exchange.next()
    if body.stream:
        data = _stream(exchange, event, shapes, body.stream_options.include_usage)
        lines = (f"data: {each}\n\n" async for each in data)
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        return StreamingResponse(lines, headers=headers)
    while not isinstance(event, Finish):
        event = await exchange.next()
    return JSONResponse(shapes.whole(exchange.reply))


async def _stream(
    exchange: _Exchange, event: Event, shapes: Shapes, with_usage: bool
) -> AsyncIterator[str]:
    for chunk in shapes.opening():
        yield json.dumps(chunk)
    try:
        while True:
            for chunk in shapes.chunks(event, with_usage):
                yield json.dumps(chunk)
            if isinstance(event, Finish):
                break
            event = await exchange.next()
        yield "[DONE]"
    except Refusal as refusal:
        yield json.dumps(refusal.body())
    except ClientDisconnect:
        return
