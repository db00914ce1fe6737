"""`localspec run` and the other commands, in the test's own process."""

import json

import pytest
from typer.testing import CliRunner

from localspec_tui.cli.commands import make_app

_APP = make_app(["run"])
EXACT = ["--kv-type", "f32", "--no-flash-attention", "--threads", 1, "--draft", "none"]


def run(*arguments, stdin=None):
    return CliRunner().invoke(_APP, ["run", *map(str, arguments)], stdin, catch_exceptions=False)


def command(*arguments):
    app = make_app(arguments[:1])
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write_lines(path, lines):
    text = "".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines)
    path.write_bytes(text.encode())
    return path


def records(text):
    """Fails on NaN and Infinity, which Python reads although they are not JSON."""
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
