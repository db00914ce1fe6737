"""A client's connection, which is dropped when the client neither reads nor asks."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from localspec.server import bodies


class TimedConnection(H11Protocol):
    """A connection with a timeout. uvicorn would keep the socket and an unread reply for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unsent, self._active = 0, False
        self._watch = self.loop.call_later(bodies.TIMEOUT_SECONDS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._active = True
        super().on_response_complete()

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        answering = self.cycle and not self.cycle.response_complete
        if 0 < self._unsent <= unsent or not (unsent or answering or self._active):
            self.transport.abort()
            return
        self._unsent, self._active = unsent, False
        self._watch = self.loop.call_later(bodies.TIMEOUT_SECONDS, self._check)
