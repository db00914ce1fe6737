"""Reads the request options whose flags take a file, or JSON on the command line."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from localspec import LocalspecError
from localspec.api import internal
from localspec_tui.cli.output import tell


def with_files_read(options: dict[str, Any]) -> dict[str, Any]:
    """The options with the content of each such flag. One that is empty is left out."""
    others = {name: value for name, value in options.items() if name not in _READERS}
    read = {name: reader(options[name]) for name, reader in _READERS.items() if options.get(name)}
    return others | read


def _text(path: str) -> str:
    return internal.files.read_text(Path(path), tell)


def _json(given: str, what: str) -> object:
    inline = given.lstrip().startswith(("{", "["))
    text = given if inline else _text(given)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        label = what if inline else given
        raise LocalspecError(f"{label} is not valid JSON: {error}. Correct it.") from error


_READERS: dict[str, Callable[[str], object]] = {
    "json_schema": lambda given: _json(given, "The schema"),
    "tools": lambda given: _json(given, "The list of tools"),
    "chat_template_kwargs": lambda given: _json(given, "--chat-template-kwargs"),
    "grammar": lambda given: given if "::=" in given else _text(given),
    "prediction": _text,
}
