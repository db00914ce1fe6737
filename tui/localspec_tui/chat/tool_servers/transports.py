"""The ways to reach an MCP server: as a child process, or over HTTP."""

import contextlib
import errno
import os
import tempfile
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlsplit

from localspec.settings.values import ToolServer
from localspec_tui.chat.tool_servers.variables import address_of

if TYPE_CHECKING:
    import httpx2
    from mcp import Client

_LOG_BYTES = 4000
# The answers to a POST by which a server says that it may have the older transport, SSE.
_NOT_STREAMABLE = (400, 404, 405)


class StdioTransport:
    """A server that is a child process. What it writes to stderr goes to a file without a name."""

    def __init__(self, settings: ToolServer) -> None:
        self._settings = settings
        self._log: IO[bytes] | None = None
        self._last_words = ""

    @contextlib.asynccontextmanager
    async def client(self) -> AsyncIterator["Client"]:
        from mcp import StdioServerParameters, stdio_client

        given = self._settings
        program = StdioServerParameters(
            command=_program(given), args=given.args, env=given.env, cwd=given.cwd
        )
        with tempfile.TemporaryFile("a+b", buffering=0) as self._log:
            try:
                async with _client(stdio_client(program, self._log)) as client:  # type: ignore[arg-type]
                    yield client
            finally:
                self._last_words = self._last_log_line()

    @property
    def refuses(self) -> bool:
        return False

    def fault(self, error: BaseException) -> str:
        """What happened to the server, as the rest of a sentence."""
        if isinstance(error, OSError):
            return (
                f"cannot be started: {error.strerror}: {error.filename or self._settings.command}"
            )
        return f"has ended: {self._last_log_line() or error}"

    def _last_log_line(self) -> str:
        if not self._log or self._log.closed:
            return self._last_words
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2]


class HttpTransport:
    """A server at a URL, with Streamable HTTP or else SSE.

    The library follows no redirect to another origin, so the headers go only to this one.
    """

    def __init__(self, settings: ToolServer) -> None:
        self._settings = settings
        self._status = 0

    @contextlib.asynccontextmanager
    async def client(self) -> AsyncIterator["Client"]:
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        url = self._settings.url
        async with contextlib.AsyncExitStack() as stack:
            http = await stack.enter_async_context(self._http_client())
            try:
                streamable = streamable_http_client(url, http_client=http, max_sse_event_size=None)
                client = await stack.enter_async_context(_client(streamable))
            except Exception:
                if self._status not in _NOT_STREAMABLE:
                    raise
                sse = sse_client(
                    url,
                    httpx_client_factory=lambda *_, **__: self._http_client(),
                    max_sse_event_size=None,
                )
                client = await stack.enter_async_context(_client(sse))
            yield client

    @property
    def refuses(self) -> bool:
        """Whether the last answer says that this connection is of no more use."""
        return self._status in (401, 403, 404)

    def fault(self, error: BaseException) -> str:
        """What happened to the server, as the rest of a sentence."""
        at = f"at {address_of(self._settings.url)}"
        if self._status in (401, 403):
            return (
                f"{at} refuses access (HTTP {self._status}). It needs a valid key in its headers, "
                "since the chat cannot sign in through a browser"
            )
        if self._status >= 400:
            phrase = next((f" {s.phrase}" for s in HTTPStatus if s == self._status), "")
            return f"{at} answers with HTTP {self._status}{phrase}"
        if self._status >= 300:
            return f"{at} redirects to another address"
        return f"{at} cannot be reached: {str(error) or type(error).__name__}"

    def _http_client(self) -> "httpx2.AsyncClient":
        import httpx2

        async def note_status(response: httpx2.Response) -> None:
            # Once there is a session, a server may well refuse the GET for its own messages.
            if (
                "mcp-session-id" not in response.request.headers
                or response.request.method == "POST"
            ):
                self._status = response.status_code

        return httpx2.AsyncClient(
            headers=self._settings.headers,
            timeout=None,  # The caller times the start and each call.
            event_hooks={"response": [note_status]},
            # A proxy would get the headers, and cannot reach this machine anyway.
            trust_env=urlsplit(self._settings.url).hostname
            not in ("localhost", "127.0.0.1", "::1"),
        )


def _client(streams: Any) -> "Client":
    from mcp import Client

    # Only a result's text is used, so its output schema does not matter.
    return Client(streams, validate_tool_results=False)


def _program(settings: ToolServer) -> str:
    """Finds a command on Windows as other systems do: by the server's own PATH and folder.

    Windows would try this process's folder first, which may be a stranger's project.
    """
    command = os.path.expanduser(settings.command)
    if os.name != "nt":
        return command
    variables = os.environ | {name.upper(): value for name, value in settings.env.items()}
    places = [os.path.abspath(settings.cwd or "")]
    if not os.path.dirname(command):
        places = [each for each in os.get_exec_path(variables) if os.path.isabs(each)]
    # npm installs `npx` for Unix's shells beside `npx.cmd`.
    suffixes = (".exe", ".com", ".cmd", ".bat")
    names = [command] if command.lower().endswith(suffixes) else [command + s for s in suffixes]
    for path in (os.path.join(place, name) for place in places for name in names):
        if os.path.isfile(path):
            return path
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), command)
