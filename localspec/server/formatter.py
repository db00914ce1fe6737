"""A reply's events as blocks of reasoning, text and calls, which each dialect writes its way."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from localspec.api.reply import Reply
from localspec.events import (
    Event,
    Finish,
    FinishReason,
    Logprob,
    Reasoning,
    Stats,
    Step,
    Text,
    ToolCallPiece,
)
from localspec.server.api_error import APIError
from localspec.server.bodies import Json
from localspec.server.calls import CallFilter

BlockKind = Literal["reasoning", "text", "call"]
Frames = Iterable[Json]


@dataclass
class OutputBlock:
    """`index` counts the blocks. A call's `text` is its arguments, and `call` its number."""

    kind: BlockKind
    index: int
    call: int = 0
    id: str = ""
    name: str = ""
    text: str = ""

    @property
    def arguments(self) -> Json | None:
        """None for a call that was cut short."""
        try:
            parsed = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return parsed if isinstance(parsed, dict) else None


@dataclass
class ChoiceState:
    """As much of a reply as the client has been given. `stats` are those of that moment."""

    index: int
    reply: Reply
    stats: Stats
    filter: CallFilter
    blocks: list[OutputBlock] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reason: FinishReason | None = None
    stop: str | None = None

    def said(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[OutputBlock]:
        return [block for block in self.blocks if block.kind == "call"]

    def unsent_logprobs(self) -> list[Json]:
        unsent, self.logprobs = self.logprobs, []
        return list(map(_logprob_entry, unsent))


class ResponseFormatter:
    """A dialect's side of a reply. `whole` gives a body, and the others a stream's frames."""

    media_type: ClassVar[str] = "text/event-stream"
    # What follows the last frame.
    last_line: ClassVar[str] = ""
    # Whether a stream gives a call's arguments as they come.
    calls_in_pieces: ClassVar[bool] = True
    model: str
    answers: Sequence[ChoiceState] = ()

    def __init__(self, model: str) -> None:
        self.model = model
        self.id, self.created = uuid.uuid4().hex, time.time()

    def whole(self) -> Json:
        raise NotImplementedError

    def opening(self) -> Frames:
        return ()

    def opened(self, answer: ChoiceState, block: OutputBlock) -> Frames:
        return ()

    def grew(self, answer: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        raise NotImplementedError

    def closed(self, answer: ChoiceState, block: OutputBlock) -> Frames:
        return ()

    def ended(self, answer: ChoiceState) -> Frames:
        raise NotImplementedError

    def failed(self, refusal: APIError) -> Frames:
        raise NotImplementedError

    def streams(self, refusal: APIError) -> bool:
        """Whether clients look for it in a stream, even if that has not begun."""
        return False

    def line(self, frame: Json) -> str:
        named = f"event: {frame['type']}\n" if "type" in frame else ""
        return f"{named}data: {to_json(frame)}\n\n"

    def ping(self) -> str:
        """Keeps a silent stream from timing out."""
        return ": ping\n\n"

    def follow(self, answer: ChoiceState, events: Sequence[Event], stream: bool) -> Iterator[Json]:
        """Takes in the events of one step. What one block gains in it makes one frame."""
        pieces: list[tuple[OutputBlock, str]] = []
        for event in events:
            if isinstance(event, Step):
                answer.logprobs += [entry for entry in event.logprobs if entry.part == "text"]
            if isinstance(event, Step | Finish):
                answer.stats = event.stats
            if piece := _piece(event):
                if pieces and _same(pieces[-1][0], piece[0]):
                    piece = piece[0], pieces.pop()[1] + piece[1]
                pieces.append(piece)
        for block, text in pieces:
            if not (answer.blocks and _same(answer.blocks[-1], block)):
                yield from self._close(answer, stream)
                block.index = len(answer.blocks)
                answer.blocks.append(block)
                yield from self.opened(answer, block) if stream else ()
            answer.blocks[-1].text += text
            yield from self.grew(answer, answer.blocks[-1], text) if stream and text else ()
        if events and isinstance(last := events[-1], Finish):
            answer.reason, answer.stop = last.reason, last.stop
            yield from self._close(answer, stream)
            yield from self.ended(answer) if stream else ()

    def _close(self, answer: ChoiceState, stream: bool) -> Frames:
        return self.closed(answer, answer.blocks[-1]) if stream and answer.blocks else ()


def to_json(value: Any) -> str:
    """In ASCII, as some clients split lines at U+2028, and half a surrogate pair has no UTF-8."""
    return json.dumps(value, separators=(",", ":"))


def _logprob_entry(entry: Logprob) -> Json:
    """In the shape that all dialects share. JSON has no minus infinity."""

    def one(each: Logprob) -> Json:
        token = {"id": each.token, "token": each.text, "bytes": list(each.piece)}
        return token | {"logprob": max(each.logprob, -9999)}

    return one(entry) | {"top_logprobs": [one(each) for each in entry.top]}


def timings(stats: Stats) -> Json:
    """As llama.cpp gives them, for the clients that show them."""
    read = stats.prompt_tokens - stats.cached_tokens
    return {
        "cache_n": stats.cached_tokens,
        "prompt_n": read,
        "prompt_ms": 1000 * stats.first_token_seconds,
        "prompt_per_second": read / stats.first_token_seconds if stats.first_token_seconds else 0,
        "predicted_n": stats.tokens,
        "predicted_ms": 1000 * stats.decode_seconds,
        "predicted_per_second": stats.tokens_per_second,
        "draft_n": stats.drafted,
        "draft_n_accepted": stats.accepted,
    }


def _piece(event: Event) -> tuple[OutputBlock, str] | None:
    match event:
        case Text(text) if text:
            return OutputBlock("text", 0), text
        case Reasoning(text) if text:
            return OutputBlock("reasoning", 0), text
        case ToolCallPiece(index, id, name, arguments):
            return OutputBlock("call", 0, index, id, name), arguments
    return None


def _same(block: OutputBlock, other: OutputBlock) -> bool:
    return (block.kind, block.call) == (other.kind, other.call)
