"""OpenAI's chat and text completions."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from localspec.server.api_error import APIError
from localspec.server.bodies import Items, Json, Parts, RequestObject, unsupported
from localspec.server.formatter import ChoiceState, Frames, OutputBlock, ResponseFormatter, timings
from localspec.server.generate_request import GenerateRequest, RawPrompt
from localspec.server.messages import TextPart, allowed_tools, forced_tool, tool_call
from localspec.server.pool import KeepAlive
from localspec.server.protocols.fields import GenerateBody, think_option
from localspec.server.protocols.openai_messages import ChatMessage, FunctionTool
from localspec.server.request_context import RequestContext

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_DELTAS = {"text": "content", "reasoning": "reasoning_content"}


class _Prediction(RequestObject):
    type: Literal["content"]
    content: Parts[TextPart]


class _SchemaFields(RequestObject):
    definition: Json | bool | None = Field(default=None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = False


class ResponseFormat(_SchemaFields):
    """The format of a reply. A schema is enforced whatever `strict` says.

    It lies under `json_schema` in chats, and beside `type` in responses.
    """

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _SchemaFields = _SchemaFields()

    def schema_option(self) -> Any:
        inner = self.json_schema.definition
        schema = self.definition if inner is None else inner
        if self.type == "json_schema" and schema is None:
            raise APIError(400, "A format of `json_schema` needs its `schema`.", "response_format")
        if self.type == "json_object":
            return schema or {"type": "object"}
        return None if self.type == "text" else schema

    @property
    def instructions(self) -> str:
        return self.json_schema.description or self.description


class _StreamOptions(RequestObject):
    include_usage: bool = False


class OpenAIBody(GenerateBody):
    """The fields that chats, text completions and responses share."""

    neutral = GenerateBody.neutral | {"moderation": ()}
    truncation: Literal["auto", "disabled"] | None = None
    keep_alive: KeepAlive = None

    def request_options(self, **translated: object) -> Json:
        truncate = self.truncation and self.truncation == "auto"
        return super().request_options(truncate=truncate, **translated)


class _ChoicesBody(OpenAIBody):
    neutral = OpenAIBody.neutral | {
        "audio": (),
        "best_of": (1,),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    defaults: ClassVar[Json] = {}
    n: int = 1
    stream_options: _StreamOptions = _StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: _Prediction | None = None

    def to_request(
        self, prompts: Sequence[list[Json] | RawPrompt], **own: object
    ) -> GenerateRequest:
        options = self.request_options(
            json_schema=self.response_format.schema_option(),
            prediction=self.prediction and "".join(part.text for part in self.prediction.content),
            **own,
        )
        return GenerateRequest(
            self.model,
            prompts,
            options,
            self.stream,
            self.n,
            self.keep_alive,
            self.defaults,
            self.response_format.instructions,
        )


class _FunctionName(RequestObject):
    name: str


class _NamedFunction(RequestObject):
    type: Literal["function"] = "function"
    function: _FunctionName


class _ChatAllowedTools(RequestObject):
    mode: Literal["auto", "required"]
    tools: Items[_NamedFunction]


class _ChatToolChoice(RequestObject):
    type: Literal["function", "allowed_tools"] = "function"
    function: _FunctionName | None = None
    name: str = ""
    allowed_tools: _ChatAllowedTools | None = None


class _ChatBody(_ChoicesBody):
    messages: Items[ChatMessage] = Field(min_length=1)
    tools: Items[FunctionTool] = Field(default_factory=list)
    tool_choice: _ChatToolChoice | str | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def tool_options(self) -> Json:
        tools, choice = [tool.translated() for tool in self.tools], self.tool_choice
        if not isinstance(choice, _ChatToolChoice):
            return {"tools": tools or None, "tool_choice": choice}
        if allowed := choice.allowed_tools:
            tools = allowed_tools(tools, [each.function.name for each in allowed.tools])
            return {"tools": tools or None, "tool_choice": allowed.mode}
        forced = forced_tool((choice.function or choice).name)
        return {"tools": tools or None, "tool_choice": forced}

    def require_usual_ending(self) -> None:
        """An assistant's message at the end is continued, and any other is answered."""
        last = self.messages[-1]
        continued = last.role == "assistant" and not last.tool_calls
        if self.continue_final_message not in (None, continued):
            raise unsupported("continue_final_message", " with that value and this last message")
        if self.add_generation_prompt is False and not continued:
            raise unsupported("add_generation_prompt", " as false, unless a message is continued")


class _TextCompletionBody(_ChoicesBody):
    defaults: ClassVar[Json] = {"max_tokens": 16}  # OpenAI's default for this route.
    prompt: str | Items[str] | Items[int] | Items[Items[int]]
    suffix: str = ""
    logprobs: int | Literal[False] = False


