"""Request bodies: read within limits, checked, and turned into calls on the model."""

import json
from typing import Any, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request

from localspec.api.model import Model
from localspec.api.reply import Reply
from localspec.options import RequestOptions, declared
from localspec.server.refusal import Refusal

MAX_BYTES = 4_000_000
MAX_NESTING = 48
# Fields that are served only with the value that asks for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "modalities": (["text"],),
}
# Fields that have no bearing on the reply.
_IGNORED = {
    "model", "user", "metadata", "parallel_tool_calls", "prompt_cache_key", "safety_identifier",
    "service_tier",
}  # fmt: skip
_PASSED_ON = declared(RequestOptions).keys() - {"json_schema", "prediction"}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Content(BaseModel):
    content: list[_Part] | str

    def text(self) -> str:
        return (
            self.content if isinstance(self.content, str) else "".join(p.text for p in self.content)
        )


class _Message(_Content):
    role: Literal["system", "developer", "user", "assistant"]
    tool_calls: list[object] | None = Field(None, max_length=0)


class _Prediction(_Content):
    type: Literal["content"]


class _Schema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(BaseModel):
    include_usage: bool = False


class Body(_Strict):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: int | None = None
    response_format: _Format = _Format(type="text")
    prediction: _Prediction | None = None
    _given: dict[str, Any]

    @classmethod
    async def read(cls, request: Request) -> Self:
        fields = {
            name: value for name, value in (await _json(request)).items() if value is not None
        }
        for name, neutral in _NEUTRAL.items():
            value = fields.pop(name, neutral[0])
            if not any(value == allowed and type(value) is type(allowed) for allowed in neutral):
                raise Refusal(400, f"This server does not support `{name}`. Leave it out.", name)
        try:
            body = cls.model_validate({k: fields[k] for k in fields.keys() - _PASSED_ON - _IGNORED})
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
            unknown = first["type"] == "extra_forbidden"
            reason = "this server does not support it. Leave it out" if unknown else first["msg"]
            raise Refusal(400, f"`{where}`: {reason}.", where) from error
        body._given = {name: fields[name] for name in fields.keys() & _PASSED_ON}
        return body

    def options(self) -> RequestOptions:
        """The model checks their values."""
        options = dict(self._given)
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.prediction:
            options["prediction"] = self.prediction.text()
        if self.response_format.type == "json_object":
            options["json_schema"] = {"type": "object"}
        elif self.response_format.type == "json_schema":
            if not self.response_format.json_schema:
                raise Refusal(400, "`response_format` needs `json_schema`.", "response_format")
            options["json_schema"] = self.response_format.json_schema.definition
        return cast(RequestOptions, options)


class ChatBody(Body):
    messages: list[_Message] = Field(min_length=1)

    def start(self, model: Model) -> Reply:
        messages = [
            {"role": "system" if m.role == "developer" else m.role, "content": m.text()}
            for m in self.messages
        ]
        return model.chat(messages, **self.options())


class CompletionBody(Body):
    prompt: str | list[str]

    def start(self, model: Model) -> Reply:
        prompts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if len(prompts) != 1:
            raise Refusal(400, "`prompt` must be one string. Send one request for each.", "prompt")
        options = self.options()
        options.setdefault("max_tokens", 16)  # OpenAI's default for this route.
        return model.complete(prompts[0], **options)


async def _json(request: Request) -> dict[str, Any]:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BYTES:
            raise Refusal(413, f"The body is over {MAX_BYTES // 10**6} MB. Send less.")
    too_deep = Refusal(400, f"The body nests more than {MAX_NESTING} deep. Flatten it.")
    try:
        body = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(400, f"The body is not JSON: {error}.") from error
    if not isinstance(body, dict):
        raise Refusal(400, "The body must be a JSON object.")
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        children = (
            c for item in level for c in (item.values() if isinstance(item, dict) else item)
        )
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return body
