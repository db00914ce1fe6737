"""Parses tool calls as they stream, in any `CallFormat`, and converts their arguments to JSON."""

import functools
import json
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from localspec.text.tools.call_format import (
    NAME,
    NAME_CHARACTERS,
    ArgumentSyntax,
    CallFormat,
    atoms,
)
from localspec.text.tools.schema import type_of

_Result = TypeVar("_Result")
# The parser is made of generators, which yield when they need more text.
Parsing = Generator[None, None, _Result]

# Stands for the delimiter's token. No decoded text holds a surrogate, so its spelling stays text.
DELIMITER_TOKEN = "\ud800"
_SPACES = " \t\r\n"
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r"""\\(u[0-9a-fA-F]{0,4}|.?)|["'\x00-\x1f]""", re.DOTALL)
_WORD_END = re.compile(r"[\s,:<(){}\[\]\"'\ud800]")


@dataclass
class PartialCall:
    """A call that is being parsed. `arguments` is its JSON so far, and may not be `complete`."""

    name: str
    arguments: str = ""
    complete: bool = False


class FrameMatcher:
    """Regular expressions for any of several frames: `whole`, or `partial` at the end of a text."""

    def __init__(self, frames: Sequence[str], exact_end: bool = False) -> None:
        whole, partial = [], []
        for frame in frames:
            body = frame.strip()
            parts = list(atoms(body, f"([{NAME_CHARACTERS}]+)"))
            if exact_end:
                parts += atoms(frame[len(frame.rstrip()) :], exact=True)
            if body.endswith(NAME):
                parts.append(f"(?=[^{NAME_CHARACTERS}])")
            whole.append("".join(parts))
            partial.append("".join(rf"(?:{part}|\Z)" for part in parts))
        self.whole = re.compile(f"(?:{'|'.join(whole)})")
        self.partial = re.compile(rf"(?:{'|'.join(partial)})\Z")


@functools.lru_cache(64)
def frame(*frames: str, exact_end: bool = False) -> FrameMatcher:
    return FrameMatcher(frames, exact_end)


def name_in(found: re.Match[str]) -> str:
    """The tool's name in a matched head. Of two copies, the grammar constrains the second."""
    return next(filter(None, reversed(found.groups())), "")


class _Mismatch(Exception):
    """The text has ended too soon, or does not follow the format."""


class _Scanner:
    """A scanner of values in text that is still arriving. It passes their JSON to `emit`."""

    def __init__(self, syntax: ArgumentSyntax, emit: Callable[[str], None], text: str = "") -> None:
        self._kind, self._emit = syntax.kind, emit
        self.delimiter = DELIMITER_TOKEN if syntax.delimiter_token >= 0 else syntax.delimiter
        self.text, self.ended = text, False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def more(self) -> Parsing[None]:
        if self.ended:
            raise _Mismatch
        yield

    def look(self, *frames: FrameMatcher) -> Parsing[tuple[int, re.Match[str]] | None]:
        """The index and the match of the frame that comes next, after any white space."""
        for at, each in enumerate(frames):
            while not (found := each.whole.match(self.text, self._spaces())):
                if self.ended or not each.partial.match(self.text, self._spaces()):
                    break
                yield
            if found:
                return at, found
        return None

    def raw_string(self) -> Parsing[None]:
        """Reads a string without escapes, and the delimiter that ends it."""
        self._emit('"')
        while (end := self.text.find(self.delimiter)) < 0:
            starts = range(max(0, len(self.text) - len(self.delimiter)), len(self.text) + 1)
            held = next(at for at in starts if self.delimiter.startswith(self.text[at:]))
            self._emit(_quoted(self.take(held))[1:-1])
            yield from self.more()
        self._emit(_quoted(self.take(end))[1:])
        self.take(len(self.delimiter))

    def until(self, end: str) -> Parsing[str]:
        while (at := self.text.find(end)) < 0:
            yield from self.more()
        return self.take(at + len(end))[:at]

    def value(self) -> Parsing[None]:
        """Reads JSON, and Python's and Gemma's variations of it."""
        brackets, at_key = list[str](), False
        while True:
            while self._spaces() == len(self.text):
                yield from self.more()
            spaces, first = self.take(self._spaces()), self.text[0]
            self._emit(spaces if brackets else "")
            if first in "{[(":
                brackets.append(self.take(1))
                self._emit(first.replace("(", "{"))
            elif first in "}])" and brackets:
                brackets.pop()
                self._emit(self.take(1).replace(")", "}"))
            elif first in ",:=" and brackets:
                self._emit(self.take(1).replace("=", ":"))
            else:
                yield from self._scalar(brackets[-1] if at_key else "")
            if not brackets:
                return
            at_key = first in "{(," and brackets[-1] != "["

    def _scalar(self, key_of: str) -> Parsing[None]:
        """`key_of` is the bracket of the object whose key this is, if it is one."""
        if self._kind == "gemma":
            while len(self.text) < len(self.delimiter) and self.delimiter.startswith(self.text):
                yield from self.more()
            if self.text.startswith(self.delimiter):
                self.take(len(self.delimiter))
                return (yield from self.raw_string())
        if self.text[0] in "\"'":
            return (yield from self._quoted_string())
        if key_of and (key_of == "(" or self._kind == "gemma"):
            key = yield from self.until("=" if key_of == "(" else ":")
            return self._emit(f"{_quoted(key.strip(_SPACES))}:")
        while not (end := _WORD_END.search(self.text)):
            yield from self.more()
        if not (word := self.take(end.start())):
            raise _Mismatch
        return self._emit(_WORDS.get(word, word))

    def _quoted_string(self) -> Parsing[None]:
        quote = self.take(1)
        self._emit('"')
        while True:
            found = _ESCAPE.search(self.text)
            self._emit(self.take(found.start() if found else len(self.text)))
            if not found or (found[0] == self.text and re.fullmatch(r"\\(u.{0,3})?", found[0])):
                yield from self.more()
            elif (part := self.take(len(found[0]))) == quote:
                return self._emit('"')
            elif part == "\\'":
                self._emit("'")
            else:
                self._emit(part if len(part) > 1 else _quoted(part)[1:-1])

    def _spaces(self) -> int:
        return len(self.text) - len(self.text.lstrip(_SPACES))


