"""Reads `settings.toml`, and names the line of any mistake."""

import contextlib
import functools
import operator
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from localspec.errors import OptionError
from localspec.options import refuse_unknown
from localspec.settings.migration import stored_text
from localspec.settings.values import (
    CHAT_OPTIONS,
    LOAD_NAMES,
    ChatSettings,
    Defaults,
    Preset,
    ToolServer,
    require_type,
    settings_path,
    with_load_option,
)
from localspec.text import files

# Version 2 added [presets] and [mcp], so a file of version 1 is read as it is.
VERSION = 2
_TOP_LEVEL = {"version": int, "model": str, "theme": str, "read_ahead": bool, "mcp_files": list}
_SERVER: dict[str, type] = {"command": str, "args": list, "env": dict, "cwd": str}
_SERVER |= {"url": str, "headers": dict, "allow": list, "timeout": int}
_DEPTHS = {"load": 1, "chat": 1, "presets": 2, "mcp": 2}
Key = tuple[str, ...]


def read_defaults(path: Path | None = None, notify: files.Notify = None) -> Defaults:
    path = path or settings_path()
    return parsed(_text(path, notify), path) if path.exists() else Defaults()


def _text(path: Path, notify: files.Notify) -> str:
    """TOML is UTF-8. A file that was stored in another encoding opens too."""
    with contextlib.suppress(OSError, UnicodeDecodeError, tomllib.TOMLDecodeError):
        tomllib.loads(text := path.read_text("utf-8-sig"))
        return text
    return stored_text(path, notify)


def parsed(text: str, path: Path) -> Defaults:
    try:
        tables = tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        where = str(error).replace("end of document", f"line {len(text.splitlines())}")
        escape = "Unescaped '\\'" in where or "hex value" in where
        advice = "Put a path with backslashes in single quotes" if escape else "Correct that line"
        raise OptionError(f"{path}: {where}. {advice}.") from error
    defaults, key = Defaults(), Key()
    try:
        for key, value in _settings(tables):
            defaults = _with_setting(defaults, key, value)
        for name in tables.get("mcp", ()):
            key = ("mcp", name)
            if not tables["mcp"][name] or tables["mcp"][name].keys() - {"allow", "timeout"}:
                defaults.mcp.get(name, ToolServer()).check()
    except OptionError as error:
        raise OptionError(f"{path}, line {_line(text, key)}: {error}") from error
    return defaults


def _settings(table: dict[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        key = (*above, name)
        if isinstance(value, dict) and len(key) <= _DEPTHS.get(key[0], 0):
            yield from _settings(value, key)
        else:
            yield key, value


def _with_setting(defaults: Defaults, key: Key, value: Any) -> Defaults:
    match key:
        case "chat", name:
            return replace(defaults, chat=_with_chat_setting(defaults.chat, name, value))
        case "load", name:
            return replace(defaults, load=with_load_option(defaults.load, name, value))
        case "presets", title, name:
            preset = _with_preset_setting(defaults.presets.get(title, Preset()), name, value)
            return replace(defaults, presets=defaults.presets | {title: preset})
        case "mcp", title, name:
            refuse_unknown([name], list(_SERVER))
            require_type(name, value, _SERVER[name], secret=True)
            if name == "timeout" and not 0 < value <= 86400:
                raise OptionError("timeout must be from 1 to 86400 seconds.")
            server = replace(defaults.mcp.get(title, ToolServer()), **{name: value})
            return replace(defaults, mcp=defaults.mcp | {title: server})
        case ("presets" | "mcp" as kind, *_):
            raise OptionError(f"give each its own table, as in [{kind}.NAME].")
    [name] = key
    if name in ("system", *CHAT_OPTIONS, *LOAD_NAMES):
        home = "chat" if name in ("system", *CHAT_OPTIONS) else "load"
        raise OptionError(f"{name} belongs under [{home}]. Move it there.")
    if name in _DEPTHS:
        raise OptionError(f"{name} is a table. Write [{name}].")
    refuse_unknown([name], [*_TOP_LEVEL, *_DEPTHS])
    require_type(name, value, _TOP_LEVEL[name])
    if name != "version":
        return replace(defaults, **{name: value})
    if value > VERSION:
        raise OptionError("this file is for a newer localspec. Upgrade localspec.")
    return defaults


def _with_chat_setting(chat: ChatSettings, name: str, value: Any) -> ChatSettings:
    if name != "system":
        return chat.with_option(name, value)
    require_type(name, value, str)
    return replace(chat, system=value)


def _with_preset_setting(preset: Preset, name: str, value: Any) -> Preset:
    refuse_unknown([name], ["model", "system", *CHAT_OPTIONS, *LOAD_NAMES])
    if name == "model":
        require_type(name, value, str)
        return replace(preset, model=value)
    if name in LOAD_NAMES:
        return replace(preset, load=with_load_option(preset.load, name, value))
    chat = _with_chat_setting(ChatSettings(preset.system, preset.options), name, value)
    return replace(preset, system=chat.system, options=chat.options)


def _line(text: str, key: Key) -> int:
    """tomllib keeps no positions, so this finds the shortest head of the file with the key."""
    lines = text.split("\n")
    for count in range(1, len(lines)):
        with contextlib.suppress(tomllib.TOMLDecodeError, KeyError):
            functools.reduce(operator.getitem, key, tomllib.loads("\n".join(lines[:count])))
            return count
    return len(lines)
