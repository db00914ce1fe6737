"""Completes slash commands, option names and paths."""

import glob
import os

from localspec_tui.chat.commands import COMMANDS
from localspec_tui.chat.settings import CHAT_OPTIONS

_SHOWN = 6


def hints(typed: str) -> list[str]:
    """Lines that show what the text may become."""
    candidates = _candidates(typed)
    lines = [
        f"{command.usage:<22}{command.description}"
        if (command := COMMANDS.get(candidate[1:-1]))
        else candidate.partition(" ")[2]
        for candidate in candidates[:_SHOWN]
    ]
    more = len(candidates) - _SHOWN
    return [*lines, f"and {more} more"] if more > 0 else lines


def complete(typed: str) -> str:
    return os.path.commonprefix(_candidates(typed)) or typed  # noqa: RUF071


def _candidates(typed: str) -> list[str]:
    if not typed.startswith("/") or "\n" in typed:
        return []
    name, space, argument = typed[1:].partition(" ")
    if not space:
        return [f"/{known} " for known in COMMANDS if known.startswith(name)]
    if name == "set":
        return [f"/set {option} " for option in CHAT_OPTIONS if option.startswith(argument)]
    if name in ("attach", "export"):
        paths = sorted(glob.glob(glob.escape(os.path.expanduser(argument)) + "*"))
        return [f"/{name} {path}{os.sep if os.path.isdir(path) else ''}" for path in paths]
    return []
