"""Ollama's chat and generate, which stream as lines of JSON."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from localspec.api.internal import grow_context
from localspec.api.model import Model
from localspec.server import generate_request
from localspec.server.api_error import APIError
from localspec.server.bodies import Body, Items, Json, RequestObject
from localspec.server.formatter import ChoiceState, Frames, OutputBlock, ResponseFormatter, to_json
from localspec.server.generate_request import (
    GenerateRequest,
    RawPrompt,
    SamplingFields,
    TemplateVariables,
)
from localspec.server.names import ServedModel
from localspec.server.pool import KeepAlive
from localspec.server.protocols.openai_messages import FunctionTool
from localspec.server.request_context import RequestContext, json_response

_LOST_IMAGE = "[An image was shown here.]\n"


class _Function(RequestObject):
    name: str
    arguments: Json | str = Field(default_factory=dict)


class _Call(RequestObject):
    id: str = ""
    function: _Function


class _OllamaMessage(RequestObject):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field(default_factory=list)
    tool_calls: Items[_Call] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


class _OllamaOptions(SamplingFields):
    neutral = SamplingFields.neutral | {"penalize_newline": (True,)}
    num_ctx: int | None = None


class _OllamaBody(Body):
    neutral = Body.neutral | {"shift": (False,), "_debug_render_only": (False,)}
    stream: bool = True
    options: _OllamaOptions = _OllamaOptions()
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    truncate: bool | None = None
    cache_salt: str | None = None
    chat_template_kwargs: TemplateVariables | None = None
    keep_alive: KeepAlive = None

    def ask(
        self, prompt: list[Json] | RawPrompt, tools: Sequence[FunctionTool] = ()
    ) -> GenerateRequest:
        sampling = self.options
        if self.chat_template_kwargs:
            sampling = sampling.model_copy(
                update={"chat_template_kwargs": self.chat_template_kwargs}
            )
        options = sampling.sampling(
            json_schema={"type": "object"} if self.format == "json" else self.format or None,
            think=self.think,
            tools=[tool.translated() for tool in tools] or None,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            truncate=self.truncate,
            cache_salt=self.cache_salt,
        )
        return GenerateRequest(
            self.model,
            [prompt],
            options,
            self.stream,
            keep_alive=self.keep_alive,
            context=sampling.num_ctx,
        )


class _OllamaChatBody(_OllamaBody):
    messages: Items[_OllamaMessage] = Field(default_factory=list)
    tools: Items[FunctionTool] = Field(default_factory=list)

    def translated(self) -> Iterator[Json]:
        """Calls may have no ids, so a result answers the first open call of its tool."""
        unanswered: dict[str, str] = {}
        for turn, message in enumerate(self.messages):
            calls = {
                c.id or f"call_{turn}_{n}": c.function for n, c in enumerate(message.tool_calls)
            }
            answered = message.tool_call_id
            if message.role != "tool":
                unanswered = {id: function.name for id, function in calls.items()}
            else:
                fitting = (id for id, name in unanswered.items() if message.tool_name in ("", name))
                unanswered.pop(answered := answered or next(fitting, ""), None)
            yield {
                "role": message.role,
                "content": generate_request.content_of(
                    [*map(generate_request.inline_image_part, message.images), message.content]
                ),
                "reasoning_content": message.thinking,
                "tool_calls": [
                    generate_request.tool_call(id, f.name, f.arguments) for id, f in calls.items()
                ],
                "tool_call_id": answered,
            }


class _OllamaGenerateBody(_OllamaBody):
    neutral = _OllamaBody.neutral | {
        "template": ("",),
        "width": (0,),
        "height": (0,),
        "steps": (0,),
    }
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Items[str] = Field(default_factory=list)
    context: Items[int] = Field(default_factory=list)

    def history(self) -> list[Json]:
        """The system prompt and the turns before this one. `context` is the bytes of their JSON."""
        try:
            earlier = _OllamaChatBody.parse(bytes(self.context) or b"{}").messages
        except (ValueError, APIError):
            advice = "Send back the one that the last reply gave, or use /api/chat."
            raise APIError(400, f"`context` is not this server's. {advice}", "context") from None
        kept = [each for each in earlier if not (self.system and each.role == "system")]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + [{"role": each.role, "content": each.content} for each in kept]


async def chat(exchange: RequestContext) -> Response:
    body = await exchange.body(_OllamaChatBody)
    writer = _Chat(body.model)
    if not body.messages:
        return await _load(exchange, body, writer)
    return await exchange.answer(body.ask(list(body.translated()), body.tools), writer)


async def generate(exchange: RequestContext) -> Response:
    body = await exchange.body(_OllamaGenerateBody)
    if not (body.prompt or body.suffix or body.images):
        return await _load(exchange, body, _OllamaFormatter(body.model))
    if body.raw or body.suffix:
        for name in "images", "system", "context":
            if getattr(body, name):
                advice = "Leave it out, or `raw` and `suffix`."
                raise APIError(400, f"`{name}` needs the chat template. {advice}", name)
        asked = body.ask(RawPrompt(body.prompt, body.suffix or None))
        return await exchange.answer(asked, _OllamaFormatter(body.model))
    history, content = (
        body.history(),
        generate_request.content_of(
            [*map(generate_request.inline_image_part, body.images), body.prompt]
        ),
    )
    asked = body.ask([*history, {"role": "user", "content": content}])
    history.append({"role": "user", "content": _LOST_IMAGE * len(body.images) + body.prompt})
    return await exchange.answer(asked, _Generated(body.model, history))


def error_body(refusal: APIError) -> Json:
    return {"error": str(refusal)}


async def _load(
    exchange: RequestContext, body: _OllamaBody, writer: "_OllamaFormatter"
) -> Response:
    """A request without a prompt only loads its model, or with a `keep_alive` of 0 unloads it."""

    def grow(model: Model, named: ServedModel) -> None:
        if body.options.num_ctx and not named.file.info.unfit:
            grow_context(model, body.options.num_ctx)

    if (keep_alive := body.keep_alive) == 0:
        await exchange.pool.release(await exchange.pool.find(body.model))
    else:
        await exchange.call(body.model, grow, keep_alive)
    reason = "unload" if keep_alive == 0 else "load"
    return json_response(writer.frame() | {"done": True, "done_reason": reason})


class _OllamaFormatter(ResponseFormatter):
    media_type = "application/x-ndjson"
    calls_in_pieces = False

    def whole(self) -> Json:
        [answer] = self.answers
        said = self.frame(answer.said("text"), answer.said("reasoning"), answer.calls)
        return said | self._ending(answer)

    def grew(self, answer: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        if block.kind != "call":
            frame = self.frame(piece) if block.kind == "text" else self.frame(thinking=piece)
            yield frame | _logprobs(answer)

    def closed(self, answer: ChoiceState, block: OutputBlock) -> Frames:
        """Arguments are objects here, so a call is sent whole."""
        return [self.frame(calls=[block])] if block.kind == "call" else []

    def ended(self, answer: ChoiceState) -> Frames:
        return [self.frame() | self._ending(answer)]

    def failed(self, refusal: APIError) -> Frames:
        return [error_body(refusal)]

    def line(self, frame: Json) -> str:
        return to_json(frame) + "\n"

    def ping(self) -> str:
        return self.line(self.frame())

    def frame(self, text: str = "", thinking: str = "", calls: Sequence[OutputBlock] = ()) -> Json:
        head = {"model": self.model, "created_at": datetime.now(UTC).isoformat(), "done": False}
        return head | self._said(text, {"thinking": thinking} if thinking else {}, calls)

    def _said(self, text: str, thinking: Json, calls: Sequence[OutputBlock]) -> Json:
        return {"response": text} | thinking

    def _ending(self, answer: ChoiceState) -> Json:
        stats = answer.stats
        seconds = {
            "total_duration": time.time() - self.created,
            "prompt_eval_duration": stats.first_token_seconds,
            # Clients divide by this for the speed, and the first token is not in `decode_seconds`.
            "eval_duration": stats.tokens / (stats.tokens_per_second or math.inf),
        }
        return {
            "done": True,
            "done_reason": "length" if answer.reason == "length" else "stop",
            "prompt_eval_count": stats.prompt_tokens,
            "eval_count": stats.tokens,
            **{name: max(1, int(value * 1e9)) for name, value in seconds.items()},
            **_logprobs(answer),
        }


class _Generated(_OllamaFormatter):
    """Ends with a `context`, which Ollama defines only as an encoding of the conversation."""

    def __init__(self, model: str, history: list[Json]) -> None:
        super().__init__(model)
        self._history = history

    def _ending(self, answer: ChoiceState) -> Json:
        messages = [*self._history, {"role": "assistant", "content": answer.said("text")}]
        encoded = json.dumps({"messages": messages}, ensure_ascii=False).encode(errors="replace")
        return super()._ending(answer) | {"context": list(encoded)}


class _Chat(_OllamaFormatter):
    def _said(self, text: str, thinking: Json, calls: Sequence[OutputBlock]) -> Json:
        whole = [
            {"id": c.id, "function": {"index": c.call, "name": c.name, "arguments": arguments}}
            for c in calls
            if (arguments := c.arguments) is not None
        ]
        message = {"role": "assistant", "content": text} | thinking
        return {"message": message | ({"tool_calls": whole} if whole else {})}


def _logprobs(answer: ChoiceState) -> Json:
    entries = answer.unsent_logprobs()
    return {"logprobs": entries} if entries else {}
