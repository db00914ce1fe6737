"""The port through which the server's own user reaches its models, by `localspec.connect`.

It is on loopback whatever the server's host, and speaks no HTTP, so neither the API key nor a
browser opens it. Nothing from a client is parsed before that has sent the port's key.
"""

import asyncio
import contextlib
import secrets
import socket
import sys
from collections.abc import AsyncIterator

from localspec.api.remote import wire
from localspec.api.remote.instances import PRIVATE_HOST, PrivatePort
from localspec.server.pool import ModelPool
from localspec.server.session import Session

_GREETING_SECONDS = 10


class PrivateListener:
    """The port, with new keys. Clients can connect at once, and wait until it is `serving`."""

    def __init__(self) -> None:
        self._socket = socket.socket()
        if sys.platform == "win32":  # Otherwise another program could bind the same port.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        self._socket.bind((PRIVATE_HOST, 0))
        self._socket.listen()
        keys = secrets.token_hex(), secrets.token_hex()
        self.port = PrivatePort(wire.version(), self._socket.getsockname()[1], *keys)
        self._sessions: set[Session] = set()

    def close(self) -> None:
        self._socket.close()

    @contextlib.asynccontextmanager
    async def serving(self, pool: ModelPool, grace_seconds: float) -> AsyncIterator[None]:
        """At the end, calls that are under way get `grace_seconds` to finish."""
        tasks: set[asyncio.Task[None]] = set()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            tasks.add(task := asyncio.create_task(self._serve(pool, reader, writer)))
            task.add_done_callback(tasks.remove)

        with contextlib.closing(await asyncio.start_server(accept, sock=self._socket)):
            yield
        if calls := [call for session in self._sessions for call in session.calls.values()]:
            await asyncio.wait(calls, timeout=grace_seconds)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(
        self, pool: ModelPool, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(_GREETING_SECONDS):
                offered = await reader.readexactly(len(self.port.client_key))
            if not secrets.compare_digest(offered, self.port.client_key.encode()):
                return
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            writer.write(self.port.server_key.encode())
            self._sessions.add(session := Session(pool, writer))
            try:
                await session.serve(reader)
            finally:
                self._sessions.remove(session)
