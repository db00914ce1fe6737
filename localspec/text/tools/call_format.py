"""Describes how a model writes tool calls: the text around them, and the arguments' syntax."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

# A frame is the fixed text before or after a call's arguments, such as `<tool_call>{"name": ...`.
# In a frame, these Unicode noncharacters are placeholders for the tool's name and the call's id.
NAME, ID = "\ufdd2", "\ufdd3"
NAME_CHARACTERS = "A-Za-z0-9_.:/-"
# Bounded, because a model that may write white space for ever sometimes does.
SPACE = r"[ \t\r\n]{0,40}"
_ID = "[A-Za-z0-9_-]{1,64}"


@dataclass(frozen=True)
class ArgumentSyntax:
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
    """A template's format of tool calls, as frames and the syntax between them.

    A reply's calls are one of `heads`, arguments, then `next_head` and arguments for each further
    call, and `closing`. Without `next_head` a reply has only one call.

    `triggers` start a head and switch the grammar on, like llama.cpp's lazy grammar triggers.
    `trigger_token` is the special token of the first, if any. A head without a trigger counts only
    with a known tool's name. With an `anchor`, a head counts only after that text or at the start.
    `exact` allows only the frames' own spacing.
    """

    heads: tuple[str, ...]
    next_head: str
    closing: str
    syntax: ArgumentSyntax = ArgumentSyntax()
    triggers: tuple[str, ...] = ()
    trigger_token: int = -1
    anchor: str = ""
    exact: bool = False

    @property
    def texts(self) -> list[str]:
        """All the fixed texts of the format."""
        syntax = self.syntax
        inner = [syntax.delimiter, syntax.key_opening, *(text for text, _ in syntax.key_closings)]
        return [*self.heads, self.next_head, self.closing, self.anchor, *inner]


def escaped(text: str) -> str:
    """The text as a regular expression that Python and llguidance read alike."""
    return re.sub(r"[\x00-/:-@\[-`{-\x7f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def pattern(frame: str, name: str = "", exact: bool = False) -> str:
    """A regular expression for the frame, with the pattern `name` in place of `NAME`."""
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
            separates_words = re.fullmatch(rf"[\w{NAME}{ID}]{{2}}", neighbours)
            yield SPACE.replace("{0,", "{1,") if separates_words else SPACE
        else:
            yield from {"{": (r"\x7b", SPACE), "}": (SPACE, r"\x7d")}.get(text, (escaped(text),))


def trigger_patterns(format: CallFormat, names: Sequence[str]) -> tuple[str, ...]:
    """Patterns whose first group is where the grammar of the calls begins."""
    # A trigger that is a special token is matched by its id instead.
    triggers = format.triggers[1:] if format.trigger_token >= 0 else format.triggers
    sure = [pattern(each, exact=format.exact) for each in triggers]
    anchor = rf"(?:^|{escaped(format.anchor)})\s*" if format.anchor else ""
    patterns = [f"{anchor}({'|'.join(sure)})"] if sure else []
    any_name = f"(?:{'|'.join(map(escaped, names))})"
    for head in format.heads:
        if not head.startswith(format.triggers):
            patterns.append(f"({pattern(head, any_name)})")
        if not format.triggers:  # Nothing but its place tells such a call from other JSON.
            before_name = head.partition(NAME)[0].rstrip('"').rstrip()
            patterns.append(rf"^\s*({pattern(before_name)})")
    return tuple(patterns)
