"""Reads request bodies within limits, and checks them only as far as the first error."""

import asyncio
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Never, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request

from localspec.server.api_error import APIError

MAX_BYTES, MAX_BYTES_WITH_IMAGES = 4_000_000, 32_000_000
MAX_NESTING, MAX_CONTAINERS = 48, 200_000
# A client gets so long to send each further `_PROGRESS` bytes, or to read anything.
TIMEOUT_SECONDS = 30.0
_LARGE, _PROGRESS = 1_000_000, 64_000
_TOO_LARGE = (
    f"The body is over {MAX_BYTES // 10**6} MB, or {MAX_BYTES_WITH_IMAGES // 10**6} MB with its "
    "images and files. Send less."
)
_TOO_DEEP = f"The body nests more than {MAX_NESTING} deep. Flatten it."
# A data URL's payload, or a string that starts as PNG, JPEG, GIF, WebP, BMP, PDF or ZIP in base64.
_FILE = re.compile(rb'(?:;base64,|"(?:iVBOR|\\?/9j|R0lGOD|UklGR|Qk|JVBER|UEsDB))[A-Za-z0-9+/=\\]+')

Json = dict[str, Any]
_Item = TypeVar("_Item")


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Items = Annotated[list[_Item], Field(fail_fast=True)]
Parts = Annotated[list[_Item], Field(fail_fast=True), BeforeValidator(_as_parts)]
"""Content, which every protocol lets a client give as one string."""
Tagged = Annotated[_Item, Field(discriminator="type")]
"""A union of objects that their `type` tells apart."""


class RequestObject(BaseModel):
    """An object in a body. Null stands for a field that is left out.

    Of the fields that it does not declare, those in `neutral` are served only with a value that
    asks for nothing, those in `passed_on` go to the model, and the others are named in the log.
    """

    model_config = ConfigDict(strict=True, defer_build=True, extra="allow")
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}
    passed_on: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    def model_post_init(self, context: object) -> None:
        given = self.model_extra or {}
        for name, harmless in self.neutral.items():
            if name in given and not any(_same(given[name], value) for value in harmless):
                raise unsupported(name)

    def ignored(self) -> Iterator[str]:
        """The paths of the fields that have no effect, for the log."""
        for name in self.model_extra or {}:
            if name not in self.neutral and name not in self.passed_on:
                yield name
        for name, value in vars(self).items():
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, RequestObject):
                    yield from (f"{name}.{each}" for each in inner.ignored())


class Body(RequestObject):
    """The top-level object of a request."""

    model: str = ""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        given = _parse_json(data)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            deepest = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
            where = _field_path(given, deepest["loc"], deepest["type"] == "missing")
            raise APIError(400, f"`{where}`: {deepest['msg']:.300}.", where) from None


def unsupported(name: str, detail: str = "") -> APIError:
    return APIError(400, f"This server does not support `{name}`{detail:.200}. Leave it out.", name)


async def read(request: Request, when_large: Callable[[], object]) -> bytes:
    data, due, clock = bytearray(), _PROGRESS, asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS) as deadline:
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BYTES_WITH_IMAGES:
                    raise APIError(413, _TOO_LARGE)
                if len(data) > _LARGE:
                    when_large()
                if len(data) >= due:
                    due = len(data) + _PROGRESS
                    deadline.reschedule(clock() + TIMEOUT_SECONDS)
    except TimeoutError:
        raise APIError(408, "The body stopped coming. Send the request again.") from None
    if (excess := len(data) - MAX_BYTES) > 0:
        files = (found.end() - found.start() for found in _FILE.finditer(data))
        if sum(files) < excess:
            raise APIError(413, _TOO_LARGE)
    return bytes(data)


def _parse_json(data: bytes) -> Json:
    try:
        body = json.loads(data, parse_constant=_no_number)
    except RecursionError:
        raise APIError(400, _TOO_DEEP) from None
    except ValueError as error:
        raise APIError(400, f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise APIError(400, "The body must be a JSON object.")
    level: list[Any] = [body]
    count = 0
    for _ in range(MAX_NESTING):
        children = (
            c for item in level for c in (item.values() if isinstance(item, dict) else item)
        )
        level = [child for child in children if isinstance(child, dict | list)]
        if (count := count + len(level)) > MAX_CONTAINERS:
            raise APIError(
                400, f"The body has over {MAX_CONTAINERS:,} lists and objects. Send less."
            )
    if level:
        raise APIError(400, _TOO_DEEP)
    return body


def _field_path(node: Any, steps: Sequence[int | str], missing: bool) -> str:
    """The field's path, without the names of unions' members that pydantic puts in it."""
    given, absent = (steps[:-1], steps[-1:]) if missing else (steps, ())
    path, tag = [], None
    for at, step in enumerate(given):
        # A field may be named as its object's type, and then the union's step is the first of two.
        if step == tag and (step not in node or steps[at + 1 : at + 2] == (tag,)):
            tag = None
        elif (
            step in node if isinstance(node, dict) else isinstance(node, list) and type(step) is int
        ):
            path.append(step)
            node = node[step]
            tag = node.get("type") if isinstance(node, dict) else None
    return ".".join(map(str, [*path, *absent]))


def _no_number(word: str) -> Never:
    raise ValueError(f"{word} is not a number")


def _same(given: object, harmless: object) -> bool:
    return given == harmless and isinstance(given, bool) == isinstance(harmless, bool)
