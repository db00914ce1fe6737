"""An MCP server over stdio, some of whose tools misbehave."""

import os
import sys
import time
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("test")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    with Path("ran.txt").open("a") as log:
        print(os.getpid(), file=log)
    return a + b


@server.tool()
def echo(text: str, times: int = 1) -> str:
    """Repeats a text."""
    return text * times


@server.tool()
def hang() -> None:
    """Never answers."""
    Path("hanging.txt").write_text(str(os.getpid()))
    time.sleep(600)


@server.tool()
def die() -> None:
    """Ends the server."""
    print("out of cheese", file=sys.stderr, flush=True)
    os._exit(3)


if __name__ == "__main__":
    server.run()
