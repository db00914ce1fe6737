"""A model's reply, which is generated as it is read."""

import contextlib
import functools
import itertools
import json
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Protocol

from localspec.api.parsing import parsed_answer
from localspec.engine.thread import POLL_SECONDS
from localspec.errors import OptionError
from localspec.events import (
    Event,
    Finish,
    FinishReason,
    InvalidToolCall,
    Logprob,
    Notice,
    Reasoning,
    Stats,
    Step,
    Text,
    ToolCall,
    ToolCallPiece,
)
from localspec.text.input.messages import Message


class EventSource(Protocol):
    """Where a reply's events come from: an `OutputProcessor`, in this process or in the server."""

    cancelled: bool
    dropped: int
    stats: Stats

    def poll(self) -> list[Event]:
        """The events of the next step, or none if it is not ready."""

    def call_on_change(self, callback: Callable[[], object]) -> None:
        """Has the callback called once, as soon as `poll` may have more."""

    def cancel(self) -> None: ...


class Reply:
    """A reply, of which nothing is computed until it is read, and then only a few steps ahead.

    Iterate over it, with `for` or `async for`, to get the answer in pieces of plain text. Each way
    of reading starts from the beginning.
    """

    def __init__(self, processor: EventSource, keep_alive: object, schema: object) -> None:
        self._processor = processor
        self._keep_alive = keep_alive
        self._schema = schema
        self._events: list[Event] = []
        self._given: Sequence[str] = ()
        self._failure: Exception | None = None
        self._advancing = threading.Lock()

    def __str__(self) -> str:
        return self.text()

    def __iter__(self) -> Iterator[str]:
        return (event.text for event in self.events() if isinstance(event, Text))

    async def __aiter__(self) -> AsyncIterator[str]:
        async with contextlib.aclosing(self.aevents()) as events:
            async for event in events:
                if isinstance(event, Text):
                    yield event.text

    def text(self) -> str:
        """The whole answer; runs to the end if need be."""
        return "".join(self)

    async def atext(self) -> str:
        """`text`, without blocking the event loop."""
        return "".join([piece async for piece in self])

    def events(self) -> Iterator[Event]:
        """Everything that happens in the reply, ending with a `Finish`."""
        changed = queue.SimpleQueue[None]()
        wake = functools.partial(changed.put, None)
        for index in itertools.count():
            try:
                while not self._has(index, wake):
                    with contextlib.suppress(queue.Empty):
                        changed.get(timeout=POLL_SECONDS)
            except BaseException:
                # After Ctrl+C an event may be half made, so the reply can only end.
                self.cancel()
                raise
            yield self._events[index]
            if isinstance(self._events[index], Finish):
                return

    async def aevents(self) -> AsyncGenerator[Event, None]:
        """`events`, without blocking the event loop. Leaving early cancels the reply."""
        import asyncio  # Importing it at the top would slow the start of every command.

        changed = asyncio.Event()
        wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
        try:
            for index in itertools.count():
                while not self._has(index, wake):
                    await changed.wait()
                    changed.clear()
                yield self._events[index]
                if isinstance(self._events[index], Finish):
                    return
                if index + 1 == len(self._events):
                    await asyncio.sleep(0)  # A quick model would otherwise hold the loop.
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Ends the reply where it stands. Safe from any thread, and harmless once it has ended."""
        self._processor.cancel()

    @property
    def finish_reason(self) -> FinishReason | None:
        """`stop`, `tool_calls`, `length` or `cancelled`; None while the reply is unfinished."""
        last = self._events[-1] if self._events else None
        if isinstance(last, Finish):
            return last.reason
        cancelled = self._processor.cancelled and not self._failure
        return "cancelled" if cancelled else None

    @property
    def tokens(self) -> list[int]:
        """The ids generated so far, without the end token."""
        return [token for e in self._events if isinstance(e, Step) for token in e.tokens]

    @property
    def partial_text(self) -> str:
        """The answer so far; unlike `text`, this computes nothing."""
        return "".join(event.text for event in self._events if isinstance(event, Text))

    @property
    def reasoning(self) -> str:
        """A thinking model's reasoning so far."""
        return "".join(event.text for event in self._events if isinstance(event, Reasoning))

    @property
    def parsed(self) -> Any:
        """The answer as an object of its Pydantic `json_schema`, or else as JSON data.

        It runs to the end, and raises `ParseError` unless the answer is whole and valid.
        """
        if self._schema is None:
            raise OptionError("Only a reply with a json_schema is parsed. Give one, or use text().")
        return parsed_answer(self.text(), self.finish_reason, self._schema)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that fit their tools; runs to the end."""
        return _calls(list(self.events()))[0]

    @property
    def invalid_tool_calls(self) -> list[InvalidToolCall]:
        """The calls that were cut short or do not fit their tools; runs to the end."""
        return [event for event in self.events() if isinstance(event, InvalidToolCall)]

    @property
    def message(self) -> dict[str, Any]:
        """The reply so far, as the message to put in the next prompt.

        A call that is invalid or unfinished stands in its content, as text.
        """
        calls, others = _calls(list(self._events))
        content = "\n".join(filter(None, (self.partial_text, *others)))
        return Message("assistant", content, self.reasoning, tuple(calls)).as_dict()

    @property
    def logprobs(self) -> list[Logprob]:
        """An entry for each token so far, if `logprobs` was given."""
        return [entry for e in self._events if isinstance(e, Step) for entry in e.logprobs]

    @property
    def dropped(self) -> int:
        """How many of the oldest messages after the system prompt were left out to fit."""
        return self._processor.dropped

    @property
    def notices(self) -> list[str]:
        """What the user should be told, such as that old turns were dropped."""
        return [event.message for event in self._events if isinstance(event, Notice)]

    @property
    def stats(self) -> Stats:
        """The figures so far."""
        return self._processor.stats

    def _told(self, notices: Sequence[str]) -> "Reply":
        """This reply, which must be unread, with these notices as its first events."""
        self._given = notices
        self._events[:0] = map(Notice, notices)
        return self

    def _has(self, index: int, wake: Callable[[], object]) -> bool:
        """Whether that event has happened. If not, `wake` is called once it may have."""
        with self._advancing:
            if index == len(self._events):
                if self._failure:
                    raise self._failure
                self._processor.call_on_change(wake)
                try:
                    self._events += self._processor.poll()
                except Exception as error:
                    self._failure = error
                    raise
            return index < len(self._events)


async def batches_of(reply: Reply) -> AsyncGenerator[list[Event], None]:
    """`Reply.aevents`, with those that happen together in one list. It is not public."""
    given = 0
    async with contextlib.aclosing(reply.aevents()) as events:
        async for first in events:
            batch = [first, *[await anext(events) for _ in reply._events[given + 1 :]]]
            given += len(batch)
            yield batch


def _calls(events: Sequence[Event]) -> tuple[list[ToolCall], list[str]]:
    """The calls that are known to be valid, and the text of the others."""
    pieces = [event for event in events if isinstance(event, ToolCallPiece)]
    unsound = {event.index for event in events if isinstance(event, InvalidToolCall)}
    if pieces and not isinstance(events[-1], Finish):
        unsound.add(pieces[-1].index)  # Its verdict may be still to come.
    calls, others = [], []
    for (index, id, name), own in itertools.groupby(pieces, lambda p: (p.index, p.id, p.name)):
        arguments = "".join(piece.arguments for piece in own)
        if index in unsound:
            others.append(f"{name}({arguments})" if name else arguments)
        else:
            calls.append(ToolCall(id, name, json.loads(arguments)))
    return calls, others
