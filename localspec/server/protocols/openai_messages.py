"""The messages and tools of OpenAI's chats."""

import json
from typing import Annotated, Literal

from pydantic import Field, model_validator

from localspec.server import generate_request
from localspec.server.bodies import Items, Json, Parts, RequestObject, unsupported


class TextPart(RequestObject):
    type: Literal["text"]
    text: str


class _RefusalPart(TextPart):
    type: Literal["refusal"]  # type: ignore[assignment]
    text: str = Field(alias="refusal")


class _ImageUrl(RequestObject):
    url: str


class _ImageUrlPart(RequestObject):
    type: Literal["image_url"]
    image_url: _ImageUrl | str

    def translated(self) -> Json:
        return generate_request.image_part(
            self.image_url if isinstance(self.image_url, str) else self.image_url.url
        )


class _FunctionCall(RequestObject):
    name: str
    arguments: str | Json = ""


class _CustomToolInput(RequestObject):
    name: str
    input: str


class ChatToolCall(RequestObject):
    id: str = ""
    type: str = "function"
    function: _FunctionCall | None = None
    custom: _CustomToolInput | None = None

    def translated(self) -> Json:
        if self.function:
            return generate_request.tool_call(self.id, self.function.name, self.function.arguments)
        if self.custom:
            return generate_request.tool_call(
                self.id, self.custom.name, json.dumps({"input": self.custom.input})
            )
        raise unsupported("tool_calls", " without a `function`")


class ChatMessage(RequestObject):
    neutral = RequestObject.neutral | {"audio": (), "function_call": ()}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        Parts[Annotated[TextPart | _RefusalPart | _ImageUrlPart, Field(discriminator="type")]]
        | None
    ) = None
    name: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Items[ChatToolCall] = Field(default_factory=list)
    tool_call_id: str = ""

    def translated(self) -> Json:
        parts = [p.text if isinstance(p, TextPart) else p.translated() for p in self.content or ()]
        parts += [self.refusal] if self.refusal else []
        # A function that returns nothing is often sent as null.
        missing = self.content is None and not parts and self.role != "tool"
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": None if missing else generate_request.content_of(parts),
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
    """Ollama's have this shape too."""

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
        return generate_request.tool_definition(
            function.name, function.description, function.parameters, function.strict
        )
