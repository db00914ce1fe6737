"""The command /tools, which lists MCP servers, starts them, and adds those of a file."""

import asyncio
import os
import shlex
from pathlib import Path

from localspec import OptionError
from localspec.settings.values import ToolServer, settings_path
from localspec.settings.writer import add_mcp_file
from localspec_tui.chat import attachments
from localspec_tui.chat.screens.approval import ServersDialog
from localspec_tui.chat.screens.conversation import ConversationScreen
from localspec_tui.chat.screens.dialogs import TextDialog, pick
from localspec_tui.chat.tool_servers import mcp_json, variables
from localspec_tui.chat.tools import McpServer


async def tools(screen: ConversationScreen, words: str) -> None:
    toolbox = screen.chat_app.toolbox
    word, _, path = words.partition(" ")
    if word == "add":
        if added := await _add(screen, path.strip()):
            await _start(screen, added)
    elif words not in ("", "on", "off"):
        raise OptionError("Type /tools on, /tools off, or /tools add and the path of an mcp.json.")
    elif not toolbox.servers:
        found = ", ".join(map(str, _files()))
        raise OptionError(
            f"There are no tools yet. Name MCP servers in {settings_path()}, or take them from "
            f"{found or 'an mcp.json'} with /tools add."
        )
    elif word == "on":
        await _start(screen, toolbox.servers)
    else:
        toolbox.on = toolbox.on and word != "off"
        _list(screen)


async def _start(screen: ConversationScreen, servers: list[McpServer]) -> None:
    toolbox, answers = screen.chat_app.toolbox, dict[tuple[Path | None, str], str | None]()
    for server in servers:
        questions = {} if server.state == "running" else variables.inputs_of(server.settings)
        for id, question in questions.items():
            if (key := (server.settings.file, id)) not in answers:
                dialog = TextDialog(f"{server.name} needs: {question}", secret=True)
                answers[key] = await screen.app.push_screen_wait(dialog)
            if answer := answers[key]:
                server.answers[id] = answer
    toolbox.on = True
    toolbox.start(servers)
    await toolbox.schemas()
    _list(screen)


def _list(screen: ConversationScreen) -> None:
    toolbox = screen.chat_app.toolbox
    lines = [f"Tools are {'on' if toolbox.on else 'off'} in this window."]
    for server in toolbox.servers if toolbox.on else []:
        allowed = server.settings.allow
        names = (f"{t.name} (allowed)" if t.name in allowed else t.name for t in server.tools)
        lines.append(f"{server.name}, {server.state}: {', '.join(names) or 'no tools'}")
    screen.note("\n".join(lines))
    screen.prompt_changed()


async def _add(screen: ConversationScreen, typed: str) -> list[McpServer]:
    """Nothing of a file is started or reached until the user has seen it and agreed."""
    if typed:
        path = attachments.path_of(typed)
    elif not (found := _files()):
        raise OptionError("No mcp.json was found. Type /tools add and its path.")
    elif picked := await pick(screen.app, "Add the servers of which file?", found):
        path = attachments.path_of(picked)
    else:
        return []
    problems: list[str] = []
    servers = await asyncio.to_thread(mcp_json.read_servers, path, problems.append)
    for problem in problems:
        screen.note(problem, error=True)
    if not servers:
        raise OptionError(f"{path} has no server that can be started. Choose another file.")
    # A project's file can change with its next update, so it is never trusted for good here.
    may_keep = path.absolute() in mcp_json.program_files()
    shown = {name: _description(server) for name, server in servers.items()}
    answer = await screen.app.push_screen_wait(ServersDialog(str(path), shown, may_keep))
    if answer not in ("once", "always"):
        return []
    if answer == "always":
        add_mcp_file(path.absolute())
    return await screen.chat_app.toolbox.add(servers, lasting=answer == "always")


def _files() -> dict[str, str]:
    """The files that can be added, each with whose it is."""
    home = Path(os.path.expanduser("~"))
    found = {str(path): "this folder" for path in mcp_json.project_files()}
    for path, program in mcp_json.program_files().items():
        found[str("~" / path.relative_to(home) if path.is_relative_to(home) else path)] = program
    return found


def _description(server: ToolServer) -> str:
    """What starting it would do."""
    if server.url:
        lines = [f"connects to {variables.address_of(server.url)}"]
    else:
        lines = [f"runs {shlex.join([server.command, *server.args])}"]
    facts = {
        "in the folder": [server.cwd or ""],
        "with the variables": [variables.shown(*each) for each in server.env.items()],
        "with the variables in": [server.env_file],
        "with the headers": list(server.headers),
        "and is given": [f"${{{name}}}" for name in variables.variables_in(server)],
    }
    named = ((label, ", ".join(filter(None, names))) for label, names in facts.items())
    return "\n".join([*lines, *(f"  {label} {names}" for label, names in named if names)])
