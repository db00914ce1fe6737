"""OpenAI's chat and text completions."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from localspec.events import Stats
from localspec.server import generate_request
from localspec.server.api_error import APIError
from localspec.server.bodies import Items, Json, Parts, RequestObject, unsupported
from localspec.server.formatter import ChoiceState, Frames, OutputBlock, ResponseFormatter, timings
from localspec.server.generate_request import GenerateBody, GenerateRequest, RawPrompt
from localspec.server.pool import KeepAlive
from localspec.server.protocols.openai_messages import ChatMessage, FunctionTool, TextPart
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
    """The schema lies under `json_schema` in chats, and beside `type` in responses.

    It is enforced whatever `strict` says.
    """

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _SchemaFields = _SchemaFields()

    def wanted(self) -> Any:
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
    """What chats, completions and responses share."""

    neutral = GenerateBody.neutral | {"moderation": ()}
    truncation: Literal["auto", "disabled"] | None = None
    keep_alive: KeepAlive = None

    def sampling(self, **translated: object) -> Json:
        truncate = self.truncation and self.truncation == "auto"
        return super().sampling(truncate=truncate, **translated)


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

    def ask(self, prompts: Sequence[list[Json] | RawPrompt], **own: object) -> GenerateRequest:
        options = self.sampling(
            json_schema=self.response_format.wanted(),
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

    def offer(self) -> Json:
        tools, choice = [tool.translated() for tool in self.tools], self.tool_choice
        if not isinstance(choice, _ChatToolChoice):
            return {"tools": tools or None, "tool_choice": choice}
        if allowed := choice.allowed_tools:
            tools = generate_request.among(tools, [each.function.name for each in allowed.tools])
            return {"tools": tools or None, "tool_choice": allowed.mode}
        return {
            "tools": tools or None,
            "tool_choice": generate_request.forced_tool((choice.function or choice).name),
        }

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


async def chat(exchange: RequestContext) -> Response:
    body = await exchange.body(_ChatBody)
    body.require_usual_ending()
    asked = body.ask(
        [[message.translated() for message in body.messages]],
        **body.offer(),
        parallel_tool_calls=body.parallel_tool_calls,
        logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
        think=generate_request.effort_of(body.reasoning_effort),
    )
    return await exchange.answer(asked, _ChatFormatter(body))


async def complete(exchange: RequestContext) -> Response:
    body = await exchange.body(_TextCompletionBody)
    given: Any = body.prompt
    prompts = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
    asked = body.ask(
        [RawPrompt(prompt, body.suffix or None) for prompt in prompts],
        logprobs=None if body.logprobs is False else body.logprobs,
    )
    return await exchange.answer(asked, _TextCompletionFormatter(body))


def error_body(refusal: APIError) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    details = {"message": str(refusal), "type": _ERROR_TYPES.get(refusal.status, kind)}
    return {"error": details | {"param": refusal.param, "code": refusal.code}}


class _ChoicesFormatter(ResponseFormatter):
    last_line = "data: [DONE]\n\n"
    prefix: str
    kinds: tuple[str, str]

    def __init__(self, body: _ChoicesBody) -> None:
        super().__init__(body.model)
        self._n, self._with_usage = body.n, body.stream_options.include_usage

    def failed(self, refusal: APIError) -> Frames:
        return [error_body(refusal)]

    def ended(self, answer: ChoiceState) -> Frames:
        yield self._chunk(answer, {}, answer.reason)
        if self._with_usage and all(each.reason for each in self.answers):
            yield self._body(self.kinds[1], []) | self._usage()

    def whole(self) -> Json:
        choices = [self._choice(each, self._said(each), each.reason) for each in self.answers]
        return self._body(self.kinds[0], choices) | self._usage()

    def _said(self, answer: ChoiceState) -> Json:
        raise NotImplementedError

    def _delta(self, delta: Json) -> Json:
        raise NotImplementedError

    def _logprobs(self, answer: ChoiceState, entries: list[Json]) -> Json:
        raise NotImplementedError

    def _chunk(self, answer: ChoiceState, delta: Json, reason: str | None = None) -> Json:
        return self._body(self.kinds[1], [self._choice(answer, self._delta(delta), reason)])

    def _choice(self, answer: ChoiceState, said: Json, reason: str | None) -> Json:
        entries = answer.unsent_logprobs()
        logprobs = self._logprobs(answer, entries) if entries else None
        return {"index": answer.index, **said, "logprobs": logprobs, "finish_reason": reason}

    def _body(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": f"{self.prefix}-{self.id}", "created": int(self.created), "model": self.model}
        return head | {"object": kind, "choices": choices}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        all_stats: list[Stats] = [answer.stats for answer in self.answers]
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


class _ChatFormatter(_ChoicesFormatter):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def opening(self) -> Frames:
        return [self._chunk(each, {"role": "assistant", "content": ""}) for each in self.answers]

    def opened(self, answer: ChoiceState, block: OutputBlock) -> Frames:
        if block.kind == "call":
            call = {"index": block.call} | generate_request.tool_call(block.id, block.name, "")
            yield self._chunk(answer, {"tool_calls": [call]})

    def grew(self, answer: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        if block.kind == "call":
            call = {"index": block.call, "function": {"arguments": piece}}
            return [self._chunk(answer, {"tool_calls": [call]})]
        return [self._chunk(answer, {_DELTAS[block.kind]: piece})]

    def _said(self, answer: ChoiceState) -> Json:
        calls = [
            generate_request.tool_call(block.id, block.name, block.text) for block in answer.calls
        ]
        more = {"reasoning_content": answer.said("reasoning"), "tool_calls": calls}
        message = {"role": "assistant", "content": answer.said("text") or (None if calls else "")}
        return {"message": message | {name: value for name, value in more.items() if value}}

    def _delta(self, delta: Json) -> Json:
        return {"delta": delta}

    def _logprobs(self, answer: ChoiceState, entries: list[Json]) -> Json:
        return {"content": entries}


class _TextCompletionFormatter(_ChoicesFormatter):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, body: _ChoicesBody) -> None:
        super().__init__(body)
        self._offsets: dict[int, int] = {}

    def grew(self, answer: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        return [self._chunk(answer, {"text": piece})]

    def _said(self, answer: ChoiceState) -> Json:
        return {"text": answer.said("text")}

    def _delta(self, delta: Json) -> Json:
        return {"text": ""} | delta

    def _logprobs(self, answer: ChoiceState, entries: list[Json]) -> Json:
        lengths, start = (len(e["token"]) for e in entries), self._offsets.get(answer.index, 0)
        *offsets, self._offsets[answer.index] = itertools.accumulate(lengths, initial=start)
        return {
            "tokens": [each["token"] for each in entries],
            "token_logprobs": [each["logprob"] for each in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in entries
            ],
            "text_offset": offsets,
        }
