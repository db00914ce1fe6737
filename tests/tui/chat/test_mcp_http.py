"""Real MCP servers over HTTP, on loopback."""

import contextlib
import logging
import socket
import threading

import pytest
import uvicorn
from mcp.server import MCPServer
from starlette.responses import PlainTextResponse, RedirectResponse

from localspec.settings.values import ToolServer
from localspec_tui.chat import tools

KEY = "s3cret-value"


class Site:
    """A server that wants KEY, and that gives `answer` instead of its own while that is set."""

    def __init__(self, kind):
        server = MCPServer("test", log_level="CRITICAL")
        server.tool("whoami")(lambda: f"You sent {KEY}.")
        self._app = (
            server.sse_app(sse_path="/mcp") if kind == "sse" else server.streamable_http_app()
        )
        self.answer, self.requests = None, 0

    async def __call__(self, scope, receive, send):
        app = self._app
        if scope["type"] == "http":
            self.requests += 1
            if (b"authorization", f"Bearer {KEY}".encode()) not in scope["headers"]:
                app = PlainTextResponse("No", 401)
            app = self.answer or app
        await app(scope, receive, send)


@contextlib.contextmanager
def serving(kind="streamable"):
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    site = Site(kind)
    root.handlers, root.level = handlers, level  # MCPServer sets up logging.
    config = uvicorn.Config(site, log_config=None, timeout_graceful_shutdown=1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread = threading.Thread(target=(server := uvicorn.Server(config)).run, args=([listener],))
        thread.start()
        try:
            yield site
        finally:
            server.should_exit = True
            thread.join()


def client(url, key=KEY):
    settings = ToolServer(url=url, headers={"Authorization": f"Bearer {key}"})
    return tools.McpServer("web", settings)


async def failure(server):
    try:
        with pytest.raises(tools.ToolError) as raised:
            await server.call("whoami", {})
    finally:
        await server.close()
    return str(raised.value)


@pytest.mark.parametrize("kind", ["streamable", "sse"])
async def test_a_call_sends_the_headers_and_its_result_lacks_the_key(kind, monkeypatch):
    monkeypatch.setenv("WEB", KEY)
    with serving(kind) as site:
        server = client(site.url, "${env:WEB}")
        try:
            assert await server.call("whoami", {}) == ("You sent [secret].", False)
        finally:
            await server.close()


async def test_failures_name_their_cause_and_no_secret():
    with serving() as site, serving() as other:
        told = await failure(client(f"{site.url}?k=hidden", "wrong-key"))
        assert told.startswith(f"The tool server web at {site.url[:-4]} refuses access (HTTP 401).")
        assert "HTTP 404 Not Found" in await failure(client(f"{site.url}/absent"))
        told = await failure(client(site.url, f"{KEY}\nX: y"))
        assert ("cannot be reached" in told, KEY in told) == (True, False)
        assert "variable ABSENT" in await failure(client(site.url, "${env:ABSENT}"))
        site.answer = RedirectResponse(other.url)
        assert "redirects to another address" in await failure(client(site.url))
        assert other.requests == 0


async def test_a_server_that_has_forgotten_us_is_connected_again():
    with serving() as site:
        server = client(site.url)
        try:
            first = await server.connect()
            site.answer = PlainTextResponse("Gone", 404)
            with pytest.raises(tools.ToolError, match="HTTP 404"):
                await server.call("whoami", {})
            site.answer = None
            assert await server.call("whoami", {}) == ("You sent [secret].", False)
            assert await server.connect() is not first
        finally:
            await server.close()
