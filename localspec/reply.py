"""A reply that is written as it is read."""

import contextlib
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import TYPE_CHECKING

from localspec.events import Event, Finish, FinishReason, Notice, Reasoning, Stats, Step, Text

if TYPE_CHECKING:
    from localspec.generation import Generation


class Reply:
    """Nothing is computed until it is read. Each way of reading starts from the beginning.

    Iterate over it, with `for` or `async for`, to get the answer in pieces of plain text.
    """

    def __init__(self, generation: "Generation", keep_alive: object) -> None:
        self._generation = generation
        self._keep_alive = keep_alive
        self._events: list[Event] = []
        self._failure: Exception | None = None
        self._advancing = threading.Lock()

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
        index = 0
        while True:
            with self._advancing:
                while index == len(self._events):
                    self._advance()
            yield self._events[index]
            if isinstance(self._events[index], Finish):
                return
            index += 1

    async def aevents(self) -> AsyncGenerator[Event, None]:
        """`events`, decoded on a thread of its own. Leaving early cancels the reply."""
        import asyncio  # Importing it at the top would slow the start of every command.

        loop, arrived = asyncio.get_running_loop(), asyncio.Queue[Event | Exception]()

        def pump() -> None:
            # The loop may have been closed by the time that a cancelled reply ends.
            with contextlib.suppress(RuntimeError):
                try:
                    for event in self.events():
                        loop.call_soon_threadsafe(arrived.put_nowait, event)
                except Exception as error:
                    loop.call_soon_threadsafe(arrived.put_nowait, error)

        threading.Thread(target=pump, daemon=True).start()
        try:
            while True:
                event = await arrived.get()
                if isinstance(event, Exception):
                    raise event
                yield event
                if isinstance(event, Finish):
                    return
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Ends the reply where it stands. Safe from any thread, and harmless once it has ended."""
        self._generation.request.interrupt.set()

    @property
    def finish_reason(self) -> FinishReason | None:
        """`stop`, `length` or `cancelled`; None while the reply is unfinished."""
        last = self._events[-1] if self._events else None
        if isinstance(last, Finish):
            return last.reason
        cancelled = self._generation.request.interrupt.is_set() and not self._failure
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
    def notices(self) -> list[str]:
        """What the user should be told, such as that old turns were dropped."""
        return [event.message for event in self._events if isinstance(event, Notice)]

    @property
    def stats(self) -> Stats:
        """The figures so far."""
        return self._generation.stats

    def _advance(self) -> None:
        if self._failure:
            raise self._failure
        try:
            self._events += self._generation.advance()
        except Exception as error:
            self._failure = error
            raise
        except BaseException:
            # After Ctrl+C the step is half done, so the reply can only end.
            self.cancel()
            raise
