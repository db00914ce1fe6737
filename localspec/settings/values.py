"""The values that `settings.toml` holds: defaults, presets and tool servers."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from localspec.errors import OptionError
from localspec.options import (
    LoadOptions,
    RequestOptions,
    declared,
    load_options,
    refuse_unknown,
    request_options,
)
from localspec_registry import folders
from localspec_registry.errors import LocalspecError

CHAT_OPTIONS = {
    name: each for name, each in declared(RequestOptions).items() if each.in_chat or name == "think"
}
LOAD_NAMES = ["draft", *declared(LoadOptions)]
_TYPE_NAMES = {
    int: "a whole number",
    str: "text in quotes",
    bool: "true or false",
    list: "a list of texts in quotes",
    dict: "a table of texts in quotes",
}


@dataclass(frozen=True)
class ChatSettings:
    """A chat's system prompt and request options. `options` holds only what the user has set."""

    system: str = ""
    options: dict[str, Any] = field(default_factory=dict)

    def with_option(self, name: str, value: object) -> "ChatSettings":
        refuse_unknown([name], list(CHAT_OPTIONS))
        options = {key: v for key, v in (self.options | {name: value}).items() if v is not None}
        request_options(options)
        return replace(self, options=options)

    def with_preset(self, preset: "Preset") -> "ChatSettings":
        return ChatSettings(preset.system or self.system, self.options | preset.options)

    def differences(self, other: "ChatSettings") -> set[str]:
        """The names of the options that differ, and `system` if that does."""
        ours, theirs = ({"system": each.system} | each.options for each in (self, other))
        return {name for name in ours | theirs if ours.get(name) != theirs.get(name)}

    def with_those_of(self, other: "ChatSettings", names: Collection[str]) -> "ChatSettings":
        options = {name: v for name, v in self.options.items() if name not in names}
        options |= {name: v for name, v in other.options.items() if name in names}
        return ChatSettings((other if "system" in names else self).system, options)

    def with_typed(self, name: str, text: str) -> "ChatSettings":
        """The option as the user typed it; nothing at all means the default."""
        return self.with_option(name, typed_value(text))


@dataclass(frozen=True)
class Preset:
    """A model with a system prompt, request `options`, and the keywords of `localspec.load`."""

    model: str | None = None
    system: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    load: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolServer:
    """An MCP server's settings. `allow` names the tools that run unasked; `timeout` is seconds.

    One from a JSON `file` may have an `env_file`, and `inputs`, which are questions by their ids.
    """

    command: str = ""
    # What may hold a key stays out of tracebacks.
    args: list[str] = field(default_factory=list, repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    allow: list[str] = field(default_factory=list)
    timeout: int = 60
    url: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    file: Path | None = None
    env_file: str = ""
    inputs: dict[str, str] = field(default_factory=dict)

    @property
    def is_defined(self) -> bool:
        """Whether it has more than what the settings may add to a server of a JSON file."""
        return self != ToolServer(allow=self.allow, timeout=self.timeout)

    def check(self) -> None:
        if not (self.command or self.url):
            raise OptionError("it needs a command or a url.")
        if self.command and (self.url or self.headers):
            raise OptionError("it has a command, so it cannot have a url or headers.")
        if self.url and not self.url.strip().lower().startswith(("http://", "https://", "${")):
            raise OptionError("its url must start with http:// or https://.")


@dataclass(frozen=True)
class Defaults:
    """The content of `settings.toml`."""

    model: str | None = None
    theme: str | None = None
    read_ahead: bool = True
    load: dict[str, Any] = field(default_factory=dict)
    chat: ChatSettings = field(default_factory=ChatSettings)
    presets: dict[str, Preset] = field(default_factory=dict)
    mcp: dict[str, ToolServer] = field(default_factory=dict)
    mcp_files: list[str] = field(default_factory=list)

    def preset(self, name: str) -> Preset:
        if name not in self.presets:
            known = f"Choose from {', '.join(self.presets)}." if self.presets else ""
            advice = known or f"Add [presets.{name}] to {settings_path()}."
            raise OptionError(f"There is no preset {name}. {advice}")
        return self.presets[name]

    def preset_meant_by(self, model: str | None) -> Preset | None:
        """The preset that is named in a model's place. An installed model comes first."""
        if model is None or model not in self.presets:
            return None
        from localspec_registry import library

        try:
            library.resolve(model)
        except LocalspecError:
            return self.presets[model]
        return None


def settings_path() -> Path:
    return folders.config() / "settings.toml"


def typed_value(text: str) -> Any:
    """A number, a switch or a word; None for nothing at all."""
    text = text.strip()
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError):
        return float(text) if re.fullmatch(r"-?\.\d+", text) else text


def with_load_option(load: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    refuse_unknown([name], LOAD_NAMES)
    load = load | {name: None if (name, value) == ("draft", "none") else value}
    load_options({key: setting for key, setting in load.items() if key != "draft"})
    if name == "draft":
        for draft in value if isinstance(value, list) else [value]:
            require_type(name, draft, str)
    return load


def require_type(name: str, value: Any, kind: type, secret: bool = False) -> None:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    if type(value) is not kind or not all(isinstance(item, str) for item in items):
        given = "" if secret else f", not {value!r:.60}"
        raise OptionError(f"{name} must be {_TYPE_NAMES[kind]}{given}.")
