"""Anthropic's Messages API."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import Response

from localspec.api.model import Model
from localspec.errors import ContextError
from localspec.server import ask
from localspec.server.answer import Answer, Block, Frames, Writer
from localspec.server.ask import Ask, Generating
from localspec.server.bodies import Items, Json, Parts, Shape
from localspec.server.dialects.openai import Format
from localspec.server.exchange import Exchange
from localspec.server.names import Named
from localspec.server.refusal import OVERFLOW, Refusal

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
_BILLING = "x-anthropic-billing-header"


class _Text(Shape):
    type: Literal["text"]
    text: str


class _Source(Shape):
    type: Literal["base64"]
    data: str


class _Image(Shape):
    type: Literal["image"]
    source: _Source


class _Reference(_Text):
    """What a search for tools has found. Every tool is offered anyway, so its name will do."""

    type: Literal["tool_reference"]  # type: ignore[assignment]
    text: str = Field(alias="tool_name")


class _Thinking(Shape):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _Use(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field(default_factory=dict)


class _Result(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts[Annotated[_Text | _Reference | _Image, Field(discriminator="type")]] = Field(
        default_factory=list
    )


class _Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Parts[
        Annotated[_Text | _Image | _Thinking | _Use | _Result, Field(discriminator="type")]
    ]

    def translated(self) -> Iterator[Json]:
        """Results of calls are parts of a user's turn here, and messages of their own for us."""
        blocks = self.content
        results = [block for block in blocks if isinstance(block, _Result)]
        for result in results:
            content = _content(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if results and len(results) == len(blocks):
            return
        uses = [block for block in blocks if isinstance(block, _Use)]
        yield {
            "role": self.role,
            "content": _content([block for block in blocks if isinstance(block, _Text | _Image)]),
            "reasoning_content": "".join(b.thinking for b in blocks if isinstance(b, _Thinking)),
            "tool_calls": [ask.call(use.id, use.name, use.input) for use in uses],
        }


def _content(blocks: Sequence[_Text | _Image]) -> str | list[Json]:
    return ask.content_of(
        b.text if isinstance(b, _Text) else ask.inline(b.source.data) for b in blocks
    )


class _Tool(Shape):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: Json | None = None


class _Choice(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingSettings(Shape):
    type: str


class _Output(Shape):
    effort: str | None = None
    format: Format | None = None


class _Body(Generating):
    messages: Items[_Message] = Field(min_length=1)
    system: Parts[_Text] = Field(default_factory=list)
    stop_sequences: Items[str] | None = None
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: _Choice = _Choice(type="auto")
    thinking: _ThinkingSettings | None = None
    output_config: _Output = _Output()
    output_format: Format | None = None

    def ignored(self) -> Iterator[str]:
        yield from (f"tools.{tool.type}" for tool in self.tools if tool.type != "custom")
        yield from super().ignored()

    def ask(self) -> Ask:
        system = "\n".join(part.text for part in self.system if not part.text.startswith(_BILLING))
        messages = [{"role": "system", "content": system}] if system else []
        messages += itertools.chain.from_iterable(each.translated() for each in self.messages)
        # Those of any other type are run or defined by Anthropic.
        tools = [t for t in self.tools if t.type == "custom"]
        choice, output = self.tool_choice, self.output_config
        choices = {"any": "required", "tool": ask.forced(choice.name)}
        wanted = output.format or self.output_format
        options = self.sampling(
            stop=self.stop_sequences,
            tools=[ask.tool(t.name, t.description, t.input_schema) for t in tools] or None,
            tool_choice=choices.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            think=self.thinking and self.thinking.type != "disabled" and (output.effort or True),
            json_schema=wanted and wanted.wanted(),
            truncate=False,
        )
        # As at Anthropic, a model thinks only when it is asked to.
        return Ask(self.model, [messages], options, self.stream, defaults={"think": False})


async def messages(exchange: Exchange) -> Response:
    body = await exchange.body(_Body)
    return await exchange.answer(body.ask(), _Writer(body.model))


async def count_tokens(exchange: Exchange) -> Json:
    asked = (await exchange.body(_Body)).ask()

    def count(model: Model, named: Named) -> int:
        try:
            return next(asked.start(model, named.preset, False)).stats.prompt_tokens
        except ContextError as overflow:
            return overflow.tokens

    return {"input_tokens": await exchange.call(asked.model, count)}


def error(refusal: Refusal) -> Json:
    # Claude Code shortens its history when it reads these words.
    message = f"prompt is too long. {refusal}" if refusal.code == OVERFLOW else str(refusal)
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class _Writer(Writer):
    def whole(self) -> Json:
        [answer] = self.answers
        blocks = [b for b in answer.blocks if b.kind != "call" or b.arguments is not None]
        return self._message(answer) | {"content": list(map(_block, blocks))} | _stop(answer)

    def opening(self) -> Frames:
        return [{"type": "message_start", "message": self._message(self.answers[0])}]

    def opened(self, answer: Answer, block: Block) -> Frames:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def grew(self, answer: Answer, block: Block, piece: str) -> Frames:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: piece}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, answer: Answer, block: Block) -> Frames:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": ""}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, answer: Answer) -> Frames:
        yield {"type": "message_delta", "delta": _stop(answer), "usage": _usage(answer)}
        yield {"type": "message_stop"}

    def failed(self, refusal: Refusal) -> Json:
        return error(refusal)

    def ping(self) -> str:
        return self.line({"type": "ping"})

    def _message(self, answer: Answer) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return head | empty | {"usage": _usage(answer)}


def _block(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": block.arguments or {}}


def _stop(answer: Answer) -> Json:
    ending = "stop_sequence" if answer.stop else "end_turn"
    reasons = {"tool_calls": "tool_use", "length": "max_tokens"}
    return {"stop_reason": reasons.get(answer.reason or "", ending), "stop_sequence": answer.stop}


def _usage(answer: Answer) -> Json:
    stats = answer.stats
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.tokens,
    }
