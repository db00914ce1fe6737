"""Narrows llama.cpp's grammars for calls where they take more than was asked for."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

_NAME = r'("(?:[^"\\]|\\.)*")'
_QWEN = re.compile(rf'(\("<parameter=" {_NAME} ">\\n"\)) xml-arg-string$')
_GEMMA = re.compile(rf'(\({_NAME} ":"\) space) gemma4-value\b')
_OF_A_TOOL = re.compile(r"tool-(\d+)-(?:arg-\d+|args|args-rest-\d+) ::=")
_GEMMA_TYPES = {
    "string": "gemma4-string",
    "integer": '"-"? ("0" | [1-9] [0-9]{0,15})',
    "number": "gemma4-number",
    "boolean": "gemma4-bool",
    "null": "gemma4-null",
    "object": "gemma4-dict",
}


def tightened(grammar: str, tools: Sequence[Mapping[str, Any]]) -> str:
    """Holds Qwen's tagged parameters to their enums, and Gemma 4's also to their types."""
    quoting = re.search(r"(?m)^gemma4-string ::= (\S+) ", grammar)
    lines = grammar.split("\n")
    for at, line in enumerate(lines):
        if own := _OF_A_TOOL.match(line):
            parameters = tools[int(own[1])]["function"]["parameters"]
            lines[at] = _line(line, parameters, quoting[1] if quoting else "")
    return "\n".join(lines)


def counted(grammar: str, parallel: bool) -> str:
    """llama.cpp's rule for calls in tags of their own takes any number, and endless white space."""
    rule = "(tool-call space)+" if parallel else "tool-call space"
    return re.sub(r"(?m)^(tool-calls ::=) \(tool-call\?? space\)\+$", rf"\1 {rule}", grammar)


def _line(line: str, parameters: Mapping[str, Any], quote: str) -> str:
    def resolved(schema: Any) -> Mapping[str, Any]:
        match schema:
            case {"$ref": str(path)} if path.startswith("#/$defs/"):
                schema = parameters.get("$defs", {}).get(path.removeprefix("#/$defs/"))
        return schema if isinstance(schema, dict) else {}

    def gemma(schema: Mapping[str, Any], depth: int = 0) -> str:
        kind = schema.get("type")
        if words := _words(schema):
            return f"{quote} {words} {quote}"
        if kind == "array" and depth < 3:
            item = gemma(resolved(schema.get("items")), depth + 1)
            return f'"[" space ({item} ("," space {item})* space)? "]"'
        return _GEMMA_TYPES.get(str(kind), "gemma4-value")

    schemas = {_literal(name): resolved(s) for name, s in parameters.get("properties", {}).items()}
    if (found := _QWEN.search(line)) and (words := _words(schemas.get(found[2], {}))):
        return rf'{line[: found.end(1)]} {words} "\n</parameter>\n"'
    return _GEMMA.sub(lambda found: f"{found[1]} {gemma(schemas.get(found[2], {}))}", line)


def _words(schema: Mapping[str, Any]) -> str:
    """The choice between the strings that it allows, if it lists them."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not (isinstance(values, list) and values and all(isinstance(v, str) for v in values)):
        return ""
    return f"({' | '.join(map(_literal, values))})"


def _literal(text: str) -> str:
    spelled = json.dumps(text, ensure_ascii=False)
    return re.sub(r"\\(.)", lambda m: {"b": r"\x08", "f": r"\x0c"}.get(m[1], m[0]), spelled)
