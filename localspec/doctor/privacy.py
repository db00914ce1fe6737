"""This module removes personal data from the text that goes into a report."""

import contextlib
import getpass
import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from localspec_registry import library
from localspec_registry.errors import LocalspecError

_FOLDER = "\0"
# Folders may have spaces in their names, so a path is taken to run up to a quote, a colon or the
# line's end. Only the name of a source file or a library, at which it then stops, is kept.
_PATH = re.compile(
    rf"""(?: {_FOLDER} | (?<![\w<>|.)\]]) (?: [A-Za-z]:[\\/] | \\\\ | ~[\\/] | \.*/(?=[\w.]) ) )
    (?: [^"\n:]*? (?<=[\\/]) (?P<code> [\w.+-]+\.(?:py|pyd|c|cpp|h|cuh?|m|rs|so|dll|dylib) ) \b
      | [^"\n:]* )""",
    re.VERBOSE,
)
_URL = re.compile(r"\b[a-z][a-z0-9+.-]*://\S+", re.IGNORECASE)
_MARK = "<(?:path|address|key|model|value|host|user)>"
_LETTER = r"[^\W\d_]"
_PATTERNS = {
    r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+": "<address>",
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?(?!\w|\.\d)": "<address>",
    r"\b(?:[0-9a-f]{1,4}::?){3,}[0-9a-f]{1,4}\b(?!\.\d)|\bfe80::[0-9a-f:]+": "<address>",
    r"\b(?:[0-9a-f]{32,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\b": "<key>",
    r"\b(?:hf_|sk-|gh[a-z]_)[\w-]{16,}": "<key>",
    r"(?<![\w.-])(?!doctor-)[\w.-]+\.gguf\b": "<model>",
}
# Shorter values, such as 1 and on, say nothing about anybody and stand in every log.
_MIN_VALUE_LENGTH, _MIN_DIGITS = 4, 6


class Redactor:
    """A Redactor replaces paths, names, addresses and keys with marks such as `<path>`.

    `names` and `values` map private words to their marks.
    """

    def __init__(
        self, folders: Iterable[str], names: Mapping[str, str], values: Mapping[str, str]
    ) -> None:
        self._folders = _any_of(f for f in folders if len(f.strip("\\/")) > 2)
        self._names, self._words = dict(names), {**values, **names}

    @classmethod
    def of_this_machine(cls) -> "Redactor":
        folders = [os.path.expanduser("~"), tempfile.gettempdir(), sys.prefix, *sys.path]
        with contextlib.suppress(OSError):
            folders.append(os.getcwd())
        folders += [os.path.realpath(folder) for folder in folders if folder]
        values = dict.fromkeys(_models(), "<model>")
        for value in os.environ.values():
            for part in (value, *re.split(f"[{os.pathsep},\n]", value)):
                if os.path.isabs(part):
                    folders.append(part)
                elif len(part.strip()) >= (_MIN_DIGITS if part.isdigit() else _MIN_VALUE_LENGTH):
                    values[part.strip()] = "<value>"
        names = dict.fromkeys(_hosts(), "<host>") | dict.fromkeys(_users(), "<user>")
        return cls(folders, {name: mark for name, mark in names.items() if len(name) > 1}, values)

    def fact(self, text: str) -> str:
        """Redacts only user and host names, as a variable may also hold a fact such as AMD64."""
        return _replaced(text, self._names)

    def message(self, text: str) -> str:
        """Redacts everything that may be private in an error or a log."""
        text = text.replace(_FOLDER, "")
        # Whole values go first, since one may hold a path or an address among other things.
        long = {word: mark for word, mark in self._words.items() if re.search(r"[\s/\\@]", word)}
        text = _replaced(re.sub(self._folders, _FOLDER, text), long)
        text = _URL.sub("<address>", text)
        text = _PATH.sub(lambda path: f"<path>/{path['code']}" if path["code"] else "<path>", text)
        for pattern, mark in _PATTERNS.items():
            text = re.sub(pattern, mark, text, flags=re.IGNORECASE)
        return _replaced(text, self._words)


def _any_of(words: Iterable[str]) -> str:
    """Returns a pattern that matches any of the words in any case, the longest first."""
    ordered = sorted({word.rstrip("\\/") for word in words}, key=len, reverse=True)
    return "(?i)" + ("|".join(map(_spellings, ordered)) or "(?!)")


def _spellings(word: str) -> str:
    """Returns a pattern that accepts either slash, also where `repr` has doubled it."""
    return r"[\\/]+".join(map(re.escape, re.split(r"[\\/]+", word)))


def _replaced(text: str, marks: Mapping[str, str]) -> str:
    """Replaces words with their marks, but not within a mark, nor a short word within a longer."""

    def marked(found: re.Match[str]) -> str:
        return found[1] or marks[word]

    for word in sorted(marks, key=len, reverse=True):
        pattern = _spellings(word)
        if len(word) < 8:
            pattern = f"(?<!{_LETTER}){pattern}(?!{_LETTER})"
        text = re.sub(f"(?i)({_MARK})|{pattern}", marked, text)
    return text


def _users() -> list[str]:
    found = [os.environ.get(name, "") for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER")]
    found.append(Path(os.path.expanduser("~")).name)
    with contextlib.suppress(OSError, KeyError, ImportError):
        found.append(getpass.getuser())
    if sys.platform != "win32":
        import pwd

        with contextlib.suppress(KeyError):
            account = pwd.getpwuid(os.getuid())
            found += [account.pw_name, account.pw_gecos.partition(",")[0]]
    return [*found, *(part for name in found for part in name.split())]


def _hosts() -> list[str]:
    found = [os.environ.get(name, "") for name in ("HOSTNAME", "COMPUTERNAME", "USERDOMAIN")]
    found.append(socket.gethostname())
    return [*found, *(name.partition(".")[0] for name in found)]


def _models() -> list[str]:
    """Returns the names of the user's models. No check opens them, so this is a second guard."""
    try:
        installed = library.scan()
    except (LocalspecError, OSError):
        return []
    names = [name for m in installed.everything for name in (m.name, m.path.stem, m.repo)]
    names += [*installed.aliases, *(broken.name for broken in installed.broken)]
    return [name for name in names if len(name) >= _MIN_VALUE_LENGTH]
