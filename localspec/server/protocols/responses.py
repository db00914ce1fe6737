"""OpenAI's Responses API, without conversations: a client sends the whole history each time."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import Response

from localspec.server import generate_request
from localspec.server.api_error import OVERFLOW, APIError
from localspec.server.bodies import Items, Json, RequestObject
from localspec.server.formatter import ChoiceState, Frames, OutputBlock, ResponseFormatter
from localspec.server.generate_request import GenerateRequest
from localspec.server.protocols.openai import OpenAIBody, ResponseFormat
from localspec.server.protocols.responses_items import (
    Input,
    Item,
    ItemReference,
    ResponsesTool,
    messages_of,
    qualified_name,
)
from localspec.server.recent import RecentItems
from localspec.server.request_context import RequestContext

_LOGPROBS = "message.output_text.logprobs"
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class _ResponsesNamedTool(RequestObject):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class _ResponsesAllowedTools(RequestObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[_ResponsesNamedTool]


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
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "context_management": ([],),
    }
    input: Input
    instructions: str = ""
    tools: Items[ResponsesTool] = Field(default_factory=list)
    tool_choice: (
        Annotated[_ResponsesNamedTool | _ResponsesAllowedTools, Field(discriminator="type")]
        | Literal["auto", "none", "required"]
    ) = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(default=None, ge=-1)
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    include: Items[str] = Field(default_factory=list)
    text: _TextSettings = _TextSettings()
    reasoning: _ReasoningSettings = _ReasoningSettings()
    prompt_cache_options: _CacheOptions = _CacheOptions()
    store: bool = True

    def ignored(self) -> Iterator[str]:
        yield from ["include"] if set(self.include) - {_LOGPROBS} else ()
        yield from super().ignored()

    def members(self) -> Iterator[tuple[ResponsesTool | None, ResponsesTool]]:
        return (member for tool in self.tools for member in tool.members())

    def offer(self) -> Json:
        tools, choice = [tool.translated(space) for space, tool in self.members()], self.tool_choice
        if isinstance(choice, _ResponsesAllowedTools):
            tools = generate_request.among(
                tools, [qualified_name(each.namespace, each.name) for each in choice.tools]
            )
            return {"tools": tools or None, "tool_choice": choice.mode}
        chosen = (
            choice
            if isinstance(choice, str)
            else generate_request.forced_tool(qualified_name(choice.namespace, choice.name))
        )
        return {"tools": tools or None, "tool_choice": chosen}

    def messages(self, recent: RecentItems) -> list[Json]:
        messages = list(messages_of(_resolved(item, recent) for item in self.input))
        if self.reasoning.context == "current_turn":
            generate_request.forget_reasoning(messages, after=1)
        return [{"role": "system", "content": self.instructions}] * bool(
            self.instructions
        ) + messages


def _resolved(item: Item | ItemReference, recent: RecentItems) -> Item:
    if not isinstance(item, ItemReference):
        return item
    if not (found := recent.get(item.id)):
        raise APIError(
            400,
            f"The `item_reference` {item.id!r:.80} is not among the server's recent items. Send "
            "`store: false`, and the items themselves.",
            "input",
        )
    return _resolved(_ResponsesBody.model_validate({"input": [found]}).input[0], recent)


async def respond(exchange: RequestContext) -> Response:
    body, recent = await exchange.body(_ResponsesBody), exchange.service.recent
    options = body.sampling(
        max_tokens=0 if body.prompt_cache_options.prewarm else body.max_output_tokens,
        json_schema=body.text.format.wanted(),
        think=generate_request.effort_of(body.reasoning.effort),
        **body.offer(),
        parallel_tool_calls=body.parallel_tool_calls,
        logprobs=(body.top_logprobs or 0) if _LOGPROBS in body.include else body.top_logprobs,
    )
    asked = GenerateRequest(
        body.model,
        [body.messages(recent)],
        options,
        body.stream,
        keep_alive=body.keep_alive,
        instructions=body.text.format.instructions,
    )
    return await exchange.answer(asked, _ResponsesFormatter(body, recent if body.store else None))


class _ResponsesFormatter(ResponseFormatter):
    def __init__(self, body: _ResponsesBody, recent: RecentItems | None) -> None:
        super().__init__(body.model)
        self._numbers, self._recent = itertools.count(), recent
        self._prewarms = body.prompt_cache_options.prewarm
        self._tools = {
            qualified_name(space.name if space else "", tool.name): (space, tool)
            for space, tool in body.members()
        }
        self._settings = body.model_dump(
            include={"instructions", "tool_choice", "parallel_tool_calls", "store"}
        ) | {
            "truncation": body.truncation or "disabled",
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
        }
        self._logprobs: list[Json] = []

    def whole(self) -> Json:
        [answer] = self.answers
        self._fresh_logprobs(answer)
        stats, cut = answer.stats, answer.reason == "length" and not self._prewarms
        output = [self._item(answer, block) for block in answer.blocks]
        if self._recent:
            for item in output:
                self._recent.add(item)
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

    def opening(self) -> Frames:
        response = self._response("in_progress")
        return [self._frame(kind, response=response) for kind in ("created", "in_progress")]

    def opened(self, answer: ChoiceState, block: OutputBlock) -> Frames:
        item = self._item(answer, block) | {"status": "in_progress"}
        item |= {} if block.kind == "call" else {"content": []}
        yield self._frame("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def grew(self, answer: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        if self._is_custom(block):
            return ()  # Its text is known only once its JSON is whole.
        more = {"logprobs": self._fresh_logprobs(answer)} if block.kind == "text" else {}
        return [self._about(block, f"{_STREAMS[block.kind]}.delta", delta=piece, **more)]

    def closed(self, answer: ChoiceState, block: OutputBlock) -> Frames:
        done = f"{_STREAMS[block.kind]}.done"
        item = self._item(answer, block)
        if self._is_custom(block):
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call":
            yield self._about(block, done, arguments=block.text, name=block.name)
        else:
            yield self._about(block, done, text=block.text, logprobs=self._logprobs)
            yield self._about(block, "content_part.done", part=self._part(block))
        yield self._frame("output_item.done", output_index=block.index, item=item)

    def ended(self, answer: ChoiceState) -> Frames:
        response = self.whole()
        return [self._frame(response["status"], response=response)]

    def failed(self, refusal: APIError) -> Frames:
        code = OVERFLOW if refusal.code == OVERFLOW else "server_error"
        error = {"code": code, "message": str(refusal)}
        return [self._frame("failed", response=self._response("failed") | {"error": error})]

    def streams(self, refusal: APIError) -> bool:
        """That is where Codex learns that it must shorten its history."""
        return refusal.code == OVERFLOW

    def ping(self) -> str:
        """Codex takes a comment for silence."""
        return self.line(self._frame("in_progress", response=self._response("in_progress")))

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self.id}", "object": "response", "created_at": int(self.created)}
        state: Json = {"model": self.model, "status": status, "error": None, "output": []}
        return head | state | self._settings

    def _item(self, answer: ChoiceState, block: OutputBlock) -> Json:
        cut = answer.reason == "length" and block is answer.blocks[-1]
        cut = block.arguments is None if block.kind == "call" else cut
        item: Json = {"id": self._id(block), "status": "incomplete" if cut else "completed"}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        space, tool = self._tools.get(block.name, (None, None))
        item |= {"call_id": block.id, "name": tool.name if tool else block.name}
        item |= {"namespace": space.name} if space else {}
        if self._is_custom(block):
            text = (block.arguments or {}).get("input", block.text)
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, block: OutputBlock) -> bool:
        return block.name in self._tools and self._tools[block.name][1].type == "custom"

    def _part(self, block: OutputBlock) -> Json:
        more = {"annotations": [], "logprobs": list(self._logprobs)} if block.kind == "text" else {}
        return {"type": _STREAMS[block.kind], "text": block.text, **more}

    def _fresh_logprobs(self, answer: ChoiceState) -> list[Json]:
        fresh = answer.unsent_logprobs()
        self._logprobs += fresh
        return fresh

    def _id(self, block: OutputBlock) -> str:
        return f"{_PREFIXES[block.kind]}_{self.id}{block.index}"

    def _about(self, block: OutputBlock, kind: str, **fields: object) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index, "content_index": 0}
        return self._frame(kind, **place, **fields)

    def _frame(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
