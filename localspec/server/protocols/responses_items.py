"""The input items and tools of OpenAI's Responses API."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from localspec.server import generate_request
from localspec.server.bodies import Items, Json, Parts, RequestObject, unsupported


class _ItemText(RequestObject):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _RefusalPart(_ItemText):
    type: Literal["refusal"]  # type: ignore[assignment]
    text: str = Field(alias="refusal")


class _InputImage(RequestObject):
    neutral = RequestObject.neutral | {"file_id": ()}
    type: Literal["input_image"]
    image_url: str


class _ToolOutputImage(RequestObject):
    type: Literal["input_image"]
    image_url: str = ""


class _ToolOutputFile(RequestObject):
    type: Literal["input_file", "input_audio"]


class _MessageItem(RequestObject):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts[Annotated[_ItemText | _RefusalPart | _InputImage, Field(discriminator="type")]]


class _ReasoningItem(RequestObject):
    type: Literal["reasoning"]
    content: Parts[_ItemText] = Field(default_factory=list)
    summary: Parts[_ItemText] = Field(default_factory=list)


class _FromModel(RequestObject):
    """No call is made by a program that OpenAI runs, and none goes on in the background."""

    neutral = RequestObject.neutral | {"caller": ({"type": "direct"},), "async": (False,)}


class _FunctionCallItem(_FromModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = "{}"

    def translated(self) -> Json:
        return generate_request.tool_call(
            self.call_id, qualified_name(self.namespace, self.name), self.arguments
        )


class _CustomCallItem(_FromModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str

    def translated(self) -> Json:
        return generate_request.tool_call(
            self.call_id, qualified_name(self.namespace, self.name), {"input": self.input}
        )


class _CallOutputItem(_FromModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Parts[
        Annotated[_ItemText | _ToolOutputImage | _ToolOutputFile, Field(discriminator="type")]
    ]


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
Input = Annotated[
    Items[Annotated[Item | ItemReference, Field(discriminator="type")]], BeforeValidator(_as_items)
]


class _ToolFormat(RequestObject):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class ResponsesTool(_FromModel):
    """A custom tool takes one text, and is offered as a function of `input`.

    Of the tools that OpenAI runs, two need no work: a search for tools, as all are offered, and
    a search of the web that may not reach it, which Codex offers by default.
    """

    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    output_schema: Json | None = None
    strict: bool = False
    format: _ToolFormat = _ToolFormat()
    allowed_callers: Items[str] = Field(default_factory=lambda: ["direct"])
    tools: "Items[ResponsesTool]" = Field(default_factory=list)

    def model_post_init(self, context: object) -> None:
        super().model_post_init(context)
        given = self.model_extra or {}
        offline = self.type.startswith("web_search") and given.get("external_web_access") is False
        finds_tools = self.type == "tool_search" and given.get("execution") != "client"
        if not (self.type in ("function", "custom", "namespace") or offline or finds_tools):
            raise unsupported("tools", f" of type {self.type}, only functions and custom tools")
        if "direct" not in self.allowed_callers:
            raise unsupported("allowed_callers", " without `direct`")

    def ignored(self) -> Iterator[str]:
        return super().ignored() if self.name else iter([self.type])

    def members(
        self, space: "ResponsesTool | None" = None
    ) -> Iterator[tuple["ResponsesTool | None", "ResponsesTool"]]:
        """The tools that can be called, each with its namespace."""
        if self.type in ("function", "custom"):
            yield space, self
        for tool in self.tools:
            yield from tool.members(self)

    def translated(self, space: "ResponsesTool | None") -> Json:
        notes, parameters = [space.description if space else "", self.description], self.parameters
        if self.output_schema:
            notes.append(f"Its result has this schema: {json.dumps(self.output_schema)}")
        if self.format.type == "grammar":
            syntax, grammar = self.format.syntax, self.format.definition
            notes.append(f"`input` must follow this {syntax} grammar:\n{grammar}")
        if self.type == "custom":
            properties = {"input": {"type": "string"}}
            parameters = {"type": "object", "properties": properties, "required": ["input"]}
        name = qualified_name(space.name if space else "", self.name)
        return generate_request.tool_definition(
            name, "\n".join(filter(None, notes)), parameters, self.strict
        )


def qualified_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def messages_of(items: Iterable[Item]) -> Iterator[Json]:
    """The reasoning, text and calls of one reply come as items, and make one message."""
    for ours, run in itertools.groupby(items, _is_ours):
        if ours:
            yield _reply(list(run))
            continue
        for item in run:
            if isinstance(item, _CallOutputItem):
                content = _content(item.output)
                yield {"role": "tool", "tool_call_id": item.call_id, "content": content}
            elif isinstance(item, _MessageItem):
                role = item.role.replace("developer", "system")
                yield {"role": role, "content": _content(item.content)}


def _is_ours(item: Item) -> bool:
    return (
        item.role == "assistant"
        if isinstance(item, _MessageItem)
        else not isinstance(item, _CallOutputItem)
    )


def _reply(items: list[Item]) -> Json:
    thoughts = (
        p.text for i in items if isinstance(i, _ReasoningItem) for p in i.content or i.summary
    )
    return {
        "role": "assistant",
        "content": _content(p for i in items if isinstance(i, _MessageItem) for p in i.content),
        "reasoning_content": "\n".join(thoughts),
        "tool_calls": [
            i.translated() for i in items if isinstance(i, _FunctionCallItem | _CustomCallItem)
        ],
    }


def _content(
    parts: Iterable[_ItemText | _InputImage | _ToolOutputImage | _ToolOutputFile],
) -> str | list[Json]:
    def translated(
        part: _ItemText | _InputImage | _ToolOutputImage | _ToolOutputFile,
    ) -> str | Json:
        if isinstance(part, _ToolOutputFile):
            return generate_request.unreadable_note(
                "a file" if part.type == "input_file" else "a recording"
            )
        return (
            part.text
            if isinstance(part, _ItemText)
            else generate_request.image_part(part.image_url)
        )

    return generate_request.content_of(map(translated, parts))
