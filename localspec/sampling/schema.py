"""Prepares a JSON schema for llguidance, refusing what it would silently ignore."""

import json
from typing import Any

from localspec.backend.grammar.definition import Grammar
from localspec.backend.grammar.matcher import GrammarMatcher, compile_seconds, process
from localspec.backend.model.tokenizer import Tokenizer
from localspec.backend.sandbox import SandboxError
from localspec.errors import GrammarError
from localspec.text.tools import tool_grammar
from localspec.text.tools.json_schema import (
    ANNOTATIONS,
    LARGEST_BOUND,
    LOWER_BOUNDS,
    UPPER_BOUNDS,
    Schema,
    invalid_schema,
    is_known,
    known_format,
    subschemas,
    wide_bounds,
)

# In looking for the pattern to blame, only so many are tried.
_MOST_PATTERNS = 200
# A larger bound would move past an integer.
_LARGEST_MOVED = 10**14 // 2


def matcher(grammar: Grammar, tokenizer: Tokenizer) -> GrammarMatcher:
    patterns: dict[str, str] = {}
    try:
        schema = json.loads(grammar.text)
        for part, where in subschemas(schema):
            _name_properties(part, where)
            _drop_unenforceable_annotations(part)
            _tighten_whole_bounds(part)
            for keyword in part:
                if not is_known(keyword):
                    raise _unenforceable(keyword, where)
            for pattern in [part.get("pattern"), *(part.get("patternProperties") or ())]:
                if isinstance(pattern, str):
                    patterns.setdefault(pattern, where)
        text = json.dumps(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid_schema(error) from error
    if any(_has_large_integer(part) for part, _ in subschemas(schema)):
        try:
            lark = process.call(compile_seconds(text), tool_grammar.write_value, text)
        except SandboxError as failure:
            raise invalid_schema(failure) from None
        return GrammarMatcher(Grammar(lark, "calls"), tokenizer)
    try:
        return GrammarMatcher(Grammar(text, "schema"), tokenizer)
    except GrammarError as error:
        if "coerce_one_of" in str(error):
            raise GrammarError(
                "The JSON schema has a oneOf whose choices may overlap. Use anyOf."
            ) from None
        if "regex" in str(error):
            _blame(patterns, tokenizer)
        raise


def _has_large_integer(schema: Schema) -> bool:
    """llguidance would round it. The grammars of tools keep it."""
    values = [schema.get(keyword) for keyword in ("const", *LOWER_BOUNDS, *UPPER_BOUNDS)]
    values += schema["enum"] if isinstance(schema.get("enum"), list) else []
    return any(isinstance(value, int) and abs(value) > LARGEST_BOUND for value in values)


def _drop_unenforceable_annotations(schema: Schema) -> None:
    """Generators write formats of their own, and the limits of machine numbers as bounds."""
    if isinstance(schema.get("format"), str) and (known := known_format(schema.pop("format"))):
        schema["format"] = known
    for keyword in wide_bounds(schema):
        del schema[keyword]


def _tighten_whole_bounds(schema: Schema) -> None:
    """llguidance lets a whole exclusive bound pass if the other bound has the same whole part.

    That one may come from an `allOf`, so each moves inwards, just too far to be rounded back.
    """
    for keyword, sign in ("exclusiveMinimum", 1), ("exclusiveMaximum", -1):
        bound: Any = schema.get(keyword)
        if type(bound) in (int, float) and bound % 1 == 0 and 0 <= sign * bound < _LARGEST_MOVED:
            schema[keyword] = bound * (1 + 1e-14) or sign * 1e-40


def _name_properties(schema: Schema, where: str) -> None:
    """Says `propertyNames` in other keywords, if it is a list or a pattern, or limits nothing."""
    names = schema.pop("propertyNames", True)
    if isinstance(names, dict):
        names = {k: v for k, v in names.items() if k not in ANNOTATIONS}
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
            GrammarMatcher(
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
