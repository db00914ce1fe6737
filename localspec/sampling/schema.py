"""Compiles a JSON schema for llguidance, refusing what it would silently ignore."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from localspec.errors import GrammarError

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_MANY_SCHEMAS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_ENFORCED = {
    "$ref", "const", "enum", "exclusiveMaximum", "exclusiveMinimum", "format", "maxItems",
    "maxLength", "maxProperties", "maximum", "minItems", "minLength", "minProperties", "minimum",
    "multipleOf", "pattern", "required", "type",
}  # fmt: skip
_ANNOTATIONS = {
    "$anchor", "$comment", "$id", "$schema", "default", "deprecated", "description",
    "discriminator", "examples", "readOnly", "title", "writeOnly",
}  # fmt: skip
# Bounded, because a model that may write white space for ever sometimes does.
_WHITE_SPACE = r"( |\n[ \t]{0,20})"


def compile_schema(schema: Mapping[str, Any] | type) -> str:
    export = getattr(schema, "model_json_schema", None)
    try:
        plain = json.loads(json.dumps(export() if export else schema, default=dict))
        _check(plain, "#")
        return LLMatcher.grammar_from_json_schema(
            plain, overrides={"whitespace_pattern": _WHITE_SPACE, "lenient": False}
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"The JSON schema is not valid: {error}. Correct it.") from error


def _check(schema: object, where: str) -> None:
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            for name, part in value.items():
                _check(part, f"{where}/{keyword}/{name}")
        elif keyword in _ONE_SCHEMA | _MANY_SCHEMAS:
            for part in value if isinstance(value, list) else [value]:
                _check(part, f"{where}/{keyword}")
        elif keyword not in _ENFORCED | _ANNOTATIONS and not keyword.startswith("x-"):
            raise GrammarError(
                f"The JSON schema's keyword {keyword!r} at {where} cannot be enforced. "
                "Remove or correct it."
            )
