"""Completes the text before the cursor: a command, its argument, or a path after an @."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from localspec import OptionError
from localspec.api import internal
from localspec_tui.chat import attachments
from localspec_tui.chat.commands import ALIASES, COMMANDS

_MAX_COMPLETIONS = 200
_MAX_SEARCHED = 2000
Arguments = Callable[[str], dict[str, str]]
"""Gives the words that may follow a command, each with a description."""


@dataclass(frozen=True)
class Completion:
    """An entry of the menu. `text` replaces what is typed from `start` on.

    If it `runs`, Enter sends it too.
    """

    start: int
    text: str
    label: str
    detail: str = ""
    key: str = ""
    runs: bool = False


def completions(typed: str, arguments: Arguments) -> list[Completion]:
    if found := re.fullmatch(r"/(\w*)", typed):
        return _commands(found[1].lower())
    if found := re.fullmatch(r"/(attach|export|lora|tools add) +(.*)", typed):
        return _paths(found[2], found.start(2), runs=found[1] != "export")
    if found := re.fullmatch(r"/(\w+) +(\S*)", typed):
        words = arguments(ALIASES.get(found[1], found[1]))
        return [
            Completion(found.start(2), f"{word} ", word, words[word], runs=found[1] != "set")
            for word in _matching(found[2], words)
        ]
    line = typed.rfind("\n") + 1
    if found := re.compile(r"(?<!\S)@((?:\\ |\S){0,300})\Z").search(typed, line):
        return _paths(found[1], found.start(1), runs=False)
    return []


def forget_files() -> None:
    _below.cache_clear()


def _commands(typed: str) -> list[Completion]:
    about = [n for n, c in COMMANDS.items() if f" {typed}" in f" {c.summary.lower()}"]
    aliased = [name for alias, name in ALIASES.items() if alias.startswith(typed)]
    names = dict.fromkeys(_matching(typed, COMMANDS) + aliased + about)
    return [
        Completion(0, f"/{c.name} ", c.usage, c.summary, c.key.title(), c.argument[:1] in ("", "["))
        for c in map(COMMANDS.__getitem__, names)
    ]


def _matching(typed: str, words: Iterable[str]) -> list[str]:
    """The word itself, then those that start with it, then those that contain it."""
    typed = typed.lower()
    found = (word for word in words if typed in word.lower())
    return sorted(found, key=lambda w: (w.lower() != typed, not w.lower().startswith(typed)))


def _paths(typed: str, start: int, runs: bool) -> list[Completion]:
    # Before a space, a backslash is an escape on Windows too.
    above = typed[: max(typed.rfind("/"), typed.replace("\\ ", "  ").rfind(os.sep)) + 1]
    folder, part = attachments.path_of(above), typed[len(above) :].replace("\\ ", " ")
    try:
        near = sorted(_with_slash(each.name, each) for each in os.scandir(folder))
    except (OSError, ValueError):
        return []
    near = [name for name in near if not name.startswith(".") or part.startswith(".")]
    names = list(dict.fromkeys(_matching(part, [*near, *(_below(folder) if part else ())])))
    found = []
    for name in names[:_MAX_COMPLETIONS]:
        text = above + name.replace(" ", "\\ ")
        if name.endswith("/"):
            found.append(Completion(start, text, above + name))
        else:
            found.append(Completion(start, f"{text} ", above + name, runs=runs))
    return found


def _with_slash(name: str, path: os.PathLike[str]) -> str:
    return f"{name}/" if os.path.isdir(path) else name


@functools.lru_cache(maxsize=8)
def _below(folder: Path) -> list[str]:
    paths = itertools.islice(internal.folders.walk(folder), _MAX_SEARCHED)
    try:
        return [_with_slash(path.relative_to(folder).as_posix(), path) for path in paths]
    except OptionError:  # Attaching the folder reports it.
        return []
