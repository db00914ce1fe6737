"""A chat's own settings, and the defaults in `settings.toml`."""

import dataclasses
import json
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from localspec import OptionError
from localspec.options import (
    LoadOptions,
    RequestOptions,
    declared,
    load_options,
    refuse_unknown,
    request_options,
)
from localspec.text.files import read_text
from localspec_registry import folders

VERSION = 1
CHAT_OPTIONS = {name: each for name, each in declared(RequestOptions).items() if each.in_chat}
_LOAD_NAMES = ["draft", *declared(LoadOptions)]
_TOP_LEVEL = {"version": int, "model": str, "theme": str, "read_ahead": bool}
_TYPE_NAMES = {int: "a whole number", str: "text in quotes", bool: "true or false"}


@dataclass(frozen=True)
class ChatSettings:
    """`options` holds only what the user has set."""

    system: str = ""
    options: dict[str, Any] = field(default_factory=dict)

    def with_option(self, name: str, value: object) -> "ChatSettings":
        refuse_unknown([name], list(CHAT_OPTIONS))
        options = {key: v for key, v in (self.options | {name: value}).items() if v is not None}
        request_options(options)
        return dataclasses.replace(self, options=options)

    def with_typed(self, name: str, text: str) -> "ChatSettings":
        """The option as the user typed it; nothing at all means the default."""
        try:
            return self.with_option(name, json.loads(text) if text.strip() else None)
        except json.JSONDecodeError:
            number = re.fullmatch(r"\s*-?\.\d+\s*", text)
            return self.with_option(name, float(text) if number else text.strip())


@dataclass(frozen=True)
class Defaults:
    model: str | None = None
    theme: str | None = None
    read_ahead: bool = True
    load: dict[str, Any] = field(default_factory=dict)
    chat: ChatSettings = field(default_factory=ChatSettings)


def settings_path() -> Path:
    return folders.config() / "settings.toml"


def read_defaults(path: Path | None = None) -> Defaults:
    path = path or settings_path()
    if not path.exists():
        return Defaults()
    text = read_text(path)
    try:
        tables = tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        where = str(error).replace("end of document", f"line {len(text.splitlines())}")
        raise OptionError(f"{path}: {where}. Correct that line.") from error
    defaults = Defaults()
    for key, value in tables.items():
        nested = key in ("load", "chat") and isinstance(value, dict)
        for name, setting in value.items() if nested else [(key, value)]:
            table = key if nested else ""
            try:
                defaults = _with_setting(defaults, table, name, setting)
            except OptionError as error:
                raise OptionError(f"{path}, line {_line(text, table, name)}: {error}") from error
    return defaults


def _with_setting(defaults: Defaults, table: str, name: str, value: Any) -> Defaults:
    if table == "chat" and name == "system":
        _require_type(name, value, str)
        return dataclasses.replace(defaults, chat=dataclasses.replace(defaults.chat, system=value))
    if table == "chat":
        return dataclasses.replace(defaults, chat=defaults.chat.with_option(name, value))
    if table == "load":
        refuse_unknown([name], _LOAD_NAMES)
        given: Any = None if (name, value) == ("draft", "none") else value
        load = defaults.load | {name: given}
        load_options({key: setting for key, setting in load.items() if key != "draft"})
        for draft in (value if isinstance(value, list) else [value]) if name == "draft" else ():
            _require_type(name, draft, str)
        return dataclasses.replace(defaults, load=load)
    if name in ("system", *CHAT_OPTIONS, *_LOAD_NAMES):
        home = "chat" if name in ("system", *CHAT_OPTIONS) else "load"
        raise OptionError(f"{name} belongs under [{home}]. Move it there.")
    refuse_unknown([name], list(_TOP_LEVEL))
    _require_type(name, value, _TOP_LEVEL[name])
    if name != "version":
        return dataclasses.replace(defaults, **{name: value})
    if value > VERSION:
        raise OptionError("this file is for a newer localspec. Upgrade localspec.")
    return defaults


def _require_type(name: str, value: object, kind: type) -> None:
    if type(value) is not kind:
        raise OptionError(f"{name} must be {_TYPE_NAMES[kind]}, not {value!r:.60}.")


def _line(text: str, table: str, name: str) -> int:
    """tomllib keeps no positions, so this finds the shortest head of the file with the key."""
    lines = text.split("\n")
    for count in range(1, len(lines)):
        try:
            head = tomllib.loads("\n".join(lines[:count]))
        except tomllib.TOMLDecodeError:
            continue
        if name in (head.get(table, {}) if table else head):
            return count
    return len(lines)
