"""Turns a reply's events into blocks of reasoning, text and calls, for a protocol to format."""

import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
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
    """A run of reasoning or text, or one tool call. `index` is its place among the blocks.

    A call's `text` is its arguments, and `call` is its place among the calls.
    """

    kind: BlockKind
    text: str
    call: int = 0
    id: str = ""
    name: str = ""
    index: int = 0

    @property
    def arguments(self) -> Json | None:
        """A call's arguments, or None if it was cut short."""
        try:
            parsed = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return parsed if isinstance(parsed, dict) else None


@dataclass
class ChoiceState:
    """One of a request's replies, as far as it has been formatted."""

    index: int
    reply: Reply
    stats: Stats
    filter: CallFilter
    blocks: list[OutputBlock] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reason: FinishReason | None = None
    stop: str | None = None

    def text_of(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[OutputBlock]:
        return [block for block in self.blocks if block.kind == "call"]

    def unsent_logprobs(self) -> list[Json]:
        unsent, self.logprobs = self.logprobs, []
        return list(map(_logprob_entry, unsent))


class ResponseFormatter:
    """The base of each protocol's formatter, which gives a response's body or a stream's text.

    A subclass has `body`, and the `on_` methods that give a stream's frames. They are encoded as
    the reply is decoded, and wait here until the client can take them.
    """

    media_type: ClassVar[str] = "text/event-stream"
    # What follows the last frame of a stream that has not failed.
    last_line: ClassVar[str] = ""
    # Whether a stream gives a call's arguments as they come.
    calls_in_pieces: ClassVar[bool] = True
    error_body: ClassVar[Callable[[APIError], Json]]

    def __init__(self, model: str) -> None:
        self.model, self.id, self.created = model, uuid.uuid4().hex, time.time()
        self.choices: Sequence[ChoiceState] = ()
        self.is_stream = self.started = False
        self._unsent: list[str] = []

    def body(self) -> Json:
        raise NotImplementedError

    def on_stream_start(self) -> Frames:
        return ()

    def on_block_start(self, choice: ChoiceState, block: OutputBlock) -> Frames:
        return ()

    def on_block_delta(self, choice: ChoiceState, block: OutputBlock, piece: str) -> Frames:
        raise NotImplementedError

    def on_block_end(self, choice: ChoiceState, block: OutputBlock) -> Frames:
        return ()

    def on_choice_end(self, choice: ChoiceState) -> Frames:
        raise NotImplementedError

    def on_error(self, error: APIError) -> Frames:
        return [type(self).error_body(error)]

    def streams_error(self, error: APIError) -> bool:
        """Whether clients look for this error in a stream, even if that has not begun."""
        return False

    def encode(self, frame: Json) -> str:
        event = f"event: {frame['type']}\n" if "type" in frame else ""
        return f"{event}data: {to_json(frame)}\n\n"

    def ping(self) -> str:
        """The text that keeps a silent stream from timing out."""
        return ": ping\n\n"

    @property
    def finished(self) -> bool:
        return bool(self.choices) and all(choice.reason for choice in self.choices)

    def add_step(self, choice: ChoiceState, events: Sequence[Event]) -> None:
        """Takes in the events of one step. What one block gains in it makes one frame."""
        self._start()
        for event in events:
            if isinstance(event, Step):
                choice.logprobs += [entry for entry in event.logprobs if entry.part == "text"]
            if isinstance(event, Step | Finish):
                choice.stats = event.stats
        for key, run in itertools.groupby(filter(None, map(_as_block, events)), _key):
            pieces = list(run)
            if not choice.blocks or _key(choice.blocks[-1]) != key:
                self._end_block(choice)
                choice.blocks.append(replace(pieces[0], text="", index=len(choice.blocks)))
                self._emit(self.on_block_start, choice, choice.blocks[-1])
            if text := "".join(piece.text for piece in pieces):
                choice.blocks[-1].text += text
                self._emit(self.on_block_delta, choice, choice.blocks[-1], text)
        if events and isinstance(last := events[-1], Finish):
            choice.reason, choice.stop = last.reason, last.stop
            self._end_block(choice)
            self._emit(self.on_choice_end, choice)

    def take_text(self, error: APIError | None = None) -> str:
        """The stream's text since the last call, and then the frames of the error, if any."""
        self._start()
        if error:
            self._emit(self.on_error, error)
        unsent, self._unsent = self._unsent, []
        return "".join(unsent)

    def _start(self) -> None:
        if not self.started:
            self.started = True
            self._emit(self.on_stream_start)

    def _end_block(self, choice: ChoiceState) -> None:
        if choice.blocks:
            self._emit(self.on_block_end, choice, choice.blocks[-1])

    def _emit(self, frames: Callable[..., Frames], *arguments: object) -> None:
        if self.is_stream:
            self._unsent += map(self.encode, frames(*arguments))


def to_json(value: Any) -> str:
    """In ASCII, as some clients split lines at U+2028, and half a surrogate pair has no UTF-8."""
    return json.dumps(value, separators=(",", ":"))


def _logprob_entry(entry: Logprob) -> Json:
    """An entry in the shape that all protocols share. JSON has no minus infinity."""

    def one(each: Logprob) -> Json:
        token = {"id": each.token, "token": each.text, "bytes": list(each.piece)}
        return token | {"logprob": max(each.logprob, -9999)}

    return one(entry) | {"top_logprobs": [one(each) for each in entry.top]}


def timings(stats: Stats) -> Json:
    """The figures in llama-server's shape, for the clients that show them."""
    computed = stats.prompt_tokens - stats.cached_tokens
    return {
        "cache_n": stats.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1000 * stats.first_token_seconds,
        "prompt_per_second": computed / stats.first_token_seconds
        if stats.first_token_seconds
        else 0,
        "predicted_n": stats.tokens,
        "predicted_ms": 1000 * stats.decode_seconds,
        "predicted_per_second": stats.tokens_per_second,
        "draft_n": stats.drafted,
        "draft_n_accepted": stats.accepted,
    }


def _as_block(event: Event) -> OutputBlock | None:
    match event:
        case Text(text) if text:
            return OutputBlock("text", text)
        case Reasoning(text) if text:
            return OutputBlock("reasoning", text)
        case ToolCallPiece(index, id, name, arguments):
            return OutputBlock("call", arguments, index, id, name)
    return None


def _key(block: OutputBlock) -> tuple[str, int]:
    return block.kind, block.call
