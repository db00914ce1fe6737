"""The messages between a connected model and the server.

A message is JSON after its length: a list of a call's number, a word and a value. The client's word
is a method of the server's `Session`, and the server's is `value`, `error` or `progress`. A JSON
object stands for a value of one of the types that are listed here, and no other can be made.
"""

import base64
import dataclasses
import functools
import json
import os
import struct
import typing
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import localspec
from localspec import errors, events
from localspec.api.embeddings import Embeddings, Scores
from localspec.api.model import ModelSummary
from localspec.errors import OptionError
from localspec.options import LoadOptions, RequestOptions, load_options
from localspec.text.input.messages import Message
from localspec_registry import errors as registry_errors
from localspec_registry.errors import LocalspecError
from localspec_registry.progress import Progress

LENGTH = struct.Struct("<Q")
# Raise it when a message changes in a way that `version` cannot see.
_PROTOCOL = 1
_AUTOMATIC_IF_NONE = ("threads", "flash_attention", "projector")


@dataclass(frozen=True)
class ModelFacts:
    """The members of a server's model. One that cannot generate has no summary and no curve."""

    name: str
    drafts: list[str]
    context: int
    device: str
    capabilities: frozenset[str]
    cost_curve: list[float] | None
    summary: ModelSummary | None


_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *typing.get_args(events.Event),
        *(events.Logprob, events.Stats, events.ToolCall),
        *(Message, ModelFacts, ModelSummary, Progress),
    )
}
_COUNTED: dict[str, Any] = {kind.__name__: kind for kind in (Embeddings, Scores)}
_ERRORS = {
    name: kind
    for name, kind in (vars(errors) | vars(registry_errors)).items()
    if isinstance(kind, type) and issubclass(kind, LocalspecError)
}


@functools.cache
def version() -> str:
    """Both ends must have the same. Checkouts between releases differ in its second part."""
    fields = [[field.name for field in dataclasses.fields(kind)] for kind in _RECORDS.values()]
    options = [*RequestOptions.__annotations__, *LoadOptions.__annotations__]
    shape = repr([_PROTOCOL, *_RECORDS, *_COUNTED, *_ERRORS, fields, options])
    return f"{localspec.__version__}+{zlib.crc32(shape.encode()):08x}"


def pack(number: int, word: str, value: object) -> bytes:
    try:
        data = json.dumps([number, word, _plain(value)], separators=(",", ":")).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"Give only text, numbers, lists and dicts: {error!s:.200}.") from error
    return LENGTH.pack(len(data)) + data


def unpack(data: bytes) -> tuple[int, str, Any]:
    """Takes the JSON without its length."""
    number, word, value = json.loads(data, object_hook=_revived)
    return number, word, value


def portable(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords of `load`, checked and spelled in one way, which mean the same in any folder."""
    given = dict(keywords)
    draft = given.pop("draft", "auto")
    options = load_options(given)
    drafts = _listed(draft)
    if not all(isinstance(each, str | os.PathLike) for each in drafts):
        raise OptionError(f'draft must be "auto", None, a model or a list, not {draft!r:.60}.')
    spelled = {
        **options,
        "draft": "auto" if draft == "auto" else list(map(_name_or_path, drafts)) or None,
        "context": options["context"] or "auto",
        "rpc": _listed(options["rpc"]) or None,
        "lora": list(map(_absolute, _listed(options["lora"]))) or None,
        "projector": options["projector"] and _absolute(options["projector"]),
    }
    return {name: spelled[name] for name in keywords}


def completed(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`portable`, with every default filled in."""
    return portable({"draft": "auto", **load_options({}), **keywords})


def differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str:
    """The server's value of each of our keywords beside ours, in words."""

    def text(name: str, value: object) -> str:
        if value is None:
            return "auto" if name in _AUTOMATIC_IF_NONE else "none"
        return " + ".join(value) if isinstance(value, list) else str(value)

    return ", ".join(
        f"{name}={text(name, theirs[name])} instead of {text(name, value)}"
        for name, value in ours.items()
    )


def _listed(value: object) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _name_or_path(model: str | os.PathLike[str]) -> str:
    is_name = isinstance(model, str) and not os.path.isfile(_absolute(model))
    return os.fspath(model) if is_name else _absolute(model)


def _plain(value: Any) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    kind = type(value).__name__
    if _RECORDS.get(kind) is type(value):
        return {kind: [_plain(getattr(value, field.name)) for field in dataclasses.fields(value)]}
    if _COUNTED.get(kind) is type(value):
        return {kind: [value, value.token_counts]}
    match value:
        case list():
            return list(map(_plain, value))
        case tuple():
            return {"tuple": list(map(_plain, value))}
        case frozenset():
            return {"frozenset": list(map(_plain, value))}
        case Mapping():
            return {"dict": [[_plain(key), _plain(each)] for key, each in value.items()]}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case LocalspecError():
            known = next(each for each in type(value).__mro__ if each in _ERRORS.values())
            return {"error": [known.__name__, str(value), _plain(vars(value))]}
    raise TypeError(f"{value!r:.60} is none of those")


def _revived(tagged: dict[str, Any]) -> object:
    [(kind, value)] = tagged.items()
    match kind:
        case "tuple":
            return tuple(value)
        case "frozenset":
            return frozenset(value)
        case "dict":
            return dict(value)
        case "bytes":
            return base64.b64decode(value)
        case "error":
            name, message, attributes = value
            error = _ERRORS[name](message)
            vars(error).update(attributes)
            return error
    if kind in _COUNTED:
        counted = _COUNTED[kind](value[0])
        counted.token_counts = value[1]
        return counted
    names = (field.name for field in dataclasses.fields(_RECORDS[kind]))
    return _RECORDS[kind](**dict(zip(names, value, strict=True)))
