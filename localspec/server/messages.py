"""Messages and tools in the shape that `Model.chat` takes, and the parts that protocols share."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from localspec.server.api_error import APIError
from localspec.server.bodies import Items, Json, RequestObject, unsupported

_MAX_NAME = 255


class ContentPart(RequestObject):
    """A part of a message's content."""

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        """Its texts, images and files. A note stands for what a tool gave only by its address."""
        raise NotImplementedError


class TextPart(ContentPart):
    type: Literal["text"]
    text: str

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        yield self.text


class RefusalPart(TextPart):
    type: Literal["refusal"]  # type: ignore[assignment]
    text: str = Field(alias="refusal")


class FilePart(ContentPart):
    """The fields of a file at OpenAI. Only one that is inline can be read."""

    filename: str = ""
    file_data: str = ""
    file_id: str = ""

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        if self.file_data:
            yield file_part(self.filename, self.file_data)
        elif from_tool:
            yield unreadable_note("a file")
        else:
            raise APIError(
                400,
                "This server stores and fetches no files, so it supports no `file_id` or "
                "`file_url`. Send the file in `file_data`, as base64.",
                "file_data",
            )


class ToolFields(RequestObject):
    """The fields that a tool has both at Anthropic and in OpenAI's responses."""

    name: str = ""
    description: str = ""
    strict: bool = False
    allowed_callers: Items[str] = Field(default_factory=lambda: ["direct"])

    def model_post_init(self, context: object) -> None:
        super().model_post_init(context)
        if "direct" not in self.allowed_callers:
            raise unsupported("allowed_callers", " without `direct`")


def translate_parts(parts: Iterable[ContentPart], from_tool: bool = False) -> list[str | Json]:
    return [each for part in parts for each in part.translated(from_tool)]


def content_of(parts: Iterable[str | Json]) -> str | list[Json]:
    """A message's content. Adjacent texts are joined by a line break, as llama.cpp does."""
    joined: list[Json] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        own: list[Any] = list(run)
        joined += [{"type": "text", "text": "\n".join(own)}] if is_text else own
    return joined if any("text" not in p for p in joined) else "".join(p["text"] for p in joined)


def image_part(url: str) -> Json:
    """The API takes a data URL and no other."""
    return {"type": "image_url", "image_url": {"url": url}}


def inline_image_part(data: str) -> Json:
    """An image in base64, whose first bytes tell its format."""
    return image_part(data if data.startswith("data:") else f"data:image/*;base64,{data}")


def file_part(name: str, data: str) -> Json:
    """A file in base64, which `MessageFiles` reads before a model gets the message."""
    return {"type": "file", "name": name[:_MAX_NAME], "data": data}


def tools_part(part: str | Json) -> str | Json:
    """Marks an image or a file as a tool's, although it is in a message of the user's."""
    return part if isinstance(part, str) else part | {"from_tool": True}


def unreadable_note(what: str, why: str = "") -> str:
    """An agent sends a tool's result with every later turn, so an error would stop it for good."""
    return f"[The tool gave {what}, which this model cannot read.{why and ' '}{why}]"


def system_message(text: str) -> list[Json]:
    """The system message alone, or no message if the text is empty."""
    return [{"role": "system", "content": text}] if text else []


def forget_reasoning(messages: list[Json], after: int) -> None:
    """Clears the reasoning of each reply that at least `after` of the user's messages follow."""
    for message in reversed(messages):
        if after <= 0 and "reasoning_content" in message:
            message["reasoning_content"] = ""
        if message["role"] == "user":
            after -= 1


def tool_call(id: str, name: str, arguments: str | Json) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_definition(name: str, description: str, parameters: Json | None, strict: bool) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def forced_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def allowed_tools(tools: list[Json], names: Sequence[str]) -> list[Json]:
    """The tools that a `tool_choice` of `allowed_tools` names."""
    offered = {each["function"]["name"]: each for each in tools}
    if unknown := [name for name in names if name not in offered]:
        problem = f"`tool_choice` allows {unknown[0]!r:.80}, which is not in `tools`."
        raise APIError(400, f"{problem} Add it there.", "tool_choice")
    return [each for name, each in offered.items() if name in names]
