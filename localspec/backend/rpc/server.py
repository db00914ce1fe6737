"""The server of `localspec worker`: a TLS gateway in front of llama.cpp's RPC server."""

import asyncio
import contextlib
import json
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from localspec.backend import children
from localspec.backend.rpc import server_child, worker_keys
from localspec.backend.rpc.proxy import CHUNK, HEARTBEAT, INTERVAL, PROTOCOL, SIZE, tls_context
from localspec.errors import LoadError

# The limit for a handshake, and then for the previous client to leave.
_WAIT_SECONDS = 10.0
# The limit for the child to check its connection. Without that check it would serve anyone.
_ADMISSION_SECONDS = 30.0
# One more closes the oldest, so that idle connections keep nobody out. macOS allows 256 files.
_MAX_HANDSHAKES = 128


@dataclass(frozen=True)
class _ServerProcess:
    """A process of `server_child.py`, and the only connection that it will serve."""

    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    devices: list[str]


def serve(host: str, port: int, threads: int, ready: Callable[[list[str]], object]) -> None:
    """Serves this machine's devices until the process ends. `ready` gets their names."""
    try:
        listener = socket.create_server((socket.gethostbyname(host), port))
    except (OSError, UnicodeError) as error:
        raise LoadError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
        ) from error
    with listener:
        listener.setblocking(False)
        tls = tls_context(ssl.PROTOCOL_TLS_SERVER, worker_keys.identity(worker_keys.own_key()))
        asyncio.run(_TlsGateway(listener, tls).run(threads, ready))


class _TlsGateway:
    """Admits clients that have the key, one at a time, and connects each to a new RPC server."""

    def __init__(self, listener: socket.socket, tls: ssl.SSLContext) -> None:
        self._listener, self._tls = listener, tls
        self._servers = asyncio.Queue[_ServerProcess]()
        self._one_client = asyncio.Lock()
        self._clients = set[asyncio.Task[None]]()
        self._handshakes: dict[socket.socket, asyncio.Task[None]] = {}

    async def run(self, threads: int, ready: Callable[[list[str]], object]) -> NoReturn:
        """Starts a server for the next client as soon as the last one has ended."""
        accepting = None
        while True:
            process = await asyncio.create_subprocess_exec(
                *children.command(server_child.__name__, str(threads)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                **children.options(),
            )
            try:
                children.end_with_parent(process.pid)
                if server := await _connect(process):
                    with contextlib.closing(server.writer):
                        self._servers.put_nowait(server)
                        if not accepting:
                            accepting = asyncio.create_task(self._accept())
                            ready(server.devices)
                        await process.wait()
            finally:
                _kill(process)
                await process.wait()

    async def _accept(self) -> NoReturn:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:
                await asyncio.sleep(0.01)
                continue
            if len(self._handshakes) == _MAX_HANDSHAKES:
                self._handshakes.pop(next(iter(self._handshakes))).cancel()
            task = self._handshakes[connection] = asyncio.create_task(self._serve(connection))
            self._clients.add(task)
            task.add_done_callback(self._clients.discard)
            # Accepting does not yield while connections are waiting.
            await asyncio.sleep(0)

    async def _serve(self, connection: socket.socket) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(CHUNK)
        with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as stack:
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transport, protocol = await loop.connect_accepted_socket(
                    lambda: asyncio.StreamReaderProtocol(reader),
                    connection,
                    ssl=self._tls,
                    ssl_handshake_timeout=_WAIT_SECONDS,
                )
            finally:
                self._handshakes.pop(connection, None)
            stack.callback(transport.abort)
            if transport.get_extra_info("ssl_object").selected_alpn_protocol() != PROTOCOL:
                return
            async with asyncio.timeout(_WAIT_SECONDS):
                [milliseconds] = INTERVAL.unpack(await reader.readexactly(INTERVAL.size))
                await self._one_client.acquire()
            stack.callback(self._one_client.release)
            writer = asyncio.StreamWriter(transport, protocol, reader, loop)
            await self._join(reader, writer, max(10, milliseconds) / 1000)

    async def _join(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float
    ) -> None:
        """Forwards until either end leaves, with a heartbeat every `seconds` between replies."""
        replying = asyncio.Lock()

        async def heartbeats() -> None:
            while True:
                await asyncio.sleep(seconds)
                async with replying:
                    writer.write(HEARTBEAT)
                    await writer.drain()

        async def requests(server: _ServerProcess) -> None:
            while data := await reader.read(CHUNK):
                server.writer.write(data)
                await server.writer.drain()
            raise EOFError

        async def replies(server: _ServerProcess) -> None:
            while True:
                header = await server.reader.readexactly(SIZE.size)
                [left] = SIZE.unpack(header)
                async with replying:
                    while header or left:
                        data = await server.reader.readexactly(min(left, CHUNK))
                        writer.write(header + data)
                        header, left = b"", left - len(data)
                        await writer.drain()

        server = None
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(heartbeats())
                while not server or server.process.returncode is not None:
                    server = await self._servers.get()
                tasks.create_task(requests(server))
                tasks.create_task(replies(server))
        except* (OSError, EOFError):
            pass
        finally:
            if server:
                _kill(server.process)


async def _connect(process: asyncio.subprocess.Process) -> _ServerProcess | None:
    """Connects to a new server. None if another program got there first, which has ended it."""
    assert process.stdin
    if not (started := await _message(process)):
        raise LoadError("llama.cpp's server did not start. Run `localspec doctor`.")
    while process.returncode is None:
        try:
            reader, writer = await asyncio.open_connection(
                "127.0.0.1", started["port"], limit=CHUNK
            )
        except OSError:
            await asyncio.sleep(0.002)
            continue
        process.stdin.write(f"{json.dumps(writer.get_extra_info('sockname'))}\n".encode())
        try:
            admitted = await asyncio.wait_for(_message(process), _ADMISSION_SECONDS)
        except TimeoutError:
            raise LoadError(
                "llama.cpp's server did not check its connection. Run `localspec doctor`."
            ) from None
        if admitted:
            return _ServerProcess(process, reader, writer, started["devices"])
        writer.close()
        break
    await _message(process)
    if await process.wait():
        raise LoadError("llama.cpp's server crashed as it started. Run `localspec doctor`.")
    return None


async def _message(process: asyncio.subprocess.Process) -> Any:
    assert process.stdout
    message = json.loads(await process.stdout.readline() or "{}")
    if "error" in message:
        raise LoadError(message["error"])
    return message


def _kill(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
