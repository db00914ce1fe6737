"""Writes the grammar of a reply's tool calls, in llguidance's Lark.

llguidance's own JSON grammars fix the order of keys and know one syntax. So objects and arrays are
written here, with a bit in a rule's parameter for each key that has come. Its lexer is greedy, so
white space is always a part of a neighbouring terminal. This runs in the grammars' process, since a
schema can take any time.
"""

import decimal
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from localspec.text.tools import validation
from localspec.text.tools.call_format import SPACE, CallFormat, escaped, pattern
from localspec.text.tools.json_schema import Schema
from localspec.text.tools.schema import AllOf, ToolSchema, Unenforceable
from localspec.text.tools.terminals import literal
from localspec.text.tools.values import LarkRules, ValueGrammar, either


@dataclass(frozen=True)
class CallGrammar:
    """The Lark text of a grammar of calls, and the JSON types of each tool's parameters.

    In `types`, the key None stands for undeclared parameters.
    """

    text: str
    types: Mapping[str, Mapping[str | None, frozenset[str]]]


def write(
    format: CallFormat, tools: str, parallel: bool, lead: str, stops: Sequence[str]
) -> CallGrammar:
    """The grammar for `tools`, a JSON list of functions. The pattern `lead` may come first."""
    rules, gap = LarkRules(), "" if format.exact else SPACE
    firsts, further, types = [], [], {}
    for function in json.loads(tools):
        name = function["name"]
        try:
            schema = ToolSchema(_closed(function["parameters"]), function.get("strict", False))
            arguments = _ArgumentsGrammar(rules, schema, format)
            with decimal.localcontext(prec=validation.DIGITS):
                body = arguments.rule()
        except (Unenforceable, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None
        except Exception as error:  # Any keyword may have a value of any type.
            raise ValueError(f"{name}: it is not a valid schema ({error!r:.200})") from None
        types[name] = arguments.types
        space = "" if format.syntax.kind == "tags" else gap
        heads = "|".join(pattern(head, escaped(name), format.exact) for head in format.heads)
        firsts.append(f"{rules.regex(f'{lead}({heads}){space}')} {body}")
        if parallel and format.next_head:
            head = pattern(format.next_head, escaped(name), format.exact)
            further.append(f"{rules.regex(f'{gap}{head}{space}')} {body}")
    closing = gap + pattern(format.closing, exact=format.exact) if format.closing else ""
    ending = "" if format.exact else r"[ \n]{0,2}"
    ending += f"({'|'.join(map(escaped, stops))})?" if stops else ""
    more = f"{rules.rule(either(further))}*" if further else ""
    calls = f"calls: {rules.rule(either(firsts))} {more} {rules.regex(closing + ending)}"
    return CallGrammar("\n".join([calls, *rules.lines]), types)


def write_value(schema: str) -> str:
    """The grammar of one JSON value that fits all of a schema."""
    rules = LarkRules()
    with decimal.localcontext(prec=validation.DIGITS):
        root = ToolSchema(json.loads(schema), strict=True)
        value = ValueGrammar(rules, root, CallFormat((), "", "")).of([root.root])
    if not value:
        raise ValueError("no value can fit it")
    return "\n".join([f"calls: {value}", *rules.lines])


def _closed(parameters: Schema) -> Schema:
    """The schema with unlisted parameters forbidden, unless it allows them itself."""
    combined = parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    if "properties" not in parameters or "additionalProperties" in parameters or combined:
        return parameters
    unlisted: Schema = {key: {} for key in AllOf([parameters]).required}
    return parameters | {
        "properties": unlisted | parameters["properties"],
        "additionalProperties": False,
    }


class _ArgumentsGrammar:
    """Writes the rule for one tool's arguments, whose syntax may differ from their values'."""

    def __init__(self, rules: LarkRules, schema: ToolSchema, format: CallFormat) -> None:
        self._rules, self._schema, self._syntax = rules, schema, format.syntax
        self._values = ValueGrammar(rules, schema, format)
        self.types: dict[str | None, frozenset[str]] = {}

    def rule(self) -> str:
        if self._syntax.kind in ("json", "gemma"):
            found = self._values.of([self._schema.root])
        else:
            write = self._tagged if self._syntax.kind == "tags" else self._python
            bodies = list(filter(None, map(write, self._schema.alternatives([self._schema.root]))))
            found = self._rules.rule(either(bodies)) if bodies else None
        if not found:
            raise ValueError("no arguments can fit its schema")
        return found

    def _python(self, parts: AllOf) -> str | None:
        rules, values = self._rules, self._values

        def member(name: str | None, keys: str, schemas: Sequence[Any]) -> str | None:
            if name is not None and (not name or set(name) & set("=,(){}[]:\"' \t\n")):
                keys = literal(json.dumps(name, ensure_ascii=False))
            value = values.of(schemas)
            return value and f"{rules.terminal(f'{keys} /={SPACE}/')} {value}"

        members = values.members(parts, r"/[\w.-]+/", member, rules.regex(f"{SPACE},{SPACE}"))
        opening, closing = rules.regex(rf"\({SPACE}"), rules.regex(rf"{SPACE}\)")
        return members and f"{opening} {members} {closing}"

    def _tagged(self, parts: AllOf) -> str | None:
        return self._values.members(parts, r'/[^<>"\n]+/', self._tagged_member, "")

    def _tagged_member(self, name: str | None, keys: str, schemas: Sequence[Any]) -> str | None:
        rules, syntax = self._rules, self._syntax
        self.types[name] = self.types.get(name, frozenset()) | self._schema.types(schemas)
        opening = SPACE + _exact_at_the_end(syntax.key_opening)
        choices = []
        for closing, types in syntax.key_closings:
            if bodies := list(self._tagged_values(schemas, types)):
                key = rules.terminal(f"/{opening}/ {keys} /{_exact_at_the_end(closing)}/")
                choices.append(f"{key} {rules.rule(either(bodies))}")
        return rules.rule(either(choices)) if choices else None

    def _tagged_values(self, schemas: Sequence[Any], types: frozenset[str]) -> Iterable[str]:
        values = self._values
        if "string" in types:
            for parts in self._schema.alternatives(schemas):
                listed = self._schema.values(parts)
                if listed is not None:
                    strings = (each for each in listed if isinstance(each, str))
                    yield from filter(None, map(values.raw_constant, strings))
                elif "string" in parts.types:
                    yield values.raw_string(parts)
        if types - {"string"} and (value := values.of(schemas, types - {"string"})):
            yield f"{value} {values.delimiter}"


def _exact_at_the_end(frame: str) -> str:
    """What follows the frame may start with white space of its own."""
    body = frame.rstrip()
    return pattern(body) + escaped(frame[len(body) :])
