"""OpenAI's Responses API, without stored state: a client sends the whole history each time."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from localspec.server import ask
from localspec.server.answer import Answer, Block, Frames, Writer
from localspec.server.ask import Ask, Generating
from localspec.server.bodies import Items, Json, Parts, Shape
from localspec.server.dialects.openai import Format
from localspec.server.exchange import Exchange
from localspec.server.refusal import OVERFLOW, Refusal

_LOGPROBS = "message.output_text.logprobs"
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class _Text(Shape):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _Image(Shape):
    type: Literal["input_image"]
    image_url: str


_Content = Parts[Annotated[_Text | _Image, Field(discriminator="type")]]


class _Message(Shape):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(Shape):
    type: Literal["reasoning"]
    content: Parts[_Text] = Field(default_factory=list)
    summary: Parts[_Text] = Field(default_factory=list)


class _Call(Shape):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = "{}"


class _Output(Shape):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


def _as_items(given: object) -> object:
    """A string is a user's message, and an item without a type is a message too."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


_Item = Annotated[_Message | _Reasoning | _Call | _Output, Field(discriminator="type")]


class _Tool(Shape):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json | None = None
    tools: "Items[_Tool]" = Field(default_factory=list)


class _Choice(Shape):
    type: Literal["function"]
    name: str


class _TextSettings(Shape):
    format: Format = Format(type="text")


class _ReasoningSettings(Shape):
    effort: str | None = None


