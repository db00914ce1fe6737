"""One request's wait in the queue, its reply, and its cancelling when the client leaves."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterator

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from localspec.events import Event, Finish
from localspec.model import Model
from localspec.server.bodies import ChatBody, CompletionBody
from localspec.server.refusal import Refusal
from localspec.server.shapes import Shapes
from localspec_registry.errors import LocalspecError

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Queue:
    """One request decodes; up to `size` more wait, in order."""

    def __init__(self, size: int) -> None:
        self.turn = asyncio.Lock()
        self.requests = 0
        self._size = size

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        if self.requests > self._size:
            raise Refusal(429, f"{self._size} requests are already waiting. Try again shortly.")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1


class Exchange(Response):
    def __init__(self, model: Model, queue: Queue, body: ChatBody | CompletionBody) -> None:
        super().__init__()
        self._model, self._queue, self._request = model, queue, body
        self._shapes = Shapes(model.name, chat=isinstance(body, ChatBody))
        # Decoding fills this at its own pace, so a slow reader never holds the model.
        self._events = asyncio.Queue[Event | Refusal]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._answer(scope, receive, send)),
                group.create_task(_departure(receive)),
            ]
            tasks.append(group.create_task(self._decode()))
            await asyncio.wait(tasks[:2], return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()

    async def _decode(self) -> None:
        try:
            with self._queue.place():
                self._reply = await asyncio.to_thread(self._request.start, self._model)
                async with self._queue.turn, contextlib.aclosing(self._reply.aevents()) as events:
                    async for event in events:
                        self._events.put_nowait(event)
        except Refusal as refusal:
            self._events.put_nowait(refusal)
        except LocalspecError as error:
            self._events.put_nowait(Refusal.of(error))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        event = await self._events.get()
        if self._request.stream and not isinstance(event, Refusal):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            async for data in self._stream(event):
                line = f"data: {data}\n\n".encode()
                await send({"type": "http.response.body", "body": line, "more_body": True})
            await send({"type": "http.response.body", "body": b""})
            return
        while not isinstance(event, Finish | Refusal):
            event = await self._events.get()
        if isinstance(event, Refusal):
            await event.response()(scope, receive, send)
        else:
            await JSONResponse(self._shapes.whole(self._reply))(scope, receive, send)

    async def _stream(self, event: Event | Refusal) -> AsyncIterator[str]:
        for chunk in self._shapes.opening():
            yield json.dumps(chunk)
        while not isinstance(event, Refusal):
            for chunk in self._shapes.chunks(event, self._request.stream_options.include_usage):
                yield json.dumps(chunk)
            if isinstance(event, Finish):
                yield "[DONE]"
                return
            event = await self._events.get()
        yield json.dumps(event.body())


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
