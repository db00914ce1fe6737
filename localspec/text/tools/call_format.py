"""How a model writes tool calls: the fixed text around them, and the syntax of their arguments."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

# In a frame, which is fixed text, these noncharacters stand for a tool's name and a call's id.
NAME, ID = "\ufdd2", "\ufdd3"
NAME_CHARACTERS = "A-Za-z0-9_.:/-"
# Bounded, because a model that may write white space for ever sometimes does.
SPACE = r"[ \t\r\n]{0,40}"
_ID = "[A-Za-z0-9_-]{1,64}"


@dataclass(frozen=True)
class Syntax:
    """The syntax of a call's arguments.

    `json` is an object, `python` is `(key='value')`, and `gemma` is `{key:value}` with raw strings
    between two `delimiter`s. In `tags` each argument is `key_opening`, the key, the one of
    `key_closings` for the value's type, the value (raw if a string) and `delimiter`.
    `delimiter_token` is the special token that spells it, if there is one.
    """

    kind: Literal["json", "python", "gemma", "tags"] = "json"
    delimiter: str = ""
    delimiter_token: int = -1
    key_opening: str = ""
    key_closings: tuple[tuple[str, frozenset[str]], ...] = ()


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are one of `heads`, arguments, then `next_head` and arguments for each
    further call, and `closing`. These are frames. Without `next_head` a reply has one call.

    A call must follow one of `triggers`, which heads start with, and `trigger_token` spells the
    first if a special token does. Other heads count only with an offered name. With an `anchor`, a
    head counts only after that text or at the start. `exact` allows only the frames' own spacing.
    """

    heads: tuple[str, ...]
    next_head: str
    closing: str
    syntax: Syntax = Syntax()
    triggers: tuple[str, ...] = ()
    trigger_token: int = -1
    anchor: str = ""
    exact: bool = False

    @property
    def texts(self) -> list[str]:
        """All of its fixed text."""
        syntax = self.syntax
        inner = [syntax.delimiter, syntax.key_opening, *(text for text, _ in syntax.key_closings)]
        return [*self.heads, self.next_head, self.closing, self.anchor, *inner]


def escaped(text: str) -> str:
    """A pattern for the text that Python and llguidance read alike."""
    return re.sub(r"[\x00-/:-@\[-`{-\x7f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def pattern(frame: str, name: str = "", exact: bool = False) -> str:
    """Matches the frame, with the pattern `name` in the name's place."""
    return "".join(atoms(frame, name, exact))


def atoms(frame: str, name: str = "", exact: bool = False) -> Iterator[str]:
    """The parts of `pattern`, each of which also matches any start of what it matches."""
    for found in re.finditer(r"\s+|.", frame, re.DOTALL):
        text = found[0]
        if text in (NAME, ID):
            yield name if text == NAME else _ID
        elif exact:
            yield from map(escaped, text)
        elif text.isspace():
            neighbours = frame[found.start() - 1 : found.start()] + frame[found.end() :][:1]
            parts_words = re.fullmatch(rf"[\w{NAME}{ID}]{{2}}", neighbours)
            yield SPACE.replace("{0,", "{1,") if parts_words else SPACE
        else:
            yield from {"{": (r"\x7b", SPACE), "}": (SPACE, r"\x7d")}.get(text, (escaped(text),))


def trigger_patterns(format: CallFormat, names: Sequence[str]) -> tuple[str, ...]:
    """Patterns whose first group is where the grammar of the calls begins."""
    sure = [
        pattern(each, exact=format.exact) for each in format.triggers[format.trigger_token >= 0 :]
    ]
    anchor = rf"(?:^|{escaped(format.anchor)})\s*" if format.anchor else ""
    patterns = [f"{anchor}({'|'.join(sure)})"] if sure else []
    offered = f"(?:{'|'.join(map(escaped, names))})"
    for head in format.heads:
        if not head.startswith(format.triggers):
            patterns.append(f"({pattern(head, offered)})")
        if not format.triggers:  # Nothing but its place tells such a call from other JSON.
            patterns.append(rf"^\s*({pattern(head.partition(NAME)[0].rstrip(chr(34)).rstrip())})")
    return tuple(patterns)
