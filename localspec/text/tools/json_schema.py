"""Lists the JSON Schema keywords that a grammar knows, and walks the subschemas of a schema."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from localspec.errors import GrammarError

Schema = dict[str, Any]

ANNOTATIONS = {
    "$anchor", "$comment", "$id", "$schema", "contentEncoding", "contentMediaType",
    "contentSchema", "default", "deprecated", "description", "discriminator", "examples",
    "readOnly", "title", "writeOnly",
}  # fmt: skip
LOWER_BOUNDS, UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
# llguidance holds a bound as a double, which has every integer only up to here.
LARGEST_BOUND = 2**53

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_MANY_SCHEMAS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_ASSERTIONS = {
    "$ref", "const", "enum", "format", "maxItems", "maxLength", "maxProperties", "minItems",
    "minLength", "minProperties", "multipleOf", "pattern", "propertyNames", "required", "type",
    *LOWER_BOUNDS, *UPPER_BOUNDS,
}  # fmt: skip
_KNOWN = _ONE_SCHEMA | _MANY_SCHEMAS | _NAMED_SCHEMAS | _ASSERTIONS | ANNOTATIONS
_FORMATS = {
    "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid",
}  # fmt: skip


def as_json(schema: Mapping[str, Any] | type) -> str:
    """A Pydantic model drops other keys, though its schema allows them. So it gets none."""
    export = getattr(schema, "model_json_schema", None)
    try:
        plain = close_objects(export()) if export else schema
        return json.dumps(plain, default=dict, allow_nan=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise invalid_schema(error) from error


def invalid_schema(error: Exception) -> GrammarError:
    return GrammarError(f"The JSON schema is not valid: {error!s:.300}. Correct it.")


def is_known(keyword: str) -> bool:
    """Whether a grammar can enforce the keyword, or it asks for nothing."""
    return keyword in _KNOWN or keyword.startswith("x-")


def known_format(name: object) -> str | None:
    """The format that llguidance has for this one. Any other is an annotation."""
    name = re.sub(r"^uuid\d$", "uuid", str(name))
    return name if name in _FORMATS else None


def wide_bounds(schema: Schema) -> list[str]:
    """The keywords of bounds that allow more than llguidance can count to."""
    signs = dict.fromkeys(LOWER_BOUNDS, -1) | dict.fromkeys(UPPER_BOUNDS, 1)
    numbers = (key for key in signs if isinstance(schema.get(key), int | float))
    return [key for key in numbers if signs[key] * schema[key] > LARGEST_BOUND]


def close_objects(schema: Schema) -> Schema:
    """Forbids undeclared keys, which a Pydantic model would drop though its schema allows them."""
    for part, _ in subschemas(schema):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def subschemas(schema: object) -> Iterator[tuple[Schema, str]]:
    """Each schema inside this one, with its JSON pointer. The caller may change each in place."""
    pending = [(schema, "#")]
    while pending:
        part, where = pending.pop()
        if not isinstance(part, dict):
            continue
        yield part, where
        for keyword, value in part.items():
            if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                pending += [(each, f"{where}/{keyword}/{n:.80}") for n, each in value.items()]
            elif keyword in _ONE_SCHEMA or keyword in _MANY_SCHEMAS:
                inner = value if isinstance(value, list) else [value]
                pending += [(each, f"{where}/{keyword}") for each in inner]
