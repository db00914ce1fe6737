"""The server's side of one connected model."""

import asyncio
import contextlib
import functools
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from localspec.api import internal
from localspec.api.embedding_model import EmbeddingModel
from localspec.api.model import Model, reference_of
from localspec.api.remote import wire
from localspec.api.reply import Reply, batches_of
from localspec.engine.cache.host import IN_MEMORY
from localspec.errors import ServerError
from localspec.events import Finish
from localspec.options import RequestOptions
from localspec.server.api_error import APIError
from localspec.server.names import ServedModel, identity_of
from localspec.server.pool import ModelPool, PoolEntry
from localspec.server.request_context import stats_words
from localspec.server.threads import in_thread
from localspec.text.input.messages import Message
from localspec_registry import library
from localspec_registry.errors import LocalspecError, ModelNotFoundError
from localspec_registry.progress import Progress

log = logging.getLogger(__name__)
_MEMBERS = {"embed", "rerank", "tokenize", "detokenize", "cost_curve", "_summary"}
_PAUSE_SECONDS = 0.5


class Session:
    """The calls of one connection, each of which runs as a task. The first is `open`.

    Its prompts have none of the salt that HTTP clients' have. Its model does not expire, but
    between calls the pool may unload that for another, and then the next call loads it again.
    """

    def __init__(self, pool: ModelPool, writer: asyncio.StreamWriter) -> None:
        self.calls: dict[int, asyncio.Task[None]] = {}
        self._pool, self._writer = pool, writer
        self._replies: dict[int, tuple[Reply, asyncio.Semaphore]] = {}
        self._served: ServedModel | None = None
        self._ended = False
        # A prompt that no history holds belongs to this connection, and ends with it.
        own = f"{IN_MEMORY}{secrets.token_hex(8)}"
        self._own_labels = {None: own, internal.UNSENT: f"{own} {internal.UNSENT}"}

    async def serve(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                [length] = wire.LENGTH.unpack(await reader.readexactly(wire.LENGTH.size))
                self._take(*wire.unpack(await reader.readexactly(length)))
        finally:
            # A reply that the server's end cuts must not reach its reader as a cancelled one.
            self._ended = True
            for number in list(self.calls):
                self._cancel(number)
            self._discard(None)
            try:
                await asyncio.gather(*self.calls.values(), return_exceptions=True)
            finally:
                self._pool.disconnect(self)

    def _take(self, number: int, word: str, arguments: tuple[Any, ...]) -> None:
        """What needs no waiting is done at once, and so in the order of the messages."""
        if word == "read" and number in self._replies:
            self._replies[number][1].release()
        elif word == "read":
            self._send(number, "value", None)
        elif word == "cancel":
            self._cancel(number)
        elif word == "discard":
            self._discard(*arguments)
        else:
            methods: dict[str, Callable[..., Awaitable[None]]] = {
                "open": self._open,
                "facts": self._facts,
                "call": self._call,
                "chat": self._chat,
                "complete": self._complete,
            }
            work = functools.partial(methods[word], number, *arguments)
            self.calls[number] = asyncio.create_task(self._answer(number, work))
            self.calls[number].add_done_callback(lambda _: self.calls.pop(number))

    async def _answer(self, number: int, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except LocalspecError as error:
            self._send(number, "error", error)
        except Exception as error:
            self._send(number, "error", LocalspecError(str(APIError.of(error))))

    def _cancel(self, number: int) -> None:
        if number in self._replies:  # Its last events are still sent.
            reply, wanted = self._replies[number]
            reply.cancel()
            wanted.release()
        elif (task := self.calls.get(number)) and not task.cancelling():
            task.cancel()

    def _discard(self, label: str | None) -> None:
        """With None, this connection's own prompts go, and no other client's."""
        own = self._own_labels
        for each in own.values() if label is None else [own.get(label, label)]:
            for entry in self._pool.entries:
                internal.discard_prompts(entry.model, each)

    async def _open(
        self, number: int, reference: str | None, path: str | None, asked: dict[str, Any]
    ) -> None:
        served = await self._find(reference, path)
        usual = wire.completed(self._pool.keywords_of(served))
        if changed := {name: value for name, value in asked.items() if value != usual[name]}:
            difference = f"The server has {wire.differences(usual, changed)}"
            if self._pool.names.only:
                raise ServerError(f"{difference}, and loads no other copy of {served.name}.")
            served = replace(served, overrides=changed, private=True)
            note = f"{difference}, so it uses another copy of {served.name} with your options."
            self._send(number, "progress", Progress("note", note))
        self._served = served
        async with self._use(number) as entry:
            self._send(number, "value", await in_thread(_facts_of, entry))

    async def _find(self, reference: str | None, path: str | None) -> ServedModel:
        """The client has resolved the name, and `path` is where it found the model."""
        if reference is None or path is None:
            try:
                return await self._pool.find("")
            except APIError:
                raise ModelNotFoundError("The server has no default model. Name one.") from None
        try:
            file = await in_thread(library.resolve, Path(path) if reference == path else reference)
        except LocalspecError:
            file = None
        if not file or file.path != Path(path):
            raise ServerError(f"The server does not find {reference} at {path}.")
        only = self._pool.names.only
        if only and identity_of(only.file) != identity_of(file):
            raise ServerError(f"The server serves only {only.name}.")
        self._pool.retire_changed()
        return only or ServedModel(file.name, file, private=file.origin == "path")

    async def _facts(self, number: int) -> None:
        """It loads no model, and so has no facts of one that was unloaded."""
        if not (self._served and self._pool.entry_for(self._served)):
            self._send(number, "value", None)
            return
        async with self._pool.use(self._served) as entry:
            self._send(number, "value", await in_thread(_facts_of, entry))

    async def _call(self, number: int, member: str, *arguments: object) -> None:
        if member not in _MEMBERS:
            raise ServerError(f"The server's model has no {member}.")
        async with self._use(number) as entry:
            self._send(number, "value", await in_thread(getattr(entry.model, member), *arguments))

    async def _chat(
        self,
        number: int,
        messages: list[Message],
        options: RequestOptions,
        label: str | None,
        prefill_only: bool,
    ) -> None:
        label = self._own_labels.get(label, label)
        await self._reply(number, lambda model: model._chat(messages, options, label, prefill_only))

    async def _complete(self, number: int, *arguments: Any) -> None:
        await self._reply(number, lambda model: model._complete(*arguments))

    async def _reply(self, number: int, start: Callable[[Model], Reply]) -> None:
        """Answers once when the prompt is accepted, and then with a step for each `read`."""
        wanted = asyncio.Semaphore(0)
        try:
            async with self._use(number) as entry:
                async with entry.prompt_lock:
                    reply = await in_thread(start, entry.model)
                self._replies[number] = reply, wanted
                self._send(number, "value", (reply.stats, reply.dropped))
                async with contextlib.aclosing(batches_of(reply)) as batches:
                    while await _is_read(wanted, entry):
                        events = await anext(batches)
                        self._send(number, "value", (events, reply.stats))
                        if isinstance(events[-1], Finish):
                            return
                    # Its model has to go, and its reader may be the one who waits for that.
                    rest = [event async for batch in batches for event in batch]
            await wanted.acquire()
            self._send(number, "value", (rest, reply.stats))
        finally:
            if self._replies.pop(number, None) and reply.stats.tokens:
                log.info(f"connect model={entry.model.name} {' '.join(stats_words([reply.stats]))}")

    @contextlib.asynccontextmanager
    async def _use(self, number: int) -> AsyncIterator[PoolEntry]:
        if not (served := self._served):
            raise ServerError("No model has been opened.")
        if not self._pool.entry_for(served):  # Its file may have been replaced since.
            file = await in_thread(library.resolve, reference_of(served.file))
            served = self._served = replace(served, file=file)
        loop = asyncio.get_running_loop()

        def report(progress: Progress) -> None:
            loop.call_soon_threadsafe(self._send, number, "progress", progress)

        async with self._pool.use(served, progress=report) as entry:
            entry.connections.add(self)
            yield entry

    def _send(self, number: int, word: str, value: object) -> None:
        if not (self._ended or self._writer.is_closing()):
            self._writer.write(wire.pack(number, word, value))


async def _is_read(wanted: asyncio.Semaphore, entry: PoolEntry) -> bool:
    """Waits until the next step is wanted, or the reader has paused while the model is retiring."""
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PAUSE_SECONDS):
                return await wanted.acquire()
        if entry.retiring:
            return False


def _facts_of(entry: PoolEntry) -> wire.ModelFacts:
    model, curve, summary = entry.model, None, None
    if not isinstance(model, EmbeddingModel):
        curve = model.cost_curve()
        summary = replace(model._summary(), server_keywords=wire.completed(entry.keywords))
    return wire.ModelFacts(
        model.name, model.drafts, model.context, model.device, model.capabilities, curve, summary
    )
