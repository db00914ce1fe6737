"""Validates a request's tools, makes schemas from Python functions, and calls those functions."""

import copy
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from localspec.errors import OptionError
from localspec.options import RequestOptions, Tool
from localspec.text.tools.call_format import NAME_CHARACTERS
from localspec.text.tools.json_schema import (
    LOWER_BOUNDS,
    UPPER_BOUNDS,
    Schema,
    close_objects,
    subschemas,
)

_NAME = re.compile(f"[{NAME_CHARACTERS}]{{1,128}}")


@dataclass(frozen=True)
class ToolSet:
    """A request's tools in OpenAI's shape. The model sees `schemas`, and may call `allowed`."""

    schemas: tuple[dict[str, Any], ...] = ()
    allowed: tuple[dict[str, Any], ...] = ()
    forced: bool = False
    parallel: bool = False


def tool_set_of(options: RequestOptions) -> ToolSet:
    schemas = tuple(map(schema_of, options["tools"] or ()))
    named = {schema["function"]["name"]: schema for schema in schemas}
    if len(named) < len(schemas):
        raise OptionError("Two tools have the same name. Rename one.")
    match choice := options["tool_choice"]:
        case "none":
            return ToolSet()
        case "auto" | "required":
            if choice == "required" and not schemas:
                raise OptionError("tool_choice is required, but there are no tools. Give some.")
            return ToolSet(schemas, schemas, choice == "required", options["parallel_tool_calls"])
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)} if name in named:
            return ToolSet(schemas, (named[name],), forced=True)
    wanted = ", ".join(["auto", "none", "required", *named])
    raise OptionError(f"tool_choice must be one of {wanted:.300}, not {choice!r:.80}.")


def schema_variants(tools: Sequence[dict[str, Any]]) -> Iterator[Sequence[dict[str, Any]]]:
    """The tools as given, and then equivalent ways to write them.

    Some templates fail on a list of types, on an array without `items`, or where there is no type.
    """
    yield tools
    for named in False, True:
        respelled = copy.deepcopy(tools)
        roots = [each["function"]["parameters"] for each in respelled]
        for part, _ in subschemas({"allOf": roots}):
            types = part.get("type")
            if types == "array":
                part.setdefault("items", {})
            elif named and not isinstance(types, str):
                part["type"] = " | ".join(map(str, types)) if isinstance(types, list) else "any"
            elif isinstance(types, list):
                part.setdefault("anyOf", [{"type": each} for each in part.pop("type")])
        yield respelled


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", ""))


def call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> object:
    """Calls the function. Bad arguments give an error text for the model; its exceptions pass."""
    import pydantic

    @functools.wraps(function, updated=())  # A Pydantic class's own members would stand for it.
    def later(*given: Any, **named: Any) -> Callable[[], object]:
        return functools.partial(function, *given, **named)

    try:
        ready: Callable[[], object] = _adapter(later).validate_python(arguments)
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return f"Error in the arguments. {'. '.join(faults)}."
    return ready()


def text(result: object) -> str:
    """A tool's result as the model reads it."""
    from pydantic_core import to_json

    return result if isinstance(result, str) else to_json(result, fallback=str).decode()


def schema_of(tool: Tool) -> dict[str, Any]:
    """The tool in OpenAI's shape, which this gives back unchanged."""
    given = tool.get("function", tool) if isinstance(tool, Mapping) else _describe(tool)
    if not isinstance(given, Mapping) or not isinstance(name := given.get("name"), str):
        raise OptionError(f"A tool needs a function with a name, which {tool!r:.80} lacks.")
    if not _NAME.fullmatch(name):
        raise OptionError(
            f"A tool's name has up to 128 letters, digits and _.:/-, unlike {name!r:.80}."
        )
    description, parameters = given.get("description") or "", given.get("parameters") or {}
    if not isinstance(description, str) or not isinstance(parameters, Mapping):
        raise OptionError(f"The tool {name} needs a string to describe it, and a parameter schema.")
    if not isinstance(strict := given.get("strict"), bool | None):
        raise OptionError(f"strict must be true or false for the tool {name}, not {strict!r:.60}.")
    try:
        parameters = json.loads(json.dumps(parameters, default=dict, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"The parameters of the tool {name} are not JSON: {error}.") from error
    for part, _ in subschemas(parameters):
        _normalize(part)
    if not parameters:
        parameters = {"type": "object", "properties": {}}
    if parameters.setdefault("type", "object") != "object":
        raise OptionError(f'The parameters of the tool {name} must have the type "object".')
    if not all(isinstance(parameters.get(key, {}), dict) for key in ("properties", "$defs")):
        raise OptionError(f"The properties and $defs of the tool {name} must be objects.")
    if parameters.keys() == {"type"}:  # Templates expect the properties.
        parameters |= {"properties": {}, "additionalProperties": True}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def _normalize(schema: Schema) -> None:
    """Corrects clients' usual departures from JSON Schema, and replaces `true`, for templates."""
    for keyword in [key for key, value in schema.items() if value is None]:
        if keyword not in ("const", "default"):
            del schema[keyword]
    if isinstance(declared := schema.get("type"), str):  # Ollama's client joins a union by commas.
        names = [name.strip().lower() for name in declared.split(",") if name.strip()]
        schema["type"] = names[0] if len(names) == 1 else names
        if not names:
            del schema["type"]
    for bound, exclusive in LOWER_BOUNDS, UPPER_BOUNDS:  # OpenAPI 3.0 has these as switches.
        switch = isinstance(schema.get(exclusive), bool) and schema.pop(exclusive)
        if switch and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(named := schema.get("properties"), dict):
        schema["properties"] = {name: {} if s is True else s for name, s in named.items()}
    if schema.get("items") is True:
        schema["items"] = {}


def _describe(function: Callable[..., Any]) -> dict[str, Any]:
    import pydantic
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: object) -> bool:
            return False

    try:
        parameters = close_objects(_adapter(function).json_schema(schema_generator=Untitled))
    except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise OptionError(
            f"{function!r:.60} cannot be a tool: {reason:.200} Give it plainer types, or a schema."
        ) from error
    description = inspect.getdoc(function)
    return {"name": name_of(function), "description": description, "parameters": parameters}


def _adapter(function: Any) -> Any:
    import pydantic  # Importing it at the top would slow the start of every command.

    return pydantic.TypeAdapter(function)