class CallParser:
    """Parses a reply from the head of its first call until `done`. `rest` is the text after that.

    `types_of` gives the JSON types that a tool's parameter may have. `fits` says whether a value of
    one of those types is valid there, for formats that write `5` and `"5"` alike.
    """

    def __init__(
        self,
        format: CallFormat,
        types_of: Callable[[str, str], frozenset[str]],
        fits: Callable[[str, str, str], bool] = lambda name, key, value: True,
    ) -> None:
        self._format, self._types_of, self._fits = format, types_of, fits
        self._scanner = _Scanner(format.syntax, self._emit)
        self._parsing = self._parse()
        self.calls: list[PartialCall] = []
        self.done = False

    @property
    def rest(self) -> str:
        return self._spelled(self._scanner.text)

    def feed(self, text: str) -> None:
        self._scanner.text += text
        try:
            next(self._parsing)
        except StopIteration:
            self.done = True

    def finish(self) -> None:
        self._scanner.ended = True
        self.feed("")

    def _emit(self, text: str) -> None:
        self.calls[-1].arguments += self._spelled(text, quoted=True)

    def _spelled(self, text: str, quoted: bool = False) -> str:
        delimiter = self._format.syntax.delimiter
        return text.replace(DELIMITER_TOKEN, _quoted(delimiter)[1:-1] if quoted else delimiter)

    def _parse(self) -> Parsing[None]:
        scanner, format = self._scanner, self._format
        head: FrameMatcher | None = frame(*format.heads)
        while head and (found := (yield from scanner.look(head))):
            scanner.take(found[1].end())
            self.calls.append(PartialCall(name_in(found[1])))
            try:
                yield from self._tagged() if format.syntax.kind == "tags" else scanner.value()
            except _Mismatch:
                # All that follows belongs to this call, since nothing says where it ends.
                while not scanner.ended:
                    yield
                self.calls[-1].arguments += self._spelled(scanner.take(len(scanner.text)))
                return
            self.calls[-1].complete = True
            head = frame(format.next_head) if format.next_head else None
        closing, left = frame(format.closing), scanner.text.lstrip()
        cut = head.partial.match(left) if head and scanner.ended else None
        if self.calls and (found := (yield from scanner.look(closing))):
            scanner.take(found[1].end())
        elif self.calls and closing.partial.match(left):
            scanner.text = ""
        if cut and scanner.text.strip():
            self.calls.append(PartialCall(name_in(cut)))
            scanner.text = ""

    def _tagged(self) -> Parsing[None]:
        scanner, syntax = self._scanner, self._format.syntax
        key_opening = frame(syntax.key_opening, exact_end=True)
        end = frame("".join(self._format.closing.partition(">")[:2]))
        separator = ""
        self._emit("{")
        while found := (yield from scanner.look(key_opening, end)):
            if found[0]:
                return self._emit("}")
            scanner.take(found[1].end())
            key, types = yield from self._key()
            self._emit(f"{separator}{_quoted(key)}:")
            yield from self._tagged_value(key, types)
            separator = ","
        raise _Mismatch

    def _key(self) -> Parsing[tuple[str, frozenset[str]]]:
        """The key, and the types that its schema and its closing tag allow."""
        scanner = self._scanner
        while True:
            for closing, types in self._format.syntax.key_closings:
                if found := frame(closing, exact_end=True).whole.search(scanner.text):
                    key = scanner.take(found.end())[: found.start()]
                    return key, types & self._types_of(self.calls[-1].name, key) or types
            yield from scanner.more()

    def _tagged_value(self, key: str, types: frozenset[str]) -> Parsing[None]:
        scanner = self._scanner
        if types == {"string"}:
            yield from scanner.raw_string()
        elif "string" in types:
            text = yield from scanner.until(scanner.delimiter)
            value = self._typed(text, types)
            typed = value and self._fits(self.calls[-1].name, key, value)
            self._emit(value if typed else _quoted(text))
        else:
            yield from scanner.value()
            self._emit((yield from scanner.until(scanner.delimiter)).strip())

    def _typed(self, text: str, types: frozenset[str]) -> str:
        """The JSON of the text, if all of it is a value of one of these types and no string."""
        parts: list[str] = []
        scanner = _Scanner(self._format.syntax, parts.append, f"{text}<")
        scanner.ended = True
        try:
            next(scanner.value(), None)
            value = json.loads("".join(parts), parse_constant=str)
        except (_Mismatch, ValueError, RecursionError):
            return ""
        is_whole = scanner.text == "<" and not text[0].isspace()
        return "".join(parts) if is_whole and type_of(value) in types - {"string"} else ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