class _Body(Generating):
    neutral = Generating.neutral | {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
    }
    input: Annotated[Items[_Item], BeforeValidator(_as_items)]
    instructions: str = ""
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: _Choice | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    top_logprobs: int | None = None
    include: Items[str] = Field(default_factory=list)
    text: _TextSettings = _TextSettings()
    reasoning: _ReasoningSettings = _ReasoningSettings()
    truncation: Literal["auto", "disabled"] = "disabled"

    def ignored(self) -> Iterator[str]:
        yield from (
            f"tools.{t.type}" for t in self.tools if t.type not in ("function", "namespace")
        )
        yield from ["include"] if set(self.include) - {_LOGPROBS} else ()
        yield from super().ignored()

    def functions(self) -> Iterator[tuple[str, _Tool]]:
        """Each with its namespace. Tools that OpenAI runs itself, such as searches, are skipped."""
        for outer in self.tools:
            space, inner = (outer.name, outer.tools) if outer.type == "namespace" else ("", [outer])
            yield from ((space, tool) for tool in inner if tool.type == "function")

    def messages(self) -> list[Json]:
        """The reasoning, text and calls of one reply come as items, and make one message."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for ours, items in itertools.groupby(self.input, _is_ours):
            if ours:
                messages.append(_reply(list(items)))
                continue
            for item in items:
                if isinstance(item, _Output):
                    head, parts = {"role": "tool", "tool_call_id": item.call_id}, item.output
                elif isinstance(item, _Message):
                    head, parts = {"role": item.role.replace("developer", "system")}, item.content
                messages.append(head | {"content": _content(parts)})
        return messages


def _is_ours(item: _Item) -> bool:
    return item.role == "assistant" if isinstance(item, _Message) else not isinstance(item, _Output)


def _reply(items: list[_Item]) -> Json:
    thoughts = (p.text for i in items if isinstance(i, _Reasoning) for p in i.content or i.summary)
    calls = [item for item in items if isinstance(item, _Call)]
    return {
        "role": "assistant",
        "content": _content([p for i in items if isinstance(i, _Message) for p in i.content]),
        "reasoning_content": "\n".join(thoughts),
        "tool_calls": [ask.call(c.call_id, _flat(c.namespace, c.name), c.arguments) for c in calls],
    }


def _content(parts: list[_Text | _Image]) -> str | list[Json]:
    return ask.content_of(p.text if isinstance(p, _Text) else ask.image(p.image_url) for p in parts)


def _flat(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


async def respond(exchange: Exchange) -> Response:
    body = await exchange.body(_Body)
    tools = [ask.tool(_flat(n, t.name), t.description, t.parameters) for n, t in body.functions()]
    choice = body.tool_choice
    options = body.sampling(
        max_tokens=body.max_output_tokens,
        json_schema=body.text.format.wanted(),
        think=ask.effort_of(body.reasoning.effort),
        tools=tools or None,
        tool_choice=choice if isinstance(choice, str) else ask.forced(choice.name),
        parallel_tool_calls=body.parallel_tool_calls,
        logprobs=(body.top_logprobs or 0) if _LOGPROBS in body.include else body.top_logprobs,
        truncate=body.truncation == "auto",
    )
    asked = Ask(body.model, [body.messages()], options, body.stream)
    return await exchange.answer(asked, _Writer(body))


class _Writer(Writer):
    def __init__(self, body: _Body) -> None:
        super().__init__(body.model)
        self._numbers = itertools.count()
        self._spaced = {_flat(n, t.name): (n, t.name) for n, t in body.functions() if n}
        self._settings = body.model_dump(
            include={"instructions", "tool_choice", "parallel_tool_calls", "truncation"}
        ) | {"tools": [tool.model_dump(exclude_unset=True) for tool in body.tools]}
        self._logprobs: list[Json] = []

    def whole(self) -> Json:
        [answer] = self.answers
        self._fresh_logprobs(answer)
        stats, cut = answer.stats, answer.reason == "length"
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens},
            "output_tokens": stats.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": stats.prompt_tokens + stats.tokens,
        }
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(answer, block) for block in answer.blocks],
            "usage": usage,
        }

    def opening(self) -> Frames:
        response = self._response("in_progress")
        return [self._frame(kind, response=response) for kind in ("created", "in_progress")]

    def opened(self, answer: Answer, block: Block) -> Frames:
        item = self._item(answer, block) | {"status": "in_progress"}
        item |= {} if block.kind == "call" else {"content": []}
        yield self._frame("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def grew(self, answer: Answer, block: Block, piece: str) -> Frames:
        more = {"logprobs": self._fresh_logprobs(answer)} if block.kind == "text" else {}
        return [self._about(block, f"{_STREAMS[block.kind]}.delta", delta=piece, **more)]

    def closed(self, answer: Answer, block: Block) -> Frames:
        done = f"{_STREAMS[block.kind]}.done"
        if block.kind == "call":
            yield self._about(block, done, arguments=block.text, name=block.name)
        else:
            yield self._about(block, done, text=block.text, logprobs=self._logprobs)
            yield self._about(block, "content_part.done", part=self._part(block))
        item = self._item(answer, block)
        yield self._frame("output_item.done", output_index=block.index, item=item)

    def ended(self, answer: Answer) -> Frames:
        response = self.whole()
        return [self._frame(response["status"], response=response)]

    def failed(self, refusal: Refusal) -> Json:
        error = {"code": refusal.code or "server_error", "message": str(refusal)}
        return self._frame("failed", response=self._response("failed") | {"error": error})

    def streams(self, refusal: Refusal) -> bool:
        """That is where Codex learns that it must shorten its history."""
        return refusal.code == OVERFLOW

    def ping(self) -> str:
        """Codex takes a comment for silence."""
        return self.line(self._frame("in_progress", response=self._response("in_progress")))

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self.id}", "object": "response", "created_at": int(self.created)}
        state: Json = {"model": self.model, "status": status, "error": None, "output": []}
        return head | state | self._settings

    def _item(self, answer: Answer, block: Block) -> Json:
        cut = answer.reason == "length" and block is answer.blocks[-1]
        cut = block.arguments is None if block.kind == "call" else cut
        item: Json = {"id": self._id(block), "status": "incomplete" if cut else "completed"}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        namespace, name = self._spaced.get(block.name, ("", block.name))
        item |= {"type": "function_call", "call_id": block.id, "name": name}
        return item | {"arguments": block.text} | ({"namespace": namespace} if namespace else {})

    def _part(self, block: Block) -> Json:
        more = {"annotations": [], "logprobs": list(self._logprobs)} if block.kind == "text" else {}
        return {"type": _STREAMS[block.kind], "text": block.text, **more}

    def _fresh_logprobs(self, answer: Answer) -> list[Json]:
        fresh = answer.unsent_logprobs()
        self._logprobs += fresh
        return fresh

    def _id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self.id}{block.index}"

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index, "content_index": 0}
        return self._frame(kind, **place, **fields)

    def _frame(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
