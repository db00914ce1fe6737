"""Writes the rules, in llguidance's Lark, for the values that a schema allows."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from localspec.text.tools import terminals
from localspec.text.tools.call_format import SPACE, CallFormat, escaped
from localspec.text.tools.json_schema import LARGEST_BOUND, Schema
from localspec.text.tools.schema import TYPES, AllOf, ToolSchema, type_of
from localspec.text.tools.terminals import ANY_TEXT, literal

Member = Callable[[str | None, str, Sequence[Any]], str | None]
"""A function that writes the rule's body for one key and value of an object, if any can fit.

It takes the key (None for undeclared ones), a terminal that matches it, and the value's schemas.
"""

_BITS = 64
_JSON_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
_UNICODE = (
    r"u([0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_JSON_STRING = rf'/"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|{_UNICODE}))*"/'
# Templates write line breaks inside these as they are.
_PYTHON_STRING = " | ".join(
    rf"""/{quote}([^{quote}\\]|\\(["'\\\/bfnrt]|{_UNICODE}))*{quote}/""" for quote in "\"'"
)
_JSON_KEY = r'/([^"\\\x00-\x1f]|\\["\\nt])*/'
_BARE_KEY = r"""[^\s:,=<(){}\[\]"']([^\n:{}]*[^\s:{}])?"""
_PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}


def either(bodies: Sequence[str]) -> str:
    return "\n  | ".join(dict.fromkeys(bodies))


class LarkRules:
    """The lines of a Lark grammar that is being written. Equal definitions share a name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, letter: str = "r") -> str:
        self._count += 1
        return f"{letter}{self._count}"

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def regex(self, pattern: str) -> str:
        return self.terminal(f"/{pattern}/") if pattern else ""

    def _named(self, letter: str, body: str) -> str:
        if (letter, body) not in self._names:
            self._names[letter, body] = name = self.new_name(letter)
            self.lines.append(f"{name}: {body}")
        return self._names[letter, body]


class ValueGrammar:
    """Writes the rules for values in one call format's syntax.

    Each method returns a rule's name or body, or None if no value fits.
    """

    def __init__(self, rules: LarkRules, schema: ToolSchema, format: CallFormat) -> None:
        self._rules, self._schema, self._syntax = rules, schema, format.syntax
        self._python = format.syntax.kind in ("python", "tags")
        self._gemma = format.syntax.kind == "gemma"
        self._space = "" if format.exact else SPACE
        self._after_mark = " " if format.exact else SPACE
        self._comma = rules.regex(f"{self._space},{self._after_mark}")
        # Holding the schemas keeps their ids from being used again.
        self._known: dict[object, tuple[str | None, object]] = {}

    def of(self, schemas: Sequence[Any], types: frozenset[str] = TYPES) -> str | None:
        """A value of one of these types that fits all of the schemas."""
        alternatives = self._schema.alternatives(schemas)
        key = types, tuple(tuple(id(part) for part in each.parts if part) for each in alternatives)
        if key not in self._known:
            name = self._rules.new_name()
            self._known[key] = name, alternatives
            bodies = [b for each in alternatives for b in self._bodies(each, types) if b]
            # A rule that has already been used must exist, if only to match nothing.
            body = either(bodies) or self._rules.terminal("/a/ & /b/")
            self._rules.lines.append(f"{name}: {body}")
            self._known[key] = name if bodies else None, alternatives
        return self._known[key][0]

    @property
    def delimiter(self) -> str:
        token = self._syntax.delimiter_token
        if token >= 0:
            return f"<[{token}]>"
        return self._rules.terminal(literal(self._syntax.delimiter))

    def raw_string(self, parts: AllOf) -> str:
        """Text without escapes, and the delimiter that ends it."""
        text = " & ".join(self._limits(parts)) or ANY_TEXT
        if self._syntax.delimiter_token >= 0:
            return f"{self._rules.terminal(text)} {self.delimiter}"
        end = self._syntax.delimiter
        return self._rules.terminal(f"({text} & {terminals.before(end)}) {literal(end)}")

    def raw_constant(self, text: str) -> str | None:
        delimiter = self._syntax.delimiter
        if self._syntax.delimiter_token >= 0:
            return f"{self._rules.terminal(literal(text)) if text else ''} {self.delimiter}"
        ends_there = (text + delimiter).index(delimiter) == len(text)
        return self._rules.terminal(literal(text + delimiter)) if ends_there else None

    def members(self, parts: AllOf, any_key: str, member: Member, comma: str) -> str | None:
        """An object's members in any order: each required key once, and any other at most once."""
        rules, required = self._rules, parts.required
        names = [*required, *(key for each in parts.each("properties") for key in each)]
        declared: dict[str, str] = {}
        for name in dict.fromkeys(names):
            allowed = all(self._schema.fits(name, [each]) for each in parts.each("propertyNames"))
            if allowed and (body := member(name, literal(name), parts.of_key(name))):
                declared[name] = rules.rule(body)
            elif name in required:
                return None
        others = list(self._other_members(parts, any_key, member, names))
        least, most = parts.counts("Properties")
        if others and not declared and least <= 1 and most != 0:
            one = rules.rule(either(others))
            more = f"({comma} {one}){{0,{most - 1}}}" if most else f"({comma} {one})*"
            return f"({one} {more if most != 1 else ''}){'' if least else '?'}"
        if least > len(required) or (most is not None and (others or most < len(declared))):
            self._schema.unenforced("minProperties or maxProperties beside these keys")
        if len(declared) > _BITS:
            self._schema.unenforced(f"over {_BITS} keys in one object")
        bodies = list(declared.values())
        first, later = rules.new_name(), rules.new_name()
        done = f" %if is_ones([0:{min(len(required), _BITS)}])" if required else ""
        for name, before in (first, ""), (later, comma):
            choices = [f'""{done}']
            for bit, body in enumerate(bodies[:_BITS]):
                choices.append(f"{before} {body} {later}::set_bit({bit}) %if bit_clear({bit})")
            choices += [f"{before} {body} {later}::_" for body in (*bodies[_BITS:], *others)]
            if len(choices) == 1:
                return '""'
            rules.lines.append(f"{name}::_ : {either(choices)}")
        return f"{first}::0x0"

    def _other_members(
        self, parts: AllOf, any_key: str, member: Member, declared: Sequence[str]
    ) -> Iterator[str]:
        """Members with undeclared keys. A key that matches two patterns is left out."""
        patterns = {
            each: terminals.containing(each)
            for group in parts.each("patternProperties")
            for each in group
        }
        if not all(self._compiles(f"the pattern {p!r:.80}", t) for p, t in patterns.items()):
            patterns, parts = {}, AllOf([])
        limits = [any_key, *(f"~{literal(name)}" for name in dict.fromkeys(declared))]
        if named := parts.each("propertyNames"):
            if not (keys := list(self._keys(named, declared))):
                return
            limits.append(f"({' | '.join(keys)})")
        for own in None, *patterns:
            matches = [each if pattern == own else f"~{each}" for pattern, each in patterns.items()]
            body = member(None, f"({' & '.join(limits + matches)})", parts.of_other_keys(own))
            if body:
                yield self._rules.rule(body)

    def _keys(self, schemas: Sequence[Any], declared: Sequence[str]) -> Iterator[str]:
        for parts in self._schema.alternatives(schemas):
            if (listed := self._schema.values(parts)) is not None:
                yield from (literal(k) for k in listed if isinstance(k, str) and k not in declared)
            elif "string" in parts.types:
                yield f"({' & '.join(self._limits(parts)) or ANY_TEXT})"

    def _bodies(self, parts: AllOf, types: frozenset[str]) -> Iterator[str | None]:
        if (listed := self._schema.values(parts)) is not None:
            yield from (self._constant(value) for value in listed if type_of(value) in types)
            return
        types &= parts.types
        if "object" in types:
            yield self._object(parts)
        if "array" in types:
            yield self._array(parts)
        if "string" in types:
            yield self._string(parts)
        if types & {"number", "integer"}:
            yield self._number(parts, "number" if "number" in types else "integer")
        yield from (self._constant(word) for word in (True, False, None) if type_of(word) in types)

    def _constant(self, value: Any) -> str | None:
        if isinstance(value, dict):
            own = {key: {"const": each} for key, each in value.items()}
            closed = {"properties": own, "required": list(own), "additionalProperties": False}
            return self._object(AllOf([closed]))
        if isinstance(value, list):
            items = [{"const": each} for each in value]
            return self._array(
                AllOf([{"prefixItems": items, "items": False, "minItems": len(items)}])
            )
        if isinstance(value, str) and self._gemma:
            rest = self.raw_constant(value)
            return rest and f"{self.delimiter} {rest}"
        return self._rules.terminal(self._spellings(value))

    def _spellings(self, value: Any) -> str:
        spellings = [json.dumps(value, ensure_ascii=False), json.dumps(value)]
        if isinstance(value, float) and value.is_integer():
            spellings.append(str(int(value)))
        if self._python and isinstance(value, str):
            spellings.append("'" + spellings[0][1:-1].replace("'", "\\'") + "'")
        elif self._python:
            spellings.append(_PYTHON_WORDS.get(spellings[0], spellings[0]))
        return f"({' | '.join(map(literal, dict.fromkeys(spellings)))})"

    def _object(self, parts: AllOf) -> str | None:
        any_key = f"/{_BARE_KEY}/" if self._gemma else _JSON_KEY
        members = self.members(parts, any_key, self._member, self._comma)
        return members and self._bracketed("{", members, "}")

    def _member(self, name: str | None, keys: str, schemas: Sequence[Any]) -> str | None:
        if not (value := self.of(schemas)):
            return None
        terminal, colon = self._rules.terminal, f"/{self._space}:{self._after_mark}/"
        if not self._gemma:
            quoted = f'"\\"" {keys} "\\""'
            if self._python:
                quoted = f"""({quoted} | "'" ({keys} & /[^']*/) "'")"""
            key = quoted if name is None else self._spellings(name)
            return f"{terminal(f'{key} {colon}')} {value}"
        # Gemma 4 quotes a key that is no identifier, in any of three ways.
        if name is None:
            is_token = self._syntax.delimiter_token >= 0
            delimited = f"{terminal(keys)} {self.delimiter}" if is_token else None
            choices = [terminal(f"{keys} {colon}")]
        else:
            delimited = self.raw_constant(name)
            bare = [literal(name)] if re.fullmatch(_BARE_KEY, name) else []
            single = [] if set(name) & set("'\\") else [literal(f"'{name}'")]
            choices = [terminal(f"({' | '.join([*bare, self._spellings(name), *single])}) {colon}")]
        choices += [f"{self.delimiter} {delimited} {terminal(colon)}"] if delimited else []
        return f"{self._rules.rule(either(choices))} {value}"

    def _array(self, parts: AllOf) -> str | None:
        least, most = parts.counts("Items")
        items = []
        # The last of these stands for all that follow it.
        for index in range(max(parts.prefix_length, 1) + 1):
            if index == most or not (item := self.of(parts.of_item(index))):
                most = index
                break
            items.append(f"{self._comma if index else ''} {item}")
        if most is not None and most < least:
            return None
        body = ""
        if most is None or most > len(items):
            last, count = items.pop(), len(items)
            body = f"({last}){{{max(least - count, 0)},{'' if most is None else most - count}}}"
        for index, item in reversed(list(enumerate(items))):
            body = f"({item} {body}){'?' if index >= least else ''}"
        return self._bracketed("[", body, "]")

    def _bracketed(self, opening: str, body: str, closing: str) -> str:
        regex, space = self._rules.regex, self._space
        return f"{regex(escaped(opening) + space)} {body} {regex(space + escaped(closing))}"

    def _string(self, parts: AllOf) -> str:
        if self._gemma:
            return f"{self.delimiter} {self.raw_string(parts)}"
        least, most = parts.counts("Length")
        limits: list[Schema] = [{"minLength": least}] if least else []
        limits += [] if most is None else [{"maxLength": most}]
        limits += [{"format": name} for name in self._schema.formats(parts)]
        limits += [{"pattern": each} for each in parts.each("pattern")]
        plain = _PYTHON_STRING if self._python else _JSON_STRING
        return self._json("string", limits) or self._rules.terminal(plain)

    def _number(self, parts: AllOf, kind: str) -> str | None:
        whole = kind == "integer"
        strict = self._schema.strict
        if not (whole or strict):
            # Bounds would rule out most exponents, and so cut a number such as 2e3 short.
            return self._rules.terminal(terminals.NUMBER)
        steps = [Decimal(str(step)) for step in parts.each("multipleOf") if strict]
        low, high = terminals.bounds(parts, steps[0] if steps else Decimal(1) if whole else None)
        if not (numbers := terminals.numbers(low, high, whole)):
            return None
        too_large = (low and low.value > LARGEST_BOUND) or (high and high.value < -LARGEST_BOUND)
        if steps and too_large:
            self._schema.unenforced("multipleOf among such large numbers")
        multiples: Schema = {"allOf": [{"multipleOf": step} for step in parts.each("multipleOf")]}
        for keyword, bound in ("minimum", low), ("maximum", high):
            if bound:
                multiples[keyword] = min(max(float(bound.value), -LARGEST_BOUND), LARGEST_BOUND)
        return (self._json(kind, [multiples]) if steps else None) or self._rules.terminal(numbers)

    def _json(self, kind: str, limits: list[Schema]) -> str | None:
        """llguidance's own rule for a scalar, with those of the limits that it can enforce."""

        def body(kept: list[Schema]) -> str:
            schema = {"type": kind, "allOf": kept, "x-guidance": _JSON_OPTIONS}
            return f"%json {json.dumps(schema)}"

        kept: list[Schema] = []
        for limit in limits:
            if self._compiles(f"{json.dumps(limit):.120}", body([*kept, limit]), "rule"):
                kept.append(limit)
        return self._rules.rule(body(kept)) if kept else None

    def _limits(self, parts: AllOf) -> list[str]:
        limits = terminals.text_limits(parts, self._schema.formats(parts))
        return [terminal for what, terminal in limits if self._compiles(what, terminal)]

    def _compiles(self, what: str, body: str, name: str = "TERMINAL") -> bool:
        if error := _grammar_error(f"start: {name}\n{name}: {body}"):
            self._schema.unenforced(what)
        return not error


@functools.lru_cache(1000)
def _grammar_error(lark: str) -> str:
    import llguidance

    return llguidance.LLMatcher.validate_grammar(lark)
