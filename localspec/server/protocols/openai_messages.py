"""The messages and tools of OpenAI's chats."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, model_validator

from localspec.server.bodies import Items, Json, Parts, RequestObject, Tagged, unsupported
from localspec.server.messages import (
    ContentPart,
    FilePart,
    RefusalPart,
    TextPart,
    content_of,
    image_part,
    tool_call,
    tool_definition,
    translate_parts,
)


class _ImageUrl(RequestObject):
    url: str


class _ImageUrlPart(ContentPart):
    type: Literal["image_url"]
    image_url: _ImageUrl | str

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        yield image_part(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


class _ChatFilePart(ContentPart):
    type: Literal["file"]
    file: FilePart

    def translated(self, from_tool: bool) -> Iterator[str | Json]:
        return self.file.translated(from_tool)


class FunctionCall(RequestObject):
    name: str
    arguments: str | Json = ""


class _CustomToolInput(RequestObject):
    name: str
    input: str


class _ChatToolCall(RequestObject):
    id: str = ""
    type: str = "function"
    function: FunctionCall | None = None
    custom: _CustomToolInput | None = None

    def translated(self) -> Json:
        if self.function:
            return tool_call(self.id, self.function.name, self.function.arguments)
        if self.custom:
            return tool_call(self.id, self.custom.name, {"input": self.custom.input})
        raise unsupported("tool_calls", " without a `function`")


class ChatMessage(RequestObject):
    neutral = RequestObject.neutral | {"audio": (), "function_call": ()}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts[Tagged[TextPart | RefusalPart | _ImageUrlPart | _ChatFilePart]] | None = None
    name: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Items[_ChatToolCall] = Field(default_factory=list)
    tool_call_id: str = ""

    def translated(self) -> Json:
        parts = translate_parts(self.content or (), from_tool=self.role == "tool")
        parts += [self.refusal] if self.refusal else []
        # A function that returns nothing is often sent as null.
        missing = self.content is None and not parts and self.role != "tool"
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": None if missing else content_of(parts),
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.translated() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }


class _FunctionDefinition(RequestObject):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class FunctionTool(RequestObject):
    """A tool of OpenAI's chats. Ollama's tools have this shape too."""

    type: Literal["function"] = "function"
    function: _FunctionDefinition

    @model_validator(mode="before")
    @classmethod
    def _wrapped(cls, given: object) -> object:
        """The API also takes a function's own object."""
        bare = isinstance(given, dict) and "name" in given and "function" not in given
        return {"function": given} if bare else given

    def translated(self) -> Json:
        function = self.function
        return tool_definition(
            function.name, function.description, function.parameters, function.strict
        )
