"""Validates a finished call against its whole schema, since a grammar may enforce only a part."""

import decimal
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from localspec.backend.grammar import matcher
from localspec.backend.sandbox import SandboxError

# Enough to divide any two doubles exactly.
DIGITS = 2000


def fault(name: str, arguments: str, schemas: Mapping[str, str]) -> str:
    """Why the call is not valid, as a clause. Empty if it is.

    `schemas` has the JSON of each tool's parameters.
    """
    if name not in schemas:
        return "there is no such tool"
    try:
        json.loads(
            arguments, object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite
        )
    except (ValueError, RecursionError) as error:
        return f"its arguments are not valid JSON ({error!s:.200})"
    try:
        return _first_error(arguments, schemas[name], None)
    except SandboxError as failure:
        return f"its schema cannot be checked ({failure.reason:.200})"


def fits(key: str, value: str, schema: str) -> bool:
    """Whether the schema allows the JSON `value` for this parameter."""
    try:
        return not _first_error(f"{{{json.dumps(key)}: {value}}}", schema, key)
    except SandboxError:
        return False


def validator(schema: Any) -> Any:
    """A jsonschema validator for any draft. Its empty registry keeps it from fetching a `$ref`."""
    import jsonschema  # type: ignore[import-untyped]
    import referencing

    latest = jsonschema.Draft202012Validator

    def items(checker: Any, value: Any, instance: Any, parent: Any) -> Iterator[Any]:
        """Older drafts list the schemas of the first items here."""
        draft = jsonschema.Draft7Validator if isinstance(value, list) else latest
        yield from draft.VALIDATORS["items"](checker, value, instance, parent)

    def additional_items(checker: Any, value: Any, instance: Any, parent: Any) -> Iterator[Any]:
        if isinstance(parent.get("items"), list):
            check = jsonschema.Draft7Validator.VALIDATORS["additionalItems"]
            yield from check(checker, value, instance, parent)

    def pattern(checker: Any, value: Any, instance: Any, parent: Any) -> Iterator[Any]:
        if isinstance(instance, str) and not _found(value, instance):
            yield jsonschema.ValidationError(f"{instance!r:.100} does not match {value!r}")

    own = {"items": items, "additionalItems": additional_items, "pattern": pattern}
    root = {key: value for key, value in loads(json.dumps(schema)).items() if key != "$schema"}
    return jsonschema.validators.extend(latest, own)(root, registry=referencing.Registry())


def loads(text: str) -> Any:
    """Keeps fractions exact, so that 19.99 is a multiple of 0.01."""
    return json.loads(text, parse_float=_Fraction)


class _Fraction(decimal.Decimal):
    """A `Decimal` that error messages show as a plain number."""

    __repr__ = decimal.Decimal.__str__


def _first_error(arguments: str, schema: str, key: str | None) -> str:
    """A schema's patterns and references can take any time, so a child process runs them."""
    return matcher.process.call(matcher.COMPILE_SECONDS, _validate, arguments, schema, key)


def _validate(arguments: str, schema: str, key: str | None) -> str:
    with decimal.localcontext(prec=DIGITS):
        for error in validator(json.loads(schema)).iter_errors(loads(arguments)):
            if key is None or list(error.absolute_path)[:1] == [key]:
                return f"at {error.json_path:.200}, {error.message:.300}"
    return ""


def _found(pattern: str, text: str) -> bool:
    """Searches with `re`, or with Pydantic's engine if the pattern has Unicode classes."""
    if not re.search(r"\\[pP]\{", pattern):
        return bool(re.search(pattern, text))
    from pydantic_core import SchemaValidator, core_schema

    return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(text)


def _unique(members: list[tuple[str, Any]]) -> None:
    if len(dict(members)) < len(members):
        raise ValueError("a key comes twice")


def _finite(text: str) -> None:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text} is not a finite number")
