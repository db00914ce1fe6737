"""Translates one of Ollama's Go templates into a Jinja chat template, for chats without tools."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_STRING = r'"(?:[^"\\\n]|\\.)*"|`[^`]*`'
_ACTION = re.compile(
    rf"\{{\{{(-\s+)?(/\*.*?\*/|(?:{_STRING}|[^\"`])*?)(\s-)?\}}\}}",
    re.DOTALL,
)
_WORD = re.compile(rf"{_STRING}|:=|\)(?:\.[A-Z][A-Za-z]*)*|[(,|=]|[^\s(),|=:\"`]+|\S")
_SPACE = " \t\r\n"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# These fields are always empty here, so what depends on them need not be translated.
_NOTHING, _EMPTY_FIELDS = "none", {"Tools", "ToolCalls", "Suffix"}
_DEEPEST = 40

# As Ollama does, this joins neighbouring messages of one role, and all system messages.
_PRELUDE = """\
{%- set go = namespace(messages=[], system="", prompt="", response="") -%}
{%- for m in messages -%}
  {%- if m.role == "system" -%}
    {%- set go.system = go.system + ("\\n\\n" if go.system else "") + m.content -%}
  {%- endif -%}
  {%- set go.content = m.content -%}
  {%- if go.messages and go.messages[-1].Role == m.role -%}
    {%- set go.content = go.messages[-1].Content + "\\n\\n" + m.content -%}
    {%- set go.messages = go.messages[:-1] -%}
  {%- endif -%}
  {%- set go.messages = go.messages + [
    {"Role": m.role, "Content": go.content, "Thinking": m.reasoning_content or ""}] -%}
{%- endfor -%}
{%- set go.think = enable_thinking is not defined or enable_thinking -%}
"""
_ROOT = """\
{%- set go.root = {"System": go.system, "Messages": go.messages, "Prompt": go.prompt,
  "Response": go.response, "Think": go.think, "IsThinkSet": true} -%}
