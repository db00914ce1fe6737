"""Anthropic's Messages API."""

import re
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from localspec.api.model import Model
from localspec.errors import ContextError
from localspec.server.api_error import OVERFLOW, APIError
from localspec.server.bodies import Items, Json, Parts, RequestObject
from localspec.server.calls import InvalidCallError
from localspec.server.formatter import ChoiceState, Frames, OutputBlock, ResponseFormatter
from localspec.server.generate_request import GenerateRequest
from localspec.server.messages import TextPart, forced_tool, forget_reasoning, system_message
from localspec.server.names import ServedModel
from localspec.server.protocols.anthropic_messages import (
    AnthropicMessage,
    AnthropicTool,
    offered_tools,
    signature_of,
)
from localspec.server.protocols.fields import GenerateBody
from localspec.server.protocols.openai import ResponseFormat
from localspec.server.request_context import RequestContext

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
# Claude Code starts its system prompt with a line that differs each time, which no cache survives.
# Some of its versions end the line's last field with the instructions, and no line break.
_BILLING = re.compile(r"(?m)^x-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)* *\r?\n?")


class _MessagesToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingSettings(RequestObject):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str = "summarized"


class _OutputConfig(RequestObject):
    neutral = RequestObject.neutral | {"task_budget": ()}
    effort: str | None = None
    format: ResponseFormat | None = None


class _KeptTurns(RequestObject):
    type: Literal["thinking_turns", "all"]
    value: int = Field(default=1, ge=1)


class _ClearThinking(RequestObject):
    type: Literal["clear_thinking_20251015"]
    keep: _KeptTurns | Literal["all"] = _KeptTurns(type="thinking_turns")


class _ContextManagement(RequestObject):
    edits: Items[_ClearThinking] = Field(default_factory=list)


class _MessagesBody(GenerateBody):
    neutral = GenerateBody.neutral | {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "thread": (),
    }
    messages: Items[AnthropicMessage] = Field(min_length=1)
    system: Parts[TextPart] = Field(default_factory=list)
    stop_sequences: Items[str] | None = None
    tools: Items[AnthropicTool] = Field(default_factory=list)
    tool_choice: _MessagesToolChoice = _MessagesToolChoice(type="auto")
    thinking: _ThinkingSettings | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: ResponseFormat | None = None
    context_management: _ContextManagement = _ContextManagement()

    def to_request(self) -> GenerateRequest:
        choice, thinking = self.tool_choice, self.thinking
        translations = {"any": "required", "tool": forced_tool(choice.name)}
        format = self.output_config.format or self.output_format
        efforts = [self.output_config.effort, *(m.output_config.effort for m in self.messages)]
        thinks = thinking and thinking.type in ("enabled", "adaptive")
        options = self.request_options(
            stop=self.stop_sequences,
            tools=[tool.translated() for tool in offered_tools(self.tools, self.messages)] or None,
            tool_choice=translations.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            think=thinks and next(filter(None, reversed(efforts)), True),
            thinking_budget=thinking and thinking.budget_tokens,
            json_schema=format and format.schema_option(),
        )
        # As at Anthropic, a model thinks only when it is asked to.
        return GenerateRequest(
            self.model, [self._messages()], options, self.stream, defaults={"think": False}
        )

    def _messages(self) -> list[Json]:
        texts = (_BILLING.sub("", part.text) for part in self.system)
        messages = system_message("\n".join(filter(None, texts)))
        last_user = max((at for at, m in enumerate(self.messages) if m.role == "user"), default=0)
        for at, message in enumerate(self.messages):
            if message.clear_at == "never" or at >= last_user:
                messages += message.translated()
        for edit in self.context_management.edits:
            if edit.keep != "all" and edit.keep.type != "all":
                # After a tool's result, the assistant's last turn is the one under way.
                mid_turn = not messages or messages[-1]["role"] == "tool"
                forget_reasoning(messages, after=edit.keep.value + (0 if mid_turn else 1))
        return messages


async def messages(context: RequestContext) -> Response:
    body = await context.read_body(_MessagesBody)
    request = body.to_request()
    omits = bool(body.thinking and body.thinking.display == "omitted")
    return await context.generate(request, _MessagesFormatter(request, omits))


async def count_tokens(context: RequestContext) -> Json:
    request = (await context.read_body(_MessagesBody)).to_request()

    def count(model: Model, served: ServedModel) -> int:
        read = request.with_files_read(model, lambda: context.abandoned)
        try:
            return next(read.start(model, served.preset, False)).stats.prompt_tokens
        except ContextError as overflow:
            return overflow.tokens

    return {"input_tokens": await context.call(request.model, count)}


def error_body(error: APIError) -> Json:
    message = str(error)
    if error.code == OVERFLOW:
        # Claude Code shortens its history when it reads these words, and by their difference.
        most = error.context - 1
        message = f"prompt is too long: {error.tokens} tokens > {most} maximum. {message}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class _MessagesFormatter(ResponseFormatter):
    """The formatter of a message. With `omits_thinking`, reasoning goes in its signature."""

    error_body = error_body

    def __init__(self, request: GenerateRequest, omits_thinking: bool) -> None:
        super().__init__(request.model)
        functions = (tool["function"] for tool in request.options.get("tools", ()))
        self._strict = {function["name"] for function in functions if function.get("strict")}
        self._limit, self._omits_thinking = request.options.get("max_tokens"), omits_thinking

    def body(self) -> Json:
        [choice] = self.choices
        blocks = [b for b in choice.blocks if b.kind != "call" or b.arguments is not None]
        content = {"content": list(map(self._block, blocks))}
        return self._message(choice) | content | self._stop(choice)

    def on_stream_start(self) -> Frames:
        return [{"type": "message_start", "message": self._message(self.choices[0])}]

    def on_block_start(self, choice: ChoiceState, block: OutputBlock) -> Frames:
        empty = self._block(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def on_block_delta(self, choice: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        if block.kind == "reasoning" and self._omits_thinking:
            return
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: piece}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def on_block_end(self, choice: ChoiceState, block: OutputBlock) -> Frames:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._block(block)["signature"]}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def on_choice_end(self, choice: ChoiceState) -> Frames:
        yield {"type": "message_delta", "delta": self._stop(choice), "usage": _usage(choice)}
        yield {"type": "message_stop"}

    def on_error(self, error: APIError) -> Frames:
        """Only a strict tool has a stop reason for a call that does not fit it."""
        if isinstance(error, InvalidCallError) and self._broke_schema(self.choices[0]):
            [choice] = self.choices
            return [*self.on_block_end(choice, choice.blocks[-1]), *self.on_choice_end(choice)]
        return super().on_error(error)

    def ping(self) -> str:
        return self.encode({"type": "ping"})

    def _message(self, choice: ChoiceState) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return head | empty | {"usage": _usage(choice)}

    def _block(self, block: OutputBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            arguments = block.arguments or {}
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
        if self._omits_thinking and block.text:
            return {"type": "thinking", "thinking": "", "signature": signature_of(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": ""}

    def _stop(self, choice: ChoiceState) -> Json:
        if choice.reason == "length":
            within_limit = self._limit is not None and choice.stats.tokens < self._limit
            reason = "model_context_window_exceeded" if within_limit else "max_tokens"
        elif self._broke_schema(choice):
            reason = "schema_enforcement_failed"
        elif choice.reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if choice.stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": choice.stop}

    def _broke_schema(self, choice: ChoiceState) -> bool:
        return any(call.name in self._strict for call in choice.filter.invalid)


def _usage(choice: ChoiceState) -> Json:
    stats = choice.stats
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.tokens,
    }
