"""Expands a tool's schema into alternatives: its `$ref`, `allOf`, `anyOf` and `oneOf` resolved."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from localspec.text.tools import validation
from localspec.text.tools.json_schema import Schema, is_known, known_format

TYPES = frozenset({"object", "array", "string", "integer", "number", "boolean", "null"})
_MOST_ALTERNATIVES = 1000
_PLAIN_FORMATS = {"date", "time", "date-time", "uuid"}


class Unenforceable(Exception):
    """A strict tool's schema asks for something that no grammar here can enforce."""


class AllOf:
    """One alternative: plain schemas that a value must all fit, with their keywords combined."""

    def __init__(self, parts: Sequence[Schema]) -> None:
        self.parts = parts

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def types(self) -> frozenset[str]:
        """The types that all the schemas allow. `number` includes `integer`."""
        types = TYPES
        for declared in self.each("type"):
            names = set(declared) if isinstance(declared, list) else {declared}
            if not names <= TYPES:
                raise ValueError(f"{declared!r:.80} is not a type of JSON Schema")
            types &= names | {"integer"} if "number" in names else names
        return types

    @property
    def required(self) -> list[str]:
        lists = (each for each in self.each("required") if isinstance(each, list))
        return list(dict.fromkeys(itertools.chain(*lists)))

    def counts(self, noun: str) -> tuple[int, int | None]:
        """The bounds of `min` and `max` with this noun, such as `Items`."""
        least = max(map(int, self.each(f"min{noun}")), default=0)
        return least, min(map(int, self.each(f"max{noun}")), default=None)

    def of_key(self, key: str) -> list[Any]:
        """The schemas for the value of this key."""
        schemas = []
        for part in self.parts:
            patterns = part.get("patternProperties", {})
            own = [each for pattern, each in patterns.items() if re.search(pattern, key)]
            own += [part["properties"][key]] if key in part.get("properties", {}) else []
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def of_other_keys(self, pattern: str | None) -> list[Any]:
        """The schemas for undeclared keys that match only this pattern, or none."""
        return [
            part.get("patternProperties", {}).get(pattern, part.get("additionalProperties", True))
            for part in self.parts
        ]

    def of_item(self, index: int) -> list[Any]:
        schemas = []
        for part in self.parts:
            first, rest = _items(part)
            schemas.append(first[index] if index < len(first) else rest)
        return schemas

    @property
    def prefix_length(self) -> int:
        return max((len(_items(part)[0]) for part in self.parts), default=0)


class ToolSchema:
    """The parameter schema of one tool. Its methods raise if the schema is broken."""

    def __init__(self, root: Schema, strict: bool) -> None:
        import referencing.jsonschema

        self.root, self.strict = root, strict
        resource = referencing.jsonschema.DRAFT202012.create_resource(root)
        self._resolver = referencing.Registry[Any]().resolver_with_root(resource)

    @functools.cached_property
    def _validator(self) -> Any:
        return validation.validator(self.root)

    def unenforced(self, what: str) -> None:
        """Refuses a strict tool for something that its grammar cannot enforce."""
        if self.strict:
            raise Unenforceable(f"it is strict, and no grammar can enforce {what}")

    def alternatives(self, schemas: Sequence[Any]) -> list[AllOf]:
        """The alternatives, of which a value must fit one in order to fit all the schemas."""
        found: list[list[Schema]] = [[]]
        for schema in schemas:
            own = self._alternatives(schema)
            if len(found) * len(own) > _MOST_ALTERNATIVES:
                raise ValueError(f"it has over {_MOST_ALTERNATIVES} alternatives in one place")
            found = [[*before, *after] for before in found for after in own]
        return [AllOf(list({id(part): part for part in parts}.values())) for parts in found]

    def values(self, parts: AllOf) -> list[Any] | None:
        """The only values that fit, if they are listed."""
        lists = [*([value] for value in parts.each("const")), *parts.each("enum")]
        if not lists:
            return None
        return [value for value in lists[0] if self.fits(value, parts.parts)]

    def fits(self, value: Any, schemas: Sequence[Any]) -> bool:
        exact = validation.loads(json.dumps([value, {"allOf": list(schemas)}]))
        return bool(self._validator.evolve(schema=exact[1]).is_valid(exact[0]))

    def formats(self, parts: AllOf) -> list[str]:
        """The string formats to enforce. A tool that is not strict may have `ä` in a `uri`."""
        known = filter(None, map(known_format, parts.each("format")))
        return [name for name in known if self.strict or name in _PLAIN_FORMATS]

    def types(self, schemas: Sequence[Any]) -> frozenset[str]:
        return frozenset().union(*map(self._types, self.alternatives(schemas)))

    def _types(self, parts: AllOf) -> frozenset[str]:
        values = self.values(parts)
        types = parts.types if values is None else frozenset(map(type_of, values))
        return types | {"integer"} if "number" in types else types

    def _alternatives(self, schema: Any) -> list[Sequence[Schema]]:
        if isinstance(schema, bool):
            return [[]] if schema else []
        if not isinstance(schema, dict):
            raise ValueError(f"{schema!r:.80} is not a schema")
        for keyword, value in schema.items():
            if not (is_known(keyword) or (keyword == "uniqueItems" and not value)):
                self.unenforced(f"its keyword {keyword!r:.80}")
        found: list[Sequence[Schema]] = [[schema]]
        for choices in self._choices(schema):
            own = [parts for choice in choices for parts in self.alternatives([choice])]
            found = [[*before, *after.parts] for before in found for after in own]
        if self.strict and "oneOf" in schema:
            plain = {key: value for key, value in schema.items() if key != "oneOf"}
            groups = [self.alternatives([plain, choice]) for choice in schema["oneOf"]]
            pairs = (itertools.product(*two) for two in itertools.combinations(groups, 2))
            if not all(self._exclusive(*pair) for pair in itertools.chain(*pairs)):
                self.unenforced("a oneOf whose choices may overlap, unlike an anyOf")
        return found

    def _choices(self, schema: Schema) -> Iterator[Sequence[Any]]:
        """Lists of schemas. One of each list must hold."""
        import referencing.exceptions

        if "$ref" in schema:
            try:
                yield [self._resolver.lookup(schema["$ref"]).contents]
            except referencing.exceptions.Unresolvable:
                raise ValueError(f"its reference {schema['$ref']!r:.80} leads nowhere") from None
        yield from ([each] for each in schema.get("allOf", ()))
        yield from (schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema)

    def _exclusive(self, first: AllOf, second: AllOf) -> bool:
        """Whether no value can fit both, judging by types, listed values and required keys."""
        for one, other in (first, second), (second, first):
            if (values := self.values(one)) is not None:
                return not any(self.fits(value, other.parts) for value in values)
        if (shared := first.types & second.types) != {"object"}:
            return not shared
        for key in {*first.required, *second.required}:
            sides = (self.alternatives(parts.of_key(key)) for parts in (first, second))
            pairs = list(itertools.product(*sides))
            if all(
                "object" not in a.types & b.types or a.each("const") or a.each("enum")
                for a, b in pairs
            ) and all(self._exclusive(*pair) for pair in pairs):
                return True
        return False


def type_of(value: Any) -> str:
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}
    return "null" if value is None else names.get(type(value), "number")


def _items(schema: Schema) -> tuple[Sequence[Any], Any]:
    """The schemas of the first items, and of the rest. Older drafts list the first in `items`."""
    if isinstance(items := schema.get("items", True), list):
        return items, schema.get("additionalItems", True)
    return schema.get("prefixItems", ()), items
