"""Writes single settings into `settings.toml`."""

import os
import shutil
from pathlib import Path
from typing import Any

from localspec.errors import OptionError
from localspec.settings.reader import VERSION, Key, parsed, read_defaults
from localspec.settings.values import Defaults, Preset, ToolServer, settings_path
from localspec_registry import private
from localspec_registry.storage import replacing


def save_preset(name: str, preset: Preset) -> Defaults:
    """Adds or replaces a preset, and gives the settings as they then are."""
    model = {"model": preset.model} if preset.model else {}
    system = {"system": preset.system} if preset.system else {}
    draft = {"draft": "none"} if preset.load.get("draft", "auto") is None else {}
    load = {key: value for key, value in preset.load.items() if value is not None}
    load |= {
        key: _from_anywhere(load[key]) for key in ("draft", "lora", "projector") if key in load
    }
    return _save(("presets", name), model | system | preset.options | load | draft)


def allow_tool(server: str, tool: str) -> Defaults:
    """Lets a tool run without approval from now on."""
    allowed = read_defaults().mcp.get(server, ToolServer()).allow
    return _save(("mcp", server, "allow"), list(dict.fromkeys([*allowed, tool])))


def add_mcp_file(path: Path) -> Defaults:
    """Has the servers of a JSON file start with the chat from now on."""
    return _save(("mcp_files",), list(dict.fromkeys([*read_defaults().mcp_files, str(path)])))


def _from_anywhere(given: Any) -> Any:
    """A file's path is made absolute, and a model's name stays."""
    if isinstance(given, list):
        return list(map(_from_anywhere, given))
    return os.path.abspath(given) if os.path.isfile(given) else os.fspath(given)


def _save(key: Key, value: object) -> Defaults:
    """Keeps the file's comments and layout, and replaces it whole or not at all."""
    import filelock
    import tomlkit

    path = settings_path().resolve()
    scratch = path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=5):
            text = path.read_text("utf-8-sig") if path.exists() else ""
            parsed(text, path)
            table: Any = (document := tomlkit.parse(text))
            document["version"] = VERSION
            for name in key[:-1]:
                table = table.setdefault(name, tomlkit.table(is_super_table=True))
            table[key[-1]] = value
            defaults = parsed(text := tomlkit.dumps(document), path)
            private.touch(scratch)
            try:
                with replacing(path, scratch) as file:
                    file.write(text)
                    if path.exists():
                        shutil.copymode(path, scratch)
            finally:
                scratch.unlink(missing_ok=True)
    except UnicodeDecodeError as error:
        # Writing back a guess at its encoding could garble it for good.
        raise OptionError(
            f"{path} is not UTF-8, so it was not changed. Save it as UTF-8, and try again."
        ) from error
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}. Check its folder.") from error
    return defaults