"""
# A template without `.Messages` is run once for each turn.
_TURNS = """\
{%%- set go.system = "" -%%}
{%%- for m in go.messages -%%}
  {%%- if m.Role != "assistant" and (go.response or (m.Role == "system" and go.prompt)) -%%}
    %s
    {%%- set go.system = "" -%%}{%%- set go.prompt = "" -%%}{%%- set go.response = "" -%%}
  {%%- endif -%%}
  {%%- if m.Role == "system" -%%}{%%- set go.system = m.Content -%%}
  {%%- elif m.Role == "user" -%%}{%%- set go.prompt = m.Content -%%}
  {%%- else -%%}{%%- set go.response = m.Content -%%}{%%- endif -%%}
{%%- endfor -%%}
"""


class UnsupportedTemplateError(Exception):
    """A Go template uses something that has no translation. The message says what."""


@dataclass
class _Action:
    """One `{{ ... }}` of a Go template. A block has a `body`, and may have an `otherwise`."""

    words: list[str]
    body: list["_Action | str"] = field(default_factory=list)
    otherwise: list["_Action | str"] = field(default_factory=list)


_Nodes = list[_Action | str]
_Scope = dict[str, str]
"""The Jinja expression for `.` and for each variable."""


def to_jinja(source: str) -> str:
    pieces = list(_pieces(source))
    words = (word for piece in pieces if isinstance(piece, list) for word in piece)
    fields = {name for word in words if word[0] in ".$" for name in word.split(".")}
    nodes, ending = _parse(iter(pieces), 0)
    if ending:
        raise UnsupportedTemplateError(f"has a stray `{ending[0]}`")
    if "Messages" in fields:
        return _PRELUDE + _JinjaWriter().run(nodes)
    if "Response" not in fields:
        nodes.append(_Action([".Response"]))
    return (
        _PRELUDE + _TURNS % _JinjaWriter().run(nodes) + _JinjaWriter(until_response=True).run(nodes)
    )


def _pieces(source: str) -> Iterator[str | list[str]]:
    """Text, less the space that a `-` trims, and the words of each action."""
    at, trims = 0, False
    while True:
        start = source.find("{{", at)
        text = source[at:] if start < 0 else source[at:start]
        text = text.lstrip(_SPACE) if trims else text
        if start < 0:
            yield text
            return
        if not (action := _ACTION.match(source, start)):
            raise UnsupportedTemplateError("has an unclosed `{{`")
        yield text.rstrip(_SPACE) if action[1] else text
        if not action[2].startswith("/*"):
            yield _WORD.findall(action[2])
        at, trims = action.end(), bool(action[3])


def _parse(pieces: Iterator[str | list[str]], depth: int) -> tuple[_Nodes, list[str]]:
    """The nodes up to an `else` or an `end`, and the words of that."""
    nodes: _Nodes = []
    for piece in pieces:
        match piece:
            case str():
                nodes.append(piece)
            case ["else" | "end", *_]:
                return nodes, piece
            case ["if" | "with" | "range", *_]:
                nodes.append(_block(piece, pieces, depth + 1))
            case _:
                nodes.append(_Action(piece))
    return nodes, []


def _block(words: list[str], pieces: Iterator[str | list[str]], depth: int) -> _Action:
    if depth > _DEEPEST:
        raise UnsupportedTemplateError("is nested too deeply")
    body, ending = _parse(pieces, depth)
    otherwise: _Nodes = []
    if ending[:2] in (["else", "if"], ["else", "with"]):
        return _Action(words, body, [_block(ending[1:], pieces, depth + 1)])
    if ending == ["else"]:
        otherwise, ending = _parse(pieces, depth)
    if ending != ["end"]:
        raise UnsupportedTemplateError(f"has no `end` to its `{words[0]}`")
    return _Action(words, body, otherwise)


class _JinjaWriter:
    """Writes a parsed Go template as Jinja.

    Every variable becomes an attribute of one namespace, as a Jinja loop can assign only to those.
    """

    def __init__(self, until_response: bool = False) -> None:
        self._until_response, self._ended = until_response, False
        self._numbers = itertools.count()

    def run(self, nodes: _Nodes) -> str:
        return _ROOT + self._nodes(nodes, {".": "go.root", "$": "go.root"})

    def _nodes(self, nodes: _Nodes, outer: _Scope) -> str:
        scope = dict(outer)
        return "".join(self._node(node, scope) for node in nodes if node and not self._ended)

    def _node(self, node: _Action | str, scope: _Scope) -> str:
        if isinstance(node, str):
            return f"{{{{- {_literal(node)} -}}}}"
        match node.words:
            case ["if" | "with" | "range", *_]:
                return self._branches(node, dict(scope))
            case ["break" | "continue" as keyword]:
                return _tag(keyword)
            case [name, ":=", *words]:
                return self._declare(scope, _pipeline(words, scope), name)
            case [name, "=", *words] if name in scope:
                return _tag(f"set {scope[name]} = {_pipeline(words, scope)}")
        self._ended = self._until_response and ".Response" in node.words
        value = _pipeline(node.words, scope)
        return "" if value == _NOTHING else f"{{{{- {value} -}}}}"

    def _branches(self, node: _Action, scope: _Scope) -> str:
        keyword, *words = node.words
        names = []
        if ":=" in words:
            names, words = words[: words.index(":=") : 2], words[words.index(":=") + 1 :]
        if (value := _pipeline(words, scope)) == _NOTHING:
            return self._nodes(node.otherwise, scope)
        start = self._declare(scope, value, "the value", *names) + _tag(f"if {scope['the value']}")
        inner = scope | ({".": scope["the value"]} if keyword == "with" else {})
        if keyword == "range":
            start += _tag(f"for item in {scope['the value']}")
            start += self._declare(inner, "item", ".")
            for name, each in zip(names[::-1], ("item", "loop.index0"), strict=False):
                start += self._declare(inner, each, name)
        body = self._nodes(node.body, inner) + (_tag("endfor") if keyword == "range" else "")
        return start + body + _tag("else") + self._nodes(node.otherwise, scope) + _tag("endif")

    def _declare(self, scope: _Scope, value: str, *names: str) -> str:
        variable = f"go.v{next(self._numbers)}"
        scope.update(dict.fromkeys(names, variable))
        return _tag(f"set {variable} = {value}")


def _pipeline(words: list[str], scope: _Scope) -> str:
    opened = words.count("(")
    if opened != sum(word[0] == ")" for word in words) or opened > _DEEPEST:
        raise UnsupportedTemplateError("has unmatched or too many brackets")
    return _commands(iter(words), scope)


def _commands(words: Iterator[str], scope: _Scope) -> str:
    """Translates a pipeline up to its `)`. A command's value is the next one's last argument."""
    function, arguments, piped = "", list[str](), list[str]()
    for word in words:
        if word[0] == ")":
            return _fields(_call(function, arguments + piped), word[1:])
        if word == "|":
            function, arguments, piped = "", [], [_call(function, arguments + piped)]
        elif word == "(":
            arguments.append(_commands(words, scope))
        elif value := _operand(word, scope):
            arguments.append(value)
        elif function or arguments:
            arguments.append(_call(word, []))
        else:
            function = word
    return _call(function, arguments + piped)


def _operand(word: str, scope: _Scope) -> str | None:
    if word[0] == "`":
        return _literal(word[1:-1].replace("\r", ""))
    if word[0] == '"':
        try:
            return _literal(json.loads(word, strict=False))
        except ValueError:
            raise UnsupportedTemplateError(f"has the string {word:.40}") from None
    if re.fullmatch(r"true|false|-?(0|[1-9][0-9]{0,8})", word):
        return f"({word})"
    path = re.fullmatch(r"(\$\w*)?((?:\.[A-Z][A-Za-z]*)*)|\.", word)
    if not path or (start := path[1] or ".") not in scope:
        return None
    return _fields(scope[start], path[2] or "")


def _fields(value: str, path: str) -> str:
    return _NOTHING if value == _NOTHING or _EMPTY_FIELDS & set(path.split(".")) else value + path


def _call(function: str, arguments: list[str]) -> str:
    match function, arguments:
        case "", [value]:
            return value
        case "and", [_, *_]:
            return _NOTHING if _NOTHING in arguments else f"({' and '.join(arguments)})"
        case "or", [_, *_]:
            return f"({' or '.join(arguments)})"
        case "not", [value]:
            return f"(not {value})"
        case _, [left, _, *_] if function in _COMPARISONS:
            tests = (f"{left} {_COMPARISONS[function]} {right}" for right in arguments[1:])
            return f"({' or '.join(tests)})"
        case "len", [value]:
            return "(0)" if value == _NOTHING else f"({value} | length)"
        case "json", [value] if value == _NOTHING:
            return _NOTHING
        case "index", [value, *keys]:
            return value + "".join(f"[{key}]" for key in keys)
        case "slice", [value, start]:
            return f"{value}[{start}:]"
        case "slice", [value, start, end]:
            return f"{value}[{start}:{end}]"
        case "printf", [pattern, *values] if _has_only_strings(pattern, len(values)):
            texts = pattern.split("%s")
            parts = (
                f'" ~ {value} ~ "{text}' for value, text in zip(values, texts[1:], strict=True)
            )
            return f"({texts[0]}{''.join(parts)})"
        case "currentDate", _:
            return 'strftime_now("%Y-%m-%d")'
    raise UnsupportedTemplateError(f"uses `{function:.40}`" if function else "has a bad action")


def _has_only_strings(pattern: str, count: int) -> bool:
    return pattern[0] == pattern[-1] == '"' and pattern.count("%") == pattern.count("%s") == count


def _literal(text: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"}
    return f'"{text.translate(str.maketrans(escapes))}"'


def _tag(statement: str) -> str:
    return f"{{%- {statement} -%}}"
