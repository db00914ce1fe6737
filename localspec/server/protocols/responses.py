"""OpenAI's Responses API. A request has its whole history, or names the response before it."""

import itertools
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from localspec.server.api_error import OVERFLOW, APIError
from localspec.server.bodies import Items, Json, RequestObject, Tagged
from localspec.server.formatter import ChoiceState, Frames, OutputBlock, ResponseFormatter
from localspec.server.generate_request import GenerateRequest
from localspec.server.messages import allowed_tools, forced_tool, forget_reasoning, system_message
from localspec.server.protocols.fields import think_option
from localspec.server.protocols.openai import OpenAIBody, ResponseFormat
from localspec.server.protocols.responses_history import ResponseHistory, owner_of
from localspec.server.protocols.responses_items import (
    Input,
    ResponsesTool,
    messages_of,
    qualified_name,
)
from localspec.server.request_context import RequestContext
from localspec.server.response_store import ResponseStore
from localspec.server.security import offered_keys
from localspec.server.threads import in_thread

_LOGPROBS = "message.output_text.logprobs"
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class _ChosenTool(RequestObject):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""

    @property
    def qualified_name(self) -> str:
        return qualified_name(self.namespace, self.name)


class _AllowedTools(RequestObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[_ChosenTool]


class _TextSettings(RequestObject):
    neutral = RequestObject.neutral | {"verbosity": ("medium",)}
    format: ResponseFormat = ResponseFormat(type="text")


class _ReasoningSettings(RequestObject):
    neutral = RequestObject.neutral | {"mode": ("standard",), "experimental": ({},)}
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class _CacheOptions(RequestObject):
    prewarm: bool = False


class _ResponsesBody(OpenAIBody):
    neutral = OpenAIBody.neutral | {
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "context_management": ([],),
    }
    input: Input
    instructions: str = ""
    tools: Items[ResponsesTool] = Field(default_factory=list)
    tool_choice: Tagged[_ChosenTool | _AllowedTools] | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(default=None, ge=-1)
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    include: Items[str] = Field(default_factory=list)
    text: _TextSettings = _TextSettings()
    reasoning: _ReasoningSettings = _ReasoningSettings()
    prompt_cache_options: _CacheOptions = _CacheOptions()
    store: bool = True
    previous_response_id: str | None = None

    def ignored(self) -> Iterator[str]:
        if set(self.include) - {_LOGPROBS}:
            yield "include"
        yield from super().ignored()

    def members(self) -> Iterator[tuple[ResponsesTool | None, ResponsesTool]]:
        return (member for tool in self.tools for member in tool.members())

    def tool_options(self) -> Json:
        tools = [tool.translated(namespace) for namespace, tool in self.members()]
        choice: object = self.tool_choice
        if isinstance(choice, _AllowedTools):
            tools = allowed_tools(tools, [each.qualified_name for each in choice.tools])
            choice = choice.mode
        elif isinstance(choice, _ChosenTool):
            choice = forced_tool(choice.qualified_name)
        return {"tools": tools or None, "tool_choice": choice}

    def history(self, store: ResponseStore, keys: list[str]) -> ResponseHistory:
        owner, previous = owner_of(keys, self.cache_salt or ""), self.previous_response_id or ""
        return ResponseHistory(store, owner, previous, self.input, self.store)

    def messages(self, history: ResponseHistory) -> list[Json]:
        messages = list(messages_of(history.items))
        if self.reasoning.context == "current_turn":
            forget_reasoning(messages, after=1)
        return system_message(self.instructions) + messages


async def respond(context: RequestContext) -> Response:
    body = await context.read_body(_ResponsesBody)
    async with context.state.parsing:
        history = await in_thread(
            body.history, context.state.responses, offered_keys(context.request)
        )
    options = body.request_options(
        max_tokens=0 if body.prompt_cache_options.prewarm else body.max_output_tokens,
        json_schema=body.text.format.schema_option(),
        think=think_option(body.reasoning.effort),
        **body.tool_options(),
        parallel_tool_calls=body.parallel_tool_calls,
        logprobs=(body.top_logprobs or 0) if _LOGPROBS in body.include else body.top_logprobs,
    )
    request = GenerateRequest(
        body.model,
        [body.messages(history)],
        options,
        body.stream,
        keep_alive=body.keep_alive,
        instructions=body.text.format.instructions,
    )
    return await context.generate(request, _ResponsesFormatter(body, history))


class _ResponsesFormatter(ResponseFormatter):
    """The formatter of a response. Each block is an output item, which `history` keeps."""

    def __init__(self, body: _ResponsesBody, history: ResponseHistory) -> None:
        super().__init__(body.model)
        self._numbers, self._history = itertools.count(), history
        self._prewarms = body.prompt_cache_options.prewarm
        self._tools = {
            qualified_name(namespace.name if namespace else "", tool.name): (namespace, tool)
            for namespace, tool in body.members()
        }
        self._settings = body.model_dump(
            include={"instructions", "tool_choice", "parallel_tool_calls", "store"}
        ) | {
            "previous_response_id": body.previous_response_id,
            "truncation": body.truncation or "disabled",
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
        }
        self._logprobs: list[Json] = []
        # An item's id must not give away the response's, which opens the whole history.
        self._item_ids: dict[int, str] = defaultdict(lambda: uuid.uuid4().hex)

    def body(self) -> Json:
        [choice] = self.choices
        self._fresh_logprobs(choice)
        stats, cut = choice.stats, choice.reason == "length" and not self._prewarms
        output = [self._item(choice, block) for block in choice.blocks]
        self._history.keep(f"resp_{self.id}", output)
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": stats.prompt_tokens + stats.tokens,
        }
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": usage,
        }

    def on_stream_start(self) -> Frames:
        response = self._response("in_progress")
        return [self._frame(kind, response=response) for kind in ("created", "in_progress")]

    def on_block_start(self, choice: ChoiceState, block: OutputBlock) -> Frames:
        item = self._item(choice, block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield self._frame("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._item_frame(block, "content_part.added", part=self._part(block))

    def on_block_delta(self, choice: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        if self._is_custom(block):
            return ()  # Its text is known only once its JSON is whole.
        more = {"logprobs": self._fresh_logprobs(choice)} if block.kind == "text" else {}
        return [self._item_frame(block, f"{_STREAMS[block.kind]}.delta", delta=piece, **more)]

    def on_block_end(self, choice: ChoiceState, block: OutputBlock) -> Frames:
        done = f"{_STREAMS[block.kind]}.done"
        item = self._item(choice, block)
        if self._is_custom(block):
            yield self._item_frame(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._item_frame(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call":
            yield self._item_frame(block, done, arguments=block.text, name=block.name)
        else:
            yield self._item_frame(block, done, text=block.text, logprobs=self._logprobs)
            yield self._item_frame(block, "content_part.done", part=self._part(block))
        yield self._frame("output_item.done", output_index=block.index, item=item)

    def on_choice_end(self, choice: ChoiceState) -> Frames:
        response = self.body()
        return [self._frame(response["status"], response=response)]

    def on_error(self, error: APIError) -> Frames:
        code = OVERFLOW if error.code == OVERFLOW else "server_error"
        details = {"code": code, "message": str(error)}
        return [self._frame("failed", response=self._response("failed") | {"error": details})]

    def streams_error(self, error: APIError) -> bool:
        """A stream is where Codex learns that it must shorten its history."""
        return error.code == OVERFLOW

    def ping(self) -> str:
        """Codex takes a comment for silence."""
        return self.encode(self._frame("in_progress", response=self._response("in_progress")))

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self.id}", "object": "response", "created_at": int(self.created)}
        state: Json = {"model": self.model, "status": status, "error": None, "output": []}
        return head | state | self._settings

    def _item(self, choice: ChoiceState, block: OutputBlock) -> Json:
        if block.kind == "call":
            cut = block.arguments is None
        else:
            cut = choice.reason == "length" and block is choice.blocks[-1]
        item: Json = {"id": self._id(block), "status": "incomplete" if cut else "completed"}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        namespace, tool = self._tools.get(block.name, (None, None))
        item |= {"call_id": block.id, "name": tool.name if tool else block.name}
        item |= {"namespace": namespace.name} if namespace else {}
        if self._is_custom(block):
            text = (block.arguments or {}).get("input", block.text)
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, block: OutputBlock) -> bool:
        return block.name in self._tools and self._tools[block.name][1].type == "custom"

    def _part(self, block: OutputBlock) -> Json:
        more = {"annotations": [], "logprobs": list(self._logprobs)} if block.kind == "text" else {}
        return {"type": _STREAMS[block.kind], "text": block.text, **more}

    def _fresh_logprobs(self, choice: ChoiceState) -> list[Json]:
        fresh = choice.unsent_logprobs()
        self._logprobs += fresh
        return fresh

    def _id(self, block: OutputBlock) -> str:
        return f"{_PREFIXES[block.kind]}_{self._item_ids[block.index]}"

    def _item_frame(self, block: OutputBlock, kind: str, **fields: object) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index, "content_index": 0}
        return self._frame(kind, **place, **fields)

    def _frame(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
