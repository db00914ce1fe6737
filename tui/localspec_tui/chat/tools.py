"""The tools of the MCP servers that the user has named, and the connections to them."""

import asyncio
import contextlib
import importlib
import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from localspec import LocalspecError, OptionError
from localspec.settings.values import ToolServer
from localspec_tui.chat.tool_servers import variables
from localspec_tui.chat.tool_servers.transports import HttpTransport, StdioTransport

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult

RESULT_CHARACTERS = 8000
_START_WAIT_SECONDS = 10
_MAX_PAGES = 20
_FAULT_CHARACTERS = 400

# Its reports would be written over the screen.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class ToolError(LocalspecError):
    """The error of a server that cannot be started, has ended, or does not answer."""


@dataclass(frozen=True)
class McpTool:
    server: "McpServer"
    name: str
    description: str
    parameters: dict[str, Any]


class McpServer:
    """A connection to an MCP server. One that has failed is started afresh for the next call.

    A server that is not `lasting` is this window's only, and so is the leave to run its tools.
    `answers` are the values of its inputs, which are never saved.
    """

    def __init__(self, name: str, settings: ToolServer, lasting: bool = True) -> None:
        self.name, self.settings, self.lasting = name, settings, lasting
        self.answers: dict[str, str] = {}
        self.tools: list[McpTool] = []
        self.state = "starting"
        self._client: asyncio.Future[Client] | None = None
        self._ending = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._transport: StdioTransport | HttpTransport = StdioTransport(settings)
        self._secrets: list[str] = []

    async def connect(self) -> "Client":
        if self._client is None:
            self.state = "starting"
            self._client, self._ending = asyncio.get_running_loop().create_future(), asyncio.Event()
            task = asyncio.create_task(self._serve(self._client, self._ending))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(self._client)

    async def call(self, tool: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result's text, and whether the tool says that it failed."""
        client = await self.connect()
        import anyio
        from mcp import MCPError, types

        try:
            async with asyncio.timeout(self.settings.timeout):
                result = await client.call_tool(tool, arguments)
        except (TimeoutError, anyio.BrokenResourceError, anyio.ClosedResourceError) as error:
            raise self._failed(error) from error
        except MCPError as error:
            if error.code == types.CONNECTION_CLOSED or self._transport.refuses:
                raise self._failed(error) from error
            text, failed = str(error), True
        except Exception as error:
            text, failed = f"The tool may have run, but its answer cannot be read: {error}", True
        else:
            text, failed = _text(result), bool(result.is_error)
        # The result goes to the model, the history and exports.
        return _cut(variables.hidden(text, self._secrets)), failed

    async def close(self) -> None:
        self._ending.set()
        await asyncio.gather(*self._tasks)

    async def _serve(self, connected: "asyncio.Future[Client]", ending: asyncio.Event) -> None:
        """Holds the connection, which must be opened and closed by one task."""
        await asyncio.to_thread(importlib.import_module, "mcp")
        import anyio

        async def hold() -> None:
            given, self._secrets = variables.filled_in(self.settings, self.answers)
            self._transport = HttpTransport(given) if given.url else StdioTransport(given)
            with anyio.fail_after(given.timeout) as starting:
                async with self._transport.client() as client:
                    self.tools = await self._listed(client)
                    starting.deadline, self.state = float("inf"), "running"
                    connected.set_result(client)
                    await anyio.sleep_forever()

        try:
            async with anyio.create_task_group() as group:
                group.start_soon(hold)
                await ending.wait()
                group.cancel_scope.cancel()
        except Exception as error:
            if not connected.done():
                connected.set_exception(self._failed(error))
            elif self._client is connected:
                self._failed(error)
        connected.cancel()

    async def _listed(self, client: "Client") -> list[McpTool]:
        tools, cursor = [], None
        for _ in range(_MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            tools += [
                McpTool(self, t.name, t.description or "", t.input_schema) for t in page.tools
            ]
            if not (cursor := page.next_cursor):
                break
        return tools

    def _failed(self, error: BaseException) -> ToolError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            stopped = "" if self.settings.url else ", and was stopped"
            what = f"did not answer in {self.settings.timeout} s{stopped}"
        elif isinstance(error, OptionError):
            what = f"cannot be started: {error}"
        else:
            what = self._transport.fault(error)
        what = variables.hidden(what, self._secrets)[:_FAULT_CHARACTERS].rstrip(".")
        self._client, self.state = None, what
        self._ending.set()
        return ToolError(f"The tool server {self.name} {what}.")


class Toolbox:
    """The tools of all servers. As each starts or fails to, `started` or `on_error` is called."""

    def __init__(
        self,
        servers: dict[str, ToolServer],
        on_error: Callable[[str], None],
        started: Callable[[], None] = lambda: None,
    ) -> None:
        self.servers = [McpServer(name, settings) for name, settings in servers.items()]
        self.on = True
        self._on_error, self._started = on_error, started
        self._starting: list[asyncio.Task[None]] = []

    @property
    def tools(self) -> dict[str, McpTool]:
        """The tools by the names that the model calls. A shared name gets its server's in front."""
        tools = [tool for server in self.servers for tool in server.tools]
        names = [_plain(tool.name) for tool in tools]
        return {
            name if names.count(name) == 1 else _plain(f"{tool.server.name}_{name}"): tool
            for name, tool in zip(names, tools, strict=True)
        }

    async def add(self, servers: dict[str, ToolServer], lasting: bool) -> list[McpServer]:
        """Each takes the place of any server of its name. They are not started yet."""
        replaced = {server.name: server for server in self.servers if server.name in servers}
        added = [McpServer(n, each, lasting and n not in replaced) for n, each in servers.items()]
        self.servers = [server for server in self.servers if server.name not in servers] + added
        await asyncio.gather(*(server.close() for server in replaced.values()))
        return added

    def start(self, servers: list[McpServer] | None = None) -> None:
        """Starts those of these servers, or of all, that are not running."""

        async def start(server: McpServer) -> None:
            try:
                await server.connect()
            except ToolError as error:
                place = server.settings.file or f"[mcp.{server.name}] in settings.toml"
                self._on_error(f"{error} It is named in {place}. /tools on tries again.")
            else:
                self._started()

        self._starting = [asyncio.create_task(start(server)) for server in servers or self.servers]

    async def schemas(self) -> list[dict[str, Any]]:
        """The first message waits a little for servers that are starting."""
        if self.on and self._starting:
            await asyncio.wait(self._starting, timeout=_START_WAIT_SECONDS)
            for server in self.servers:
                if server.state == "starting":
                    self._on_error(
                        f"The tool server {server.name} is still starting. Going on without it."
                    )
            self._starting = []
        return self.listed()

    def listed(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "description": tool.description, "parameters": tool.parameters}
            for name, tool in self.tools.items()
            if self.on
        ]

    async def close(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(*(server.close() for server in self.servers))


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _text(result: "CallToolResult") -> str:
    parts = [getattr(getattr(part, "resource", part), "text", None) for part in result.content]
    texts = [
        f"[{part.type} left out]" if text is None else text
        for part, text in zip(result.content, parts, strict=True)
    ]
    if not texts and result.structured_content is not None:
        texts = [json.dumps(result.structured_content, ensure_ascii=False)]
    return "\n".join(texts) or "(no output)"


def _cut(text: str) -> str:
    if len(text) <= RESULT_CHARACTERS:
        return text
    return f"{text[:RESULT_CHARACTERS]}\n[Cut at {RESULT_CHARACTERS:,} of {len(text):,} characters]"
