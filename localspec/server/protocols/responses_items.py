"""The input items and tools of OpenAI's Responses API."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from localspec.server.bodies import Items, Json, Parts, RequestObject, Tagged, unsupported
from localspec.server.messages import (
    ContentPart,
    FilePart,
    RefusalPart,
    TextPart,
    ToolFields,
    content_of,
    image_part,
    tool_call,
    tool_definition,
    translate_parts,
    unreadable_note,
)


class _ItemText(TextPart):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]  # type: ignore[assignment]


class _ToolOutputImage(ContentPart):
    type: Literal["input_image"]
    image_url: str = ""

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        yield image_part(self.image_url)


class _InputImage(_ToolOutputImage):
    neutral = RequestObject.neutral | {"file_id": ()}
    image_url: str = Field()


class _InputFile(FilePart):
    type: Literal["input_file"]


class _ToolOutputAudio(ContentPart):
    type: Literal["input_audio"]

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        yield unreadable_note("a recording")


class _MessageItem(RequestObject):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts[Tagged[_ItemText | RefusalPart | _InputImage | _InputFile]]


class _ReasoningItem(RequestObject):
    type: Literal["reasoning"]
    content: Parts[_ItemText] = Field(default_factory=list)
    summary: Parts[_ItemText] = Field(default_factory=list)


class _Direct(RequestObject):
    """A tool, call or result that no program of OpenAI's runs, and none in the background."""

    neutral = RequestObject.neutral | {"caller": ({"type": "direct"},), "async": (False,)}


class _CallItem(_Direct):
    call_id: str
    name: str
    namespace: str = ""


class _FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str = "{}"


class _CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> Json:
        return {"input": self.input}


class _CallOutputItem(_Direct):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Parts[Tagged[_ItemText | _ToolOutputImage | _InputFile | _ToolOutputAudio]]


class ItemReference(RequestObject):
    type: Literal["item_reference"]
    id: str


def _as_items(given: object) -> object:
    """A string is a user's message. So is an item without a type, unless it has only an id."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [
        item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}
        if isinstance(item, dict) and item.get("type") is None
        else item
        for item in items
    ]


Item = _MessageItem | _ReasoningItem | _FunctionCallItem | _CustomCallItem | _CallOutputItem
Input = Annotated[Items[Tagged[Item | ItemReference]], BeforeValidator(_as_items)]


class _ToolFormat(RequestObject):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class ResponsesTool(_Direct, ToolFields):
    """A tool or a namespace. A custom tool takes one text, and is offered as a function.

    Of the tools that OpenAI runs, two need no work: a search for tools, as all are offered, and
    a search of the web that may not reach it, which Codex offers by default.
    """

    type: str
    parameters: Json | None = None
    output_schema: Json | None = None
    format: _ToolFormat = _ToolFormat()
    tools: Items[Self] = Field(default_factory=list)

    def model_post_init(self, context: object) -> None:
        super().model_post_init(context)
        given = self.model_extra or {}
        offline = self.type.startswith("web_search") and given.get("external_web_access") is False
        finds_tools = self.type == "tool_search" and given.get("execution") != "client"
        if not (self.type in ("function", "custom", "namespace") or offline or finds_tools):
            raise unsupported("tools", f" of type {self.type}, only functions and custom tools")

    def ignored(self) -> Iterator[str]:
        return super().ignored() if self.name else iter([self.type])

    def members(self, namespace: Self | None = None) -> Iterator[tuple[Self | None, Self]]:
        """The tools that can be called, each with its namespace."""
        if self.type in ("function", "custom"):
            yield namespace, self
        for tool in self.tools:
            yield from tool.members(self)

    def translated(self, namespace: Self | None) -> Json:
        notes = [namespace.description if namespace else "", self.description]
        parameters = self.parameters
        if self.output_schema:
            notes.append(f"Its result has this schema: {json.dumps(self.output_schema)}")
        if self.format.type == "grammar":
            syntax, grammar = self.format.syntax, self.format.definition
            notes.append(f"`input` must follow this {syntax} grammar:\n{grammar}")
        if self.type == "custom":
            properties = {"input": {"type": "string"}}
            parameters = {"type": "object", "properties": properties, "required": ["input"]}
        name = qualified_name(namespace.name if namespace else "", self.name)
        return tool_definition(name, "\n".join(filter(None, notes)), parameters, self.strict)


def qualified_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def messages_of(items: Iterable[Item]) -> Iterator[Json]:
    """The reasoning, text and calls of one reply come as items, and make one message."""
    for from_model, run in itertools.groupby(items, _is_from_model):
        if from_model:
            yield _assistant_message(list(run))
            continue
        for item in run:
            if isinstance(item, _CallOutputItem):
                content = content_of(translate_parts(item.output, from_tool=True))
                yield {"role": "tool", "tool_call_id": item.call_id, "content": content}
            elif isinstance(item, _MessageItem):
                role = item.role.replace("developer", "system")
                yield {"role": role, "content": content_of(translate_parts(item.content))}


def _is_from_model(item: Item) -> bool:
    if isinstance(item, _MessageItem):
        return item.role == "assistant"
    return not isinstance(item, _CallOutputItem)


def _assistant_message(items: list[Item]) -> Json:
    thoughts: list[str] = []
    parts, calls = [], []
    for item in items:
        if isinstance(item, _ReasoningItem):
            thoughts += [part.text for part in item.content or item.summary]
        elif isinstance(item, _MessageItem):
            parts += translate_parts(item.content)
        elif isinstance(item, _CallItem):
            name = qualified_name(item.namespace, item.name)
            calls.append(tool_call(item.call_id, name, item.arguments))
    message = {"role": "assistant", "content": content_of(parts), "tool_calls": calls}
    return message | {"reasoning_content": "\n".join(thoughts)}
