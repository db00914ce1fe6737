"""The tools of the MCP servers that the settings name. Each server is a child process."""

import asyncio
import contextlib
import errno
import importlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

from localspec import LocalspecError
from localspec.settings.values import ToolServer

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult

RESULT_CHARACTERS = 8000
_START_WAIT_SECONDS = 10
_MAX_PAGES = 20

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
    """A connection to an MCP server. One that has failed is started afresh for the next call."""

    def __init__(self, name: str, settings: ToolServer) -> None:
        self.name, self.settings = name, settings
        self.tools: list[McpTool] = []
        self.state = "starting"
        self._client: asyncio.Future[Client] | None = None
        self._ending = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._log: IO[bytes] | None = None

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
            if error.code == types.CONNECTION_CLOSED:
                raise self._failed(error) from error
            return _cut(str(error)), True
        except Exception as error:
            return _cut(f"The tool may have run, but its answer cannot be read: {error}"), True
        return _cut(_text(result)), bool(result.is_error)

    async def close(self) -> None:
        self._ending.set()
        await asyncio.gather(*self._tasks)

    async def _serve(self, connected: "asyncio.Future[Client]", ending: asyncio.Event) -> None:
        """Holds the connection, which must be opened and closed by one task."""
        await asyncio.to_thread(importlib.import_module, "mcp")
        import anyio
        from mcp import Client, StdioServerParameters, stdio_client

        given = self.settings

        async def hold(log: IO[bytes]) -> None:
            program = StdioServerParameters(
                command=_program(given),
                args=given.args,
                env=given.env,
                cwd=given.cwd and os.path.expanduser(given.cwd),
            )
            transport = stdio_client(program, log)  # type: ignore[arg-type]
            with anyio.fail_after(given.timeout) as starting:
                # Only a result's text is used, so its output schema does not matter.
                async with Client(transport, validate_tool_results=False) as client:
                    self.tools = await self._listed(client)
                    starting.deadline, self.state = float("inf"), "running"
                    connected.set_result(client)
                    await anyio.sleep_forever()

        with tempfile.TemporaryFile("a+b", buffering=0) as log:
            self._log = log
            try:
                async with anyio.create_task_group() as group:
                    group.start_soon(hold, log)
                    await ending.wait()
                    group.cancel_scope.cancel()
            except Exception as error:
                if not connected.done():
                    connected.set_exception(self._failed(error))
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
            what = f"did not answer in {self.settings.timeout} s, and was stopped"
        elif isinstance(error, OSError):
            what = f"cannot be started: {error.strerror}: {error.filename or self.settings.command}"
        else:
            what = f"has ended: {self._last_log_line() or error}"
        self._client, self.state = None, what
        self._ending.set()
        return ToolError(f"The tool server {self.name} {what.rstrip('.')}.")

    def _last_log_line(self) -> str:
        if not self._log or self._log.closed:
            return ""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2]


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

    def start(self) -> None:
        """Starts the servers that are not running."""

        async def start(server: McpServer) -> None:
            try:
                await server.connect()
            except ToolError as error:
                self._on_error(
                    f"{error} Check [mcp.{server.name}] in settings.toml. /tools on tries again."
                )
            else:
                self._started()

        self._starting = [asyncio.create_task(start(server)) for server in self.servers]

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


def _program(settings: ToolServer) -> str:
    """Finds a command on Windows as other systems do: by the server's own PATH and folder.

    Windows would try this process's folder first, which may be a stranger's project.
    """
    command = os.path.expanduser(settings.command)
    if os.name != "nt":
        return command
    variables = os.environ | {name.upper(): value for name, value in settings.env.items()}
    places = [os.path.abspath(os.path.expanduser(settings.cwd or ""))]
    if not os.path.dirname(command):
        places = [each for each in os.get_exec_path(variables) if os.path.isabs(each)]
    # npm installs `npx` for Unix's shells beside `npx.cmd`.
    suffixes = (".exe", ".com", ".cmd", ".bat")
    names = [command] if command.lower().endswith(suffixes) else [command + s for s in suffixes]
    for path in (os.path.join(place, name) for place in places for name in names):
        if os.path.isfile(path):
            return path
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), command)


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
