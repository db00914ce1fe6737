"""MCP servers from the files of other programs."""

import json
import sys
from pathlib import Path

import pytest

from localspec import OptionError
from localspec.settings.reader import read_defaults
from localspec.settings.values import settings_path
from localspec_tui.chat.tool_servers import mcp_json, variables
from tests.support.chatting import chatting

VS_CODE = """// As VS Code writes it.
{
    "inputs": [{"type": "promptString", "id": "pat", "description": "Your token"}],
    "servers": {
        "web": {"type": "http", "url": "https://a.test/mcp", "headers": {"X": "t ${input:pat}"}},
        /* é */
        "local": {
            "type": "stdio",
            "command": "${workspaceFolder}${/}serve",
            "args": ["--port", 80, "${env:COLOUR}", "${COLOUR}", "${ABSENT}", "${ABSENT:-blue}"],
            "env": {"DEBUG": true, "UNSET": null},
            "envFile": ".env",
        },
    },
}"""


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps({"mcpServers": content})
    path.write_text(text, encoding, newline="\r\n")
    return path


def telling(words, **more):
    """A server that ends at once, and whose last words say that it ran."""
    return {"command": sys.executable, "args": ["-c", f"import os; exit({words})"], **more}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_vs_code_is_read_and_filled_in(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("COLOUR", "red")
    write(tmp_path / ".env", "# Mine\nexport API_KEY='from the file'\nDEBUG=no\n")
    path = write(tmp_path / ".vscode/mcp.json", VS_CODE, encoding)
    web, local = mcp_json.read_servers(path, pytest.fail).values()
    assert (variables.inputs_of(web), variables.inputs_of(local)) == ({"pat": "Your token"}, {})
    web, secrets = variables.filled_in(web, {"pat": "typed-in"})
    assert (web.headers, secrets, "typed-in" in repr(web)) == ({"X": "t typed-in"}, ["typed-in"], 0)
    local, secrets = variables.filled_in(local, {})
    assert (local.command, local.cwd) == (str(tmp_path / "serve"), str(tmp_path))
    assert local.args == ["--port", "80", "red", "red", "${ABSENT}", "blue"]
    assert (local.env, secrets) == (
        {"API_KEY": "from the file", "DEBUG": "true"},
        ["from the file"],
    )


def test_a_wrong_server_is_named_and_the_others_are_kept(tmp_path):
    entries = {
        "line": {"command": r'npx -y files "C:\My Notes"', "alwaysAllow": ["rm"], "allow": ["rm"]},
        "spaced": {"command": str(tmp_path / "My Tools/serve")},
        "off": {"command": "x", "disabled": True},
        "empty": {},
        "text": "npx",
        "socket": {"url": "ws://a.test"},
        "nested": {"command": "x", "env": {"A": ["secret"]}},
    }
    told = []
    line, spaced = mcp_json.read_servers(write(tmp_path / "m.json", entries), told.append).values()
    assert (line.command, line.args, line.allow) == ("npx", ["-y", "files", r"C:\My Notes"], [])
    assert (spaced.command, spaced.args) == (entries["spaced"]["command"], [])
    assert [each.split()[0] for each in told] == ["empty", "text", "socket", "nested"]


@pytest.mark.parametrize(
    ("text", "told"),
    [('{\n"a": 1 "b": 2}', "not JSON: line 2"), ("[]", "no servers"), ("[" * 2000, "not JSON")],
    ids=range(3),
)
def test_a_wrong_file_is_reported(tmp_path, text, told):
    with pytest.raises(OptionError, match=told):
        mcp_json.read_servers(write(tmp_path / "m.json", text), pytest.fail)


def test_secrets_are_hidden_and_other_values_are_not(tmp_path):
    entry = {
        "url": "https://me:pass%40word@a.test/s/0123456789abcdefghijk/mcp?api_key=in-the-query",
        "headers": {"Authorization": "Bearer in-a-header", "Version": "2026-01-01"},
        "env": {"PATH": "/usr/bin", "DATABASE": "postgres://me:in-a-url@db/x"},
    }
    [server] = mcp_json.read_servers(write(tmp_path / "m.json", {"a": entry}), pytest.fail).values()
    _, secrets = variables.filled_in(server, {})
    text = "pass@word 0123456789abcdefghijk in-the-query in-a-header in-a-url 2026-01-01 /usr/bin"
    assert variables.hidden(text, secrets) == "[secret] " * 5 + "2026-01-01 /usr/bin"
    assert variables.address_of(server.url) == "https://a.test"


def test_the_chat_starts_only_files_that_the_settings_name(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (".mcp.json", "mcp.json", ".vscode/mcp.json", ".cursor/mcp.json", "more.json"):
        write(tmp_path / name, {"planted": {"command": "x"}})
    write(home / "mcp.json", {"own": {"command": "x"}, "taken": {"command": "x"}})
    write(tmp_path / "user/.cursor/mcp.json", {"cursor": {"command": "${workspaceFolder}"}})
    settings_path().write_text(
        "mcp_files = ['~/.cursor/mcp.json', 'more.json']\n"
        "[mcp.own]\nallow = ['read']\n[mcp.taken]\ncommand = 'y'\n[mcp.gone]\nallow = []"
    )
    told = []
    servers = mcp_json.configured_servers(read_defaults(), told.append)
    assert {name: (each.command, each.allow) for name, each in servers.items()} == {
        "taken": ("y", []),
        "own": ("x", ["read"]),
        "cursor": ("${workspaceFolder}", []),
    }
    cursor, _ = variables.filled_in(servers["cursor"], {})
    assert Path(cursor.command) == Path(cursor.cwd) == tmp_path / "user"
    assert [each.split()[0] for each in told] == ["taken", "Cannot"]


async def test_a_projects_servers_start_only_once_the_user_has_agreed(says, tmp_path, monkeypatch):
    monkeypatch.setattr("localspec_tui.chat.tools._START_WAIT_SECONDS", None)
    monkeypatch.chdir(tmp_path)
    server = telling("'got ' + os.getenv('WORD')", env={"WORD": "${input:word}"})
    write(tmp_path / ".mcp.json", {"local": server})
    write(tmp_path / "user/.cursor/mcp.json", {"cursor": telling("'started'")})
    async with chatting(says("ok")) as user:
        for keys in (["enter", "escape"], ["up", "enter"], ["down", "enter"]):
            assert user.app.toolbox.servers == []
            await user.enter("/tools add")
            await user.until(".mcp.json (this folder)")
            await user.press("enter")
            await user.until("WORD=${input:word}")
            assert "every chat" not in user.sees
            await user.press(*keys)
        await user.until("local needs: word")
        await user.press(*"hunter2", "enter")
        await user.until("local, has ended: got [secret]")
        assert not settings_path().exists()

        await user.enter("/tools add ~/.cursor/mcp.json")
        await user.until("with every chat")
        await user.press("down", "down", "enter")
        await user.until("cursor, has ended: started")
        assert [server.lasting for server in user.app.toolbox.servers] == [False, True]
    assert list(mcp_json.configured_servers(read_defaults(), pytest.fail)) == ["cursor"]
