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
from localspec.server.api_error import APIError
from localspec.server.bodies import Body, Items, Json, RequestObject
from localspec.server.formatter import ChoiceState, Frames, OutputBlock, ResponseFormatter, to_json
from localspec.server.generate_request import GenerateRequest, RawPrompt
from localspec.server.messages import content_of, inline_image_part, system_message, tool_call
from localspec.server.names import ServedModel
from localspec.server.pool import KeepAlive
from localspec.server.protocols.fields import SamplingFields, TemplateVariables
from localspec.server.protocols.openai_messages import FunctionCall, FunctionTool
from localspec.server.request_context import RequestContext, json_response

_LOST_IMAGE = "[An image was shown here.]\n"


class _OllamaToolCall(RequestObject):
    id: str = ""
    function: FunctionCall


class _OllamaMessage(RequestObject):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field(default_factory=list)
    tool_calls: Items[_OllamaToolCall] = Field(default_factory=list)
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

    def to_request(
        self, prompt: list[Json] | RawPrompt, tools: Sequence[FunctionTool] = ()
    ) -> GenerateRequest:
        fields = self.options
        if self.chat_template_kwargs:
            fields = fields.model_copy(update={"chat_template_kwargs": self.chat_template_kwargs})
        options = fields.request_options(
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
            context=fields.num_ctx,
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
                answered = answered or next(fitting, "")
                unanswered.pop(answered, None)
            yield {
                "role": message.role,
                "content": _content(message.content, message.images),
                "reasoning_content": message.thinking,
                "tool_calls": [tool_call(id, f.name, f.arguments) for id, f in calls.items()],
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
        turns = [{"role": each.role, "content": each.content} for each in kept]
        return system_message(self.system) + turns


async def chat(context: RequestContext) -> Response:
    body = await context.read_body(_OllamaChatBody)
    formatter = _OllamaFormatter(body.model, is_chat=True)
    if not body.messages:
        return await _load_or_unload(context, body, formatter)
    return await context.generate(body.to_request(list(body.translated()), body.tools), formatter)


async def generate(context: RequestContext) -> Response:
    body = await context.read_body(_OllamaGenerateBody)
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(context, body, _OllamaFormatter(body.model))
    if body.raw or body.suffix:
        for name in "images", "system", "context":
            if getattr(body, name):
                advice = "Leave it out, or `raw` and `suffix`."
                raise APIError(400, f"`{name}` needs the chat template. {advice}", name)
        request = body.to_request(RawPrompt(body.prompt, body.suffix or None))
        return await context.generate(request, _OllamaFormatter(body.model))
    history, content = body.history(), _content(body.prompt, body.images)
    request = body.to_request([*history, {"role": "user", "content": content}])
    history.append({"role": "user", "content": _LOST_IMAGE * len(body.images) + body.prompt})
    return await context.generate(request, _OllamaFormatter(body.model, history=history))


def error_body(error: APIError) -> Json:
    return {"error": str(error)}


async def _load_or_unload(
    context: RequestContext, body: _OllamaBody, formatter: "_OllamaFormatter"
) -> Response:
    """A request without a prompt only loads its model, or with a `keep_alive` of 0 unloads it."""

    def grow(model: Model, served: ServedModel) -> None:
        if body.options.num_ctx and not served.file.info.unfit:
            grow_context(model, body.options.num_ctx)

    if (keep_alive := body.keep_alive) == 0:
        await context.pool.release(await context.pool.find(body.model))
    else:
        await context.call(body.model, grow, keep_alive)
    reason = "unload" if keep_alive == 0 else "load"
    return json_response(formatter.frame() | {"done": True, "done_reason": reason})


def _content(text: str, images: list[str]) -> str | list[Json]:
    return content_of([*map(inline_image_part, images), text])


class _OllamaFormatter(ResponseFormatter):
    """The formatter of `/api/chat` and `/api/generate`.

    With a `history` it ends with a `context`, which Ollama defines only as encoding the turns.
    """

    media_type = "application/x-ndjson"
    calls_in_pieces = False
    error_body = error_body

    def __init__(self, model: str, is_chat: bool = False, history: Sequence[Json] = ()) -> None:
        super().__init__(model)
        self._is_chat, self._history = is_chat, history

    def body(self) -> Json:
        [choice] = self.choices
        frame = self.frame(choice.text_of("text"), choice.text_of("reasoning"), choice.calls)
        return frame | self._summary(choice)

    def on_block_delta(self, choice: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        if block.kind != "call":
            frame = self.frame(piece) if block.kind == "text" else self.frame(thinking=piece)
            yield frame | _logprobs(choice)

    def on_block_end(self, choice: ChoiceState, block: OutputBlock) -> Frames:
        """Arguments are objects here, so a call is sent whole."""
        return [self.frame(calls=[block])] if block.kind == "call" else []

    def on_choice_end(self, choice: ChoiceState) -> Frames:
        return [self.frame() | self._summary(choice)]

    def encode(self, frame: Json) -> str:
        return to_json(frame) + "\n"

    def ping(self) -> str:
        return self.encode(self.frame())

    def frame(self, text: str = "", thinking: str = "", calls: Sequence[OutputBlock] = ()) -> Json:
        head = {"model": self.model, "created_at": datetime.now(UTC).isoformat(), "done": False}
        reasoning = {"thinking": thinking} if thinking else {}
        if not self._is_chat:
            return head | {"response": text} | reasoning
        complete = [
            {"id": c.id, "function": {"index": c.call, "name": c.name, "arguments": arguments}}
            for c in calls
            if (arguments := c.arguments) is not None
        ]
        message = {"role": "assistant", "content": text} | reasoning
        return head | {"message": message | ({"tool_calls": complete} if complete else {})}

    def _summary(self, choice: ChoiceState) -> Json:
        stats = choice.stats
        seconds = {
            "total_duration": time.time() - self.created,
            "prompt_eval_duration": stats.first_token_seconds,
            # Clients divide by this for the speed, and the first token is not in `decode_seconds`.
            "eval_duration": stats.tokens / (stats.tokens_per_second or math.inf),
        }
        summary: Json = {
            "done": True,
            "done_reason": "length" if choice.reason == "length" else "stop",
            "prompt_eval_count": stats.prompt_tokens,
            "eval_count": stats.tokens,
            **{name: max(1, int(value * 1e9)) for name, value in seconds.items()},
        }
        if self._history:
            messages = [*self._history, {"role": "assistant", "content": choice.text_of("text")}]
            text = json.dumps({"messages": messages}, ensure_ascii=False)
            summary["context"] = list(text.encode(errors="replace"))
        return summary | _logprobs(choice)


def _logprobs(choice: ChoiceState) -> Json:
    entries = choice.unsent_logprobs()
    return {"logprobs": entries} if entries else {}
