"""Prepares a JSON schema for llguidance, refusing what it would silently ignore."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from localspec.backend.grammars import Grammar
from localspec.backend.matcher import Matcher
from localspec.backend.tokenizer import Tokenizer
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
_KNOWN = _ONE_SCHEMA | _MANY_SCHEMAS | _NAMED_SCHEMAS | _ENFORCED | _ANNOTATIONS
# In looking for the pattern to blame, only so many are tried.
_MOST_PATTERNS = 200

Schema = dict[str, Any]


def as_json(schema: Mapping[str, Any] | type) -> str:
    """A Pydantic model drops other keys, though its schema allows them. So it gets none."""
    export = getattr(schema, "model_json_schema", None)
    try:
        plain = export() if export else schema
        for part, _ in _parts(plain) if export else ():
            if "properties" in part:
                part.setdefault("additionalProperties", False)
        return json.dumps(plain, default=dict, allow_nan=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _invalid(error) from error


def matcher(grammar: Grammar, tokenizer: Tokenizer) -> Matcher:
    patterns: dict[str, str] = {}
    try:
        schema = json.loads(grammar.text)
        for part, where in _parts(schema):
            _name_properties(part, where)
            for keyword in part:
                if keyword not in _KNOWN and not keyword.startswith("x-"):
                    raise _unenforceable(keyword, where)
            for pattern in [part.get("pattern"), *(part.get("patternProperties") or ())]:
                if isinstance(pattern, str):
                    patterns.setdefault(pattern, where)
        text = json.dumps(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise _invalid(error) from error
    try:
        return Matcher(Grammar(text, "schema"), tokenizer)
    except GrammarError as error:
        if "coerce_one_of" in str(error):
            raise GrammarError(
                "The JSON schema has a oneOf whose choices may overlap. Use anyOf."
            ) from None
        if "regex" in str(error):
            _blame(patterns, tokenizer)
        raise


def _parts(schema: object) -> Iterator[tuple[Schema, str]]:
    """Each schema inside this one, with its place. What is changed in one is then followed."""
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


def _name_properties(schema: Schema, where: str) -> None:
    """Says `propertyNames` in other keywords, if it is a list or a pattern, or limits nothing."""
    names = schema.pop("propertyNames", True)
    if isinstance(names, dict):
        names = {k: v for k, v in names.items() if k not in _ANNOTATIONS}
        if names.get("type") == "string":
            del names["type"]
    if names is True or names == {}:
        return
    values, alone = (
        schema.get("additionalProperties", True),
        isinstance(names, dict) and len(names) == 1,
    )
    if not alone or schema.keys() & {"properties", "patternProperties"}:
        raise _unenforceable("propertyNames", where)
    match names:
        case {"const": str(key)}:
            schema["properties"] = {key: values}
        case {"enum": list(keys)}:
            schema["properties"] = {key: values for key in keys if isinstance(key, str)}
        case {"pattern": str(pattern)}:
            schema["patternProperties"] = {pattern: values}
        case _:
            raise _unenforceable("propertyNames", where)
    schema["additionalProperties"] = False


def _blame(patterns: dict[str, str], tokenizer: Tokenizer) -> None:
    """llguidance does not say where a pattern stands."""
    for pattern, where in list(patterns.items())[:_MOST_PATTERNS]:
        try:
            Matcher(
                Grammar(json.dumps({"type": "string", "pattern": pattern}), "schema"), tokenizer
            )
        except GrammarError as error:
            reason = str(error).partition("enforced: ")[2].rpartition("error: ")[2]
            raise GrammarError(
                f"The JSON schema's pattern {pattern!r:.80} at {where} cannot be enforced: {reason}"
            ) from None


def _unenforceable(keyword: str, where: str) -> GrammarError:
    return GrammarError(
        f"The JSON schema's keyword {keyword!r:.80} at {where[-300:]} cannot be enforced. "
        "Remove or correct it."
    )


def _invalid(error: Exception) -> GrammarError:
    return GrammarError(f"The JSON schema is not valid: {error!s:.300}. Correct it.")
