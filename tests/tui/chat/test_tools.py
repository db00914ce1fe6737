"""Tools of a real MCP server, over stdio."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import localspec
from localspec.settings.reader import read_defaults
from localspec.settings.values import ToolServer, settings_path
from localspec_tui.chat import tools
from localspec_tui.chat.screens import conversation
from tests.support.calling import calling_model
from tests.support.chatting import chatting

SERVER = Path(__file__).parents[2] / "support/tool_server.py"


@pytest.fixture
def defaults(home):
    home.mkdir()
    table = {"command": sys.executable, "args": [str(SERVER)], "cwd": str(home)}
    table["allow"] = ["echo", "hang", "die"]
    lines = (f"{key} = {json.dumps(value)}" for key, value in table.items())
    settings_path().write_text("\n".join(["[mcp.mine]", *lines]))
    return read_defaults()


@pytest.fixture
def calls(monkeypatch):
    """Each reply ends with the next of these calls, while there are some."""
    waiting, events = [], localspec.Reply.aevents

    async def with_call(reply):
        async for event in events(reply):
            if isinstance(event, localspec.Finish) and event.stats.tokens and waiting:
                name, arguments = waiting.pop(0)
                for piece in json.dumps(arguments).partition(":"):
                    yield localspec.ToolCallPiece(0, "call1", name, piece)
                event = replace(event, reason="tool_calls")
            yield event

    monkeypatch.setattr(localspec.Reply, "aevents", with_call)
    return waiting


def results(user):
    stored = user.app.history.load(user.screen.chat.id).messages
    return [(call.state, call.result) for message in stored for call in message.calls]


async def connected(user):
    await user.until(lambda: user.app.toolbox.tools and user.app.loaded)


@pytest.mark.slow
async def test_a_call_waits_for_approval_and_its_result_is_saved(
    says, defaults, calls, asked, home, monkeypatch
):
    async with chatting(says("ok", context=32768), defaults=defaults) as user:
        await connected(user)
        calls += [("add", {"a": 2, "b": 3})] * 2
        await user.enter("Add")
        await user.until("Run add, a tool of mine?")
        assert "b: 3" in user.sees
        await user.press("enter")
        assert "Run add" in user.sees
        await user.press("up", "enter")
        await user.until(lambda: len(user.thread) == 3 and "Run add" in user.sees)
        assert not (home / "ran.txt").exists()
        await user.press("down", "enter")
        await user.until(lambda: len(user.thread) == 4 and not user.screen.busy)
        assert results(user) == [("declined", "The user declined this call."), ("done", "5")]
        assert asked[-1][0][-1] == {"role": "tool", "tool_call_id": "call1", "content": "5"}
        assert asked[-1][1]["tools"][0]["description"] == "Adds two numbers."
        assert '▸ add("a": 2, "b": 3) → 5' in user.sees

        calls += [("add", {"a": 1, "b": 1}), ("add", {"a": "x"}), ("absent", {})]
        calls += [("echo", {"text": "[/b]**\x1b]0;x", "times": 1000})] * 2
        monkeypatch.setattr(conversation, "MAX_ROUNDS", 4)
        await user.enter("More")
        await user.until("Run add")
        await user.press("down", "down", "enter")
        await user.until("Paused after 4 rounds")
        [states, texts] = zip(*results(user)[2:], strict=True)
        assert states == ("done", "failed", "failed", "done")
        assert texts[3][8000:] == "\n[Cut at 8,000 of 11,000 characters]"
        assert "→ [/b]**␛]0;x" in user.sees
        assert "add" in read_defaults().mcp["mine"].allow
    assert not psutil.pid_exists(int((home / "ran.txt").read_text().split()[0]))


async def test_a_models_own_call_runs_and_it_answers_from_the_result(defaults, tmp_path):
    async with chatting(
        calling_model(tmp_path / "m.gguf", context=32768), defaults=defaults
    ) as user:
        await connected(user)
        await user.enter("Add")
        await user.until("Run add")
        await user.press("down", "enter")
        await user.until("It is five.")
        assert results(user) == [("done", "5")]


async def test_continue_asks_again_after_escape_and_goes_on_after_a_pause(says, calls, monkeypatch):
    ran = []

    async def call(server, tool, arguments):
        ran.append(arguments)
        return "5", False

    monkeypatch.setattr(tools.McpServer, "call", call)
    monkeypatch.setattr(conversation, "MAX_ROUNDS", 2)
    async with chatting(says("ok", context=4096)) as user:
        user.app.toolbox.servers.append(server := tools.McpServer("mine", ToolServer()))
        server.tools = [tools.McpTool(server, "add", "", {"type": "object"})]
        calls += [("add", {"a": 1}), ("absent", {})]
        await user.enter("Add")
        await user.until("Run add")
        await user.press("escape")
        await user.until(lambda: not user.screen.busy)
        await user.enter("/continue")
        await user.until("Run add")
        await user.press("down", "enter")
        await user.until("Paused after 2 rounds")
        await user.ask("/continue")
        assert (ran, len(user.thread)) == ([{"a": 1}], 4)


@pytest.mark.parametrize("ending", ["tool_calls", "stop"])
@pytest.mark.parametrize("name", ["add", "echo", ""])
async def test_an_invalid_call_is_shown_and_never_run(says, asked, monkeypatch, ending, name):
    events, ran = localspec.Reply.aevents, []

    async def with_invalid_call(reply):
        async for event in events(reply):
            if isinstance(event, localspec.Finish) and event.stats.tokens and len(asked) == 1:
                if name:
                    yield localspec.ToolCallPiece(0, "c", name, '{"a": "x"}')
                yield localspec.InvalidToolCall(0, "c", name, '{"a": "x"}', "a is no integer")
                event = replace(event, reason=ending)
            yield event

    monkeypatch.setattr(localspec.Reply, "aevents", with_invalid_call)
    monkeypatch.setattr(tools.McpServer, "call", lambda *given: ran.append(given))
    async with chatting(says("ok", context=4096)) as user:
        user.app.toolbox.servers.append(
            server := tools.McpServer("mine", ToolServer(allow=["echo"]))
        )
        server.tools = [tools.McpTool(server, n, "", {"type": "object"}) for n in ("add", "echo")]
        await user.enter("Add")
        await user.until(lambda: user.thread == ["Add", "ok", "ok"] and not user.screen.busy)
        assert "a is no integer" in user.sees
        assert [state for state, _ in results(user)] == ["failed"]
    assert ran == []
    assert asked[1][0][-1]["content"].startswith(
        "Error: The call was not run, because a is no integer."
    )


async def test_a_models_own_invalid_call_is_answered_with_the_reason(tmp_path, asked):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    async with chatting(calling_model(tmp_path / "m.gguf", arguments={"a": [1, 1]})) as user:
        user.app.toolbox.servers.append(server := tools.McpServer("mine", ToolServer()))
        server.tools = [tools.McpTool(server, "add", "", schema)]
        await user.enter("Add")
        await user.until("It is five.")
        assert "The call was not run" in user.sees
    assert "non-unique" in asked[1][0][-1]["content"]


async def test_a_result_that_breaks_its_schema_or_the_protocol_stops_no_server():
    server = tools.McpServer(
        "mail", ToolServer(sys.executable, [str(SERVER.with_name("careless_server.py"))])
    )
    try:
        assert await server.call("send", {}) == ("Sent 1.", False)
        text, failed = await server.call("garble", {})
        assert (text.startswith("The tool may have run"), failed) == (True, True)
        assert await server.call("send", {}) == ("Sent 2.", False)
    finally:
        await server.close()


@pytest.mark.slow
async def test_the_chat_goes_on_after_a_server_dies_or_hangs(says, defaults, calls, home):
    async with chatting(says("ok", context=32768), defaults=defaults) as user:
        await connected(user)
        [server] = user.app.toolbox.servers
        calls += [("die", {}), ("echo", {"text": "back"})]
        await user.enter("Go")
        await user.until(lambda: len(user.thread) == 4 and not user.screen.busy)
        died = "The tool server mine has ended: out of cheese."
        assert results(user) == [("failed", died), ("done", "back")]

        calls += [("hang", {})]
        await user.enter("Wait")
        await user.until((home / "hanging.txt").exists)
        await user.press("ctrl+c")
        assert not user.screen.busy
        assert results(user)[2] == ("failed", "The call was stopped before it gave a result.")

        server.settings = replace(server.settings, timeout=1)
        calls += [("hang", {})]
        await user.enter("Wait again")
        await user.until(lambda: len(user.thread) == 9 and not user.screen.busy)
        assert "did not answer in 1 s" in user.sees
        assert user.thread[-1] == "ok"
        hung = int((home / "hanging.txt").read_text())
        await user.until(lambda: not psutil.pid_exists(hung))


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        (ToolServer("no-such-program"), "cannot be started: No such file"),
        (ToolServer(sys.executable, ["-c", "exit('no key')"]), "has ended: no key"),
        (
            ToolServer(sys.executable, ["-uc", "print(0); list(open(0))"], timeout=1),
            "did not answer",
        ),
    ],
)
async def test_a_server_that_does_not_start_is_reported(settings, told, capfd, monkeypatch):
    monkeypatch.setattr(tools, "_START_WAIT_SECONDS", None)
    monkeypatch.delattr(os, "pread", raising=False)  # Windows has none.
    heard = []
    toolbox = tools.Toolbox({"bad": settings}, heard.append)
    toolbox.start()
    assert await toolbox.schemas() == []
    await toolbox.close()
    assert told in heard[-1]
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
async def test_a_server_that_failed_to_start_can_be_tried_again(says, defaults, home):
    folder = home / "later"
    defaults.mcp["mine"] = replace(defaults.mcp["mine"], cwd=str(folder))
    async with chatting(says("ok"), defaults=defaults) as user:
        await user.until("cannot be started")
        folder.mkdir()
        await user.enter("/tools on")
        await user.until(lambda: "add" in user.app.toolbox.tools)


async def test_a_tool_with_a_broken_schema_is_left_out_and_named(says, asked):
    schemas = {"good": {"type": "string"}, "bad": {"$ref": "#/nowhere"}}
    async with chatting(says("ok", context=4096)) as user:
        user.app.toolbox.servers.append(server := tools.McpServer("mine", ToolServer()))
        server.tools = [
            tools.McpTool(server, name, "", {"type": "object", "properties": {"a": schema}})
            for name, schema in schemas.items()
        ]
        await user.ask("Hello")
        assert (user.thread[1], "The tool bad is left out" in user.sees) == ("ok", True)
    assert [tool["name"] for tool in asked[-1][1]["tools"]] == ["good"]


def test_tools_of_one_name_are_told_apart():
    toolbox = tools.Toolbox({"a": ToolServer(), "b c": ToolServer()}, print)
    for server, names in zip(toolbox.servers, (["read", "x.y"], ["read"]), strict=True):
        server.tools = [tools.McpTool(server, name, "", {}) for name in names]
    assert list(toolbox.tools) == ["a_read", "x_y", "b_c_read"]


async def test_a_command_is_found_on_the_servers_path_and_not_in_this_folder(tmp_path, monkeypatch):
    """As npm installs `npx`: a script for Unix, and beside it one for Windows."""
    monkeypatch.setattr(tools, "_START_WAIT_SECONDS", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "npm bin").mkdir()
    for folder, words in [(tmp_path, "planted"), (tmp_path / "npm bin", "installed")]:
        (folder / "npx").write_text(f"#!/bin/sh\necho {words} $1 >&2\n")
        (folder / "npx").chmod(0o755)
        (folder / "npx.cmd").write_text(f"@echo {words} %1 1>&2\n")
    settings, heard = ToolServer("npx", ["-y"], {"PATH": str(tmp_path / "npm bin")}), []
    toolbox = tools.Toolbox({"node": settings}, heard.append)
    toolbox.start()
    await toolbox.schemas()
    await toolbox.close()
    assert "has ended: installed -y" in heard[-1]
