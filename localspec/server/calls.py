"""Holds a tool call back until it is known to fit its tool."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from localspec.events import Event, Finish, InvalidToolCall, Reasoning, Text, ToolCallPiece
from localspec.server.api_error import APIError

# As lenient as any client's parser.
_DECODER = json.JSONDecoder(strict=False, parse_int=str)


class InvalidCallError(APIError):
    """The error that ends a stream which has begun a call that does not fit its tool."""

    def __init__(self, call: InvalidToolCall) -> None:
        message = f"The model's call of {call.name:.128} is not valid: {call.reason:.300}."
        super().__init__(500, f"{message} Do not run it. Ask again.", code="invalid_tool_call")


@dataclass
class _PendingCall:
    """A call that is not validated yet. `later` is what the model has written after it."""

    start: ToolCallPiece | InvalidToolCall
    arguments: str = ""
    sent: int | None = None
    complete: bool = False
    invalid: InvalidToolCall | None = None
    later: list[Event] = field(default_factory=list)


class CallFilter:
    """A filter that passes on the events of one reply, with an invalid call as text.

    With `in_pieces` a call's arguments pass as they come, all but the piece that completes their
    JSON. An invalid call cannot be taken back then, and raises `InvalidCallError`.
    """

    def __init__(self, in_pieces: bool) -> None:
        self.invalid: list[InvalidToolCall] = []
        self._in_pieces = in_pieces
        self._pending: _PendingCall | None = None
        self._delivered = 0

    def passed(self, event: Event) -> Iterator[Event]:
        if isinstance(event, ToolCallPiece | InvalidToolCall):
            if self._pending and self._pending.start.index != event.index:
                yield from self._settle(cut=False)
            self._pending = call = self._pending or _PendingCall(event)
            if isinstance(event, InvalidToolCall):
                call.invalid = event
            else:
                yield from self._extend(call, event.arguments)
        elif isinstance(event, Finish):
            yield from self._settle(cut=event.reason in ("length", "cancelled"))
            called_in_vain = event.reason == "tool_calls" and not self._delivered
            yield replace(event, reason="stop") if called_in_vain else event
        elif self._pending and isinstance(event, Text | Reasoning):
            self._pending.later.append(event)
        else:
            yield event

    def _extend(self, call: _PendingCall, piece: str) -> Iterable[Event]:
        call.arguments += piece
        if not call.complete and ("}" in piece or call.arguments.lstrip()[:1] != "{"):
            call.complete = _starts_with_json(call.arguments)
        if not self._in_pieces:
            return ()
        return [self._piece(call, (call.sent or 0) if call.complete else len(call.arguments))]

    def _settle(self, cut: bool) -> Iterator[Event]:
        """A call that is `cut` in the middle stays a call, which its broken JSON gives away."""
        call, self._pending = self._pending, None
        if not call:
            return
        if not call.invalid or (cut and call.arguments and not call.complete):
            yield self._piece(call, len(call.arguments))
            self._delivered += 1
        else:
            self.invalid.append(call.invalid)
            if call.sent is None:
                yield Text(f"{call.invalid.name}({call.invalid.arguments})")
            elif not cut:
                raise InvalidCallError(call.invalid)
        yield from call.later

    def _piece(self, call: _PendingCall, end: int) -> ToolCallPiece:
        text, call.sent = call.arguments[call.sent : end], end
        return ToolCallPiece(self._delivered, call.start.id, call.start.name, text)


def _starts_with_json(text: str) -> bool:
    try:
        _DECODER.raw_decode(text.lstrip())
    except RecursionError:
        return True  # Another parser may go deeper.
    except ValueError:
        return False
    return True