async def chat(context: RequestContext) -> Response:
    body = await context.read_body(_ChatBody)
    body.require_usual_ending()
    request = body.to_request(
        [[message.translated() for message in body.messages]],
        **body.tool_options(),
        parallel_tool_calls=body.parallel_tool_calls,
        logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
        think=think_option(body.reasoning_effort),
    )
    return await context.generate(request, _OpenAIFormatter(body))


async def complete(context: RequestContext) -> Response:
    body = await context.read_body(_TextCompletionBody)
    given: Any = body.prompt
    prompts = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
    request = body.to_request(
        [RawPrompt(prompt, body.suffix or None) for prompt in prompts],
        logprobs=None if body.logprobs is False else body.logprobs,
    )
    return await context.generate(request, _OpenAIFormatter(body))


def error_body(error: APIError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    details = {"message": str(error), "type": _ERROR_TYPES.get(error.status, kind)}
    return {"error": details | {"param": error.param, "code": error.code}}


class _OpenAIFormatter(ResponseFormatter):
    """The formatter of chat completions and text completions."""

    last_line = "data: [DONE]\n\n"
    error_body = error_body

    def __init__(self, body: _ChoicesBody) -> None:
        super().__init__(body.model)
        self._is_chat = isinstance(body, _ChatBody)
        self._n, self._with_usage = body.n, body.stream_options.include_usage
        self._offsets: dict[int, int] = {}

    def body(self) -> Json:
        choices = [self._choice(each, self._content(each), each.reason) for each in self.choices]
        return self._envelope(choices) | self._usage()

    def on_stream_start(self) -> Frames:
        if self._is_chat:
            for choice in self.choices:
                yield self._chunk(choice, {"role": "assistant", "content": ""})

    def on_block_start(self, choice: ChoiceState, block: OutputBlock) -> Frames:
        if block.kind == "call":
            call = {"index": block.call} | tool_call(block.id, block.name, "")
            yield self._chunk(choice, {"tool_calls": [call]})

    def on_block_delta(self, choice: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        if block.kind == "call":
            call = {"index": block.call, "function": {"arguments": piece}}
            return [self._chunk(choice, {"tool_calls": [call]})]
        return [self._chunk(choice, {_DELTAS[block.kind]: piece})]

    def on_choice_end(self, choice: ChoiceState) -> Frames:
        yield self._chunk(choice, {}, choice.reason)
        if self._with_usage and self.finished:
            yield self._envelope([]) | self._usage()

    def _content(self, choice: ChoiceState) -> Json:
        text = choice.text_of("text")
        if not self._is_chat:
            return {"text": text}
        calls = [tool_call(block.id, block.name, block.text) for block in choice.calls]
        more = {"reasoning_content": choice.text_of("reasoning"), "tool_calls": calls}
        message = {"role": "assistant", "content": text or (None if calls else "")}
        return {"message": message | {name: value for name, value in more.items() if value}}

    def _chunk(self, choice: ChoiceState, delta: Json, reason: str | None = None) -> Json:
        content = {"delta": delta} if self._is_chat else {"text": "".join(delta.values())}
        return self._envelope([self._choice(choice, content, reason)])

    def _choice(self, choice: ChoiceState, content: Json, reason: str | None) -> Json:
        entries = choice.unsent_logprobs()
        logprobs = self._logprobs(choice, entries) if entries else None
        return {"index": choice.index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _envelope(self, choices: list[Json]) -> Json:
        chat_kind = "chat.completion.chunk" if self.is_stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat_kind) if self._is_chat else ("cmpl", "text_completion")
        head = {"id": f"{prefix}-{self.id}", "created": int(self.created), "model": self.model}
        return head | {"object": kind, "choices": choices}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        all_stats = [choice.stats for choice in self.choices]
        prompt = sum(stats.prompt_tokens for stats in all_stats[:: self._n])
        cached = sum(stats.cached_tokens for stats in all_stats[:: self._n])
        tokens, accepted = sum(s.tokens for s in all_stats), sum(s.accepted for s in all_stats)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": tokens,
            "total_tokens": prompt + tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(s.drafted for s in all_stats) - accepted,
            },
        }
        return {"usage": usage, "timings": timings(all_stats[0])}

    def _logprobs(self, choice: ChoiceState, entries: list[Json]) -> Json:
        if self._is_chat:
            return {"content": entries}
        lengths, start = (len(e["token"]) for e in entries), self._offsets.get(choice.index, 0)
        *offsets, self._offsets[choice.index] = itertools.accumulate(lengths, initial=start)
        return {
            "tokens": [each["token"] for each in entries],
            "token_logprobs": [each["logprob"] for each in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in entries
            ],
            "text_offset": offsets,
        }
