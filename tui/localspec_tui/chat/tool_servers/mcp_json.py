"""Reads MCP servers from the JSON files of Claude Desktop, Cursor, LM Studio and VS Code."""

import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from localspec import OptionError
from localspec.api.internal import files
from localspec.settings.values import Defaults, ToolServer, settings_path

_IN_A_PROJECT = (".mcp.json", "mcp.json", ".vscode/mcp.json", ".cursor/mcp.json")
_MAX_BYTES = 1_000_000
Report = Callable[[str], object]


def configured_servers(defaults: Defaults, report: Report) -> dict[str, ToolServer]:
    """The servers that start with the chat. Nothing here depends on the current folder.

    A table of the settings without a command or URL adds `allow` and `timeout` to a file's server.
    """
    servers = {name: server for name, server in defaults.mcp.items() if server.is_defined}
    own = settings_path().with_name("mcp.json")
    named = (own.parent / os.path.expanduser(each) for each in defaults.mcp_files)
    for path in dict.fromkeys([*([own] if own.exists() else []), *named]):
        try:
            found = read_servers(path, report)
        except OptionError as error:
            report(str(error))
            continue
        for name, server in found.items():
            table = defaults.mcp.get(name, ToolServer())
            if name in servers:
                report(f"{name} in {path} is left out, as another server has that name.")
            else:
                servers[name] = replace(server, allow=table.allow, timeout=table.timeout)
    return servers


def project_files() -> list[Path]:
    """The files in the current folder, which may be a stranger's."""
    return [Path(name) for name in _IN_A_PROJECT if os.path.isfile(name)]


def program_files() -> dict[Path, str]:
    """The files in which the user's other programs keep their servers, and those programs."""
    home = Path(os.path.expanduser("~"))
    settings = platformdirs.user_config_path(roaming=True)
    if sys.platform == "darwin":
        settings = home / "Library/Application Support"
    places = {
        settings / "Claude/claude_desktop_config.json": "Claude Desktop",
        home / ".cursor/mcp.json": "Cursor",
        home / ".lmstudio/mcp.json": "LM Studio",
        settings / "Code/User/mcp.json": "VS Code",
    }
    return {path: program for path, program in places.items() if os.path.isfile(path)}


def read_servers(path: Path, report: Report) -> dict[str, ToolServer]:
    """The file's servers that are not disabled. One that is wrong is reported and left out.

    Other programs' keys are ignored. Above all, no file can let a tool run without approval.
    """
    import json5

    text = files.read_text(path, limit=_MAX_BYTES).strip() or "{}"
    try:
        # These files may have comments, and commas at the ends of lists.
        whole = json5.loads(text)
    except (ValueError, RecursionError) as error:
        where = str(error).replace("<string>:", "line ").replace(" Unexpected", ": unexpected")
        raise OptionError(f"{path} is not JSON: {where}. Correct it.") from error
    match whole:
        case {"mcpServers": dict(entries)} | {"servers": dict(entries)}:
            pass
        case {"mcp": {"servers": dict(entries)} as whole}:
            pass
        case _:
            raise OptionError(f'{path} names no servers. Put them under "mcpServers".')
    servers = {}
    for name, entry in entries.items():
        try:
            if server := _server(entry, path.absolute()):
                servers[name] = replace(server, inputs=_inputs(whole.get("inputs")))
        except OptionError as error:
            report(f"{name} in {path} is left out: {error}")
    return servers


def _server(entry: object, file: Path) -> ToolServer | None:
    if not isinstance(entry, dict):
        raise OptionError('it must be an object, such as {"command": "uvx"}.')
    if entry.get("disabled") is True or entry.get("enabled") is False:
        return None
    command, url, cwd, env_file = (
        _text(entry.get(key) or "", key) for key in ("command", "url", "cwd", "envFile")
    )
    if not isinstance(given := entry.get("args") or [], list):
        raise OptionError('"args" must be a list.')
    args = [_text(each, "args") for each in given]
    if not args and len(command.split()) > 1 and not os.path.dirname(command.split()[0]):
        command, *args = _words(command)
    env, headers = _table(entry, "env"), _table(entry, "headers")
    server = ToolServer(command, args, env, cwd or None, url=url, headers=headers)
    server.check()
    return replace(server, file=file, env_file=env_file)


def _words(line: str) -> list[str]:
    """Cursor takes a whole command line. A backslash in it is part of a path."""
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    try:
        return list(words)
    except ValueError as error:
        raise OptionError('a quote in "command" is not closed.') from error


def _table(entry: dict[str, Any], key: str) -> dict[str, str]:
    if not isinstance(table := entry.get(key) or {}, dict):
        raise OptionError(f'"{key}" must be an object of names and values.')
    return {name: _text(value, key) for name, value in table.items() if value is not None}


def _text(value: object, key: str) -> str:
    if not isinstance(value, str | int | float):
        raise OptionError(f'"{key}" has a list or an object where text belongs.')
    return str(value).lower() if isinstance(value, bool) else str(value)


def _inputs(listed: object) -> dict[str, str]:
    """The questions that VS Code asks for `${input:ID}`, by their ids."""
    return {
        str(each["id"]): str(each.get("description") or each["id"])
        for each in (listed if isinstance(listed, list) else ())
        if isinstance(each, dict) and "id" in each
    }
