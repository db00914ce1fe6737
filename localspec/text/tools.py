"""The tools that a request offers: checked schemas, made from functions where need be."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from localspec.errors import OptionError
from localspec.options import RequestOptions, Tool

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")


@dataclass(frozen=True)
class Offer:
    """`schemas` are described to the model, and it may call `allowed`. Both have OpenAI's shape."""

    schemas: tuple[dict[str, Any], ...] = ()
    allowed: tuple[dict[str, Any], ...] = ()
    forced: bool = False
    parallel: bool = False


def offer_of(options: RequestOptions) -> Offer:
    schemas = tuple(map(_schema, options["tools"] or ()))
    named = {schema["function"]["name"]: schema for schema in schemas}
    if len(named) < len(schemas):
        raise OptionError("Two tools have the same name. Rename one.")
    match choice := options["tool_choice"]:
        case "none":
            return Offer()
        case "auto" | "required":
            if choice == "required" and not schemas:
                raise OptionError("tool_choice is required, but there are no tools. Give some.")
            return Offer(schemas, schemas, choice == "required", options["parallel_tool_calls"])
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)} if name in named:
            return Offer(schemas, (named[name],), forced=True)
    wanted = ", ".join(["auto", "none", "required", *named])
    raise OptionError(f"tool_choice must be one of {wanted:.300}, not {choice!r:.80}.")


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", ""))


def call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> object:
    """Arguments that do not fit are the model's to correct. What the function raises is not."""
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


def _schema(tool: Tool) -> dict[str, Any]:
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
    try:
        text = json.dumps(parameters, default=dict, allow_nan=False)
        # llama.cpp follows no reference to the root, and takes no `true` for a schema.
        moved = text.replace('"$ref": "#"', '"$ref": "#/$defs/Parameters"')
        parameters = json.loads(moved, object_hook=_without_true)
        if moved != text:
            root = {key: value for key, value in parameters.items() if key != "$defs"}
            parameters["$defs"] = parameters.get("$defs", {}) | {"Parameters": root}
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"The parameters of the tool {name} are not JSON: {error}.") from error
    if parameters.setdefault("type", "object") != "object":
        raise OptionError(f'The parameters of the tool {name} must have the type "object".')
    if not all(isinstance(parameters.get(key, {}), dict) for key in ("properties", "$defs")):
        raise OptionError(f"The properties and $defs of the tool {name} must be objects.")
    if parameters.keys() == {"type"}:
        parameters["properties"] = {}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _without_true(schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(named := schema.get("properties"), dict):
        schema["properties"] = {name: {} if s is True else s for name, s in named.items()}
    return schema | {"items": {}} if schema.get("items") is True else schema


def _describe(function: Callable[..., Any]) -> dict[str, Any]:
    import pydantic
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: object) -> bool:
            return False

    try:
        parameters = _adapter(function).json_schema(schema_generator=Untitled)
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
