"""Puts a chat in the shape that its template takes, without losing any of its text."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

from localspec.errors import OptionError
from localspec.text.input.messages import Message


class HistoryCaps(Protocol):
    """What a template renders faithfully. Each is asked only if the chat needs it."""

    @property
    def takes_system(self) -> bool: ...
    @property
    def takes_later_system(self) -> bool: ...
    @property
    def takes_any_order(self) -> bool: ...
    @property
    def takes_several_calls(self) -> bool: ...
    @property
    def takes_text_beside_call(self) -> bool: ...
    @property
    def takes_text_before_call(self) -> bool: ...
    @property
    def takes_lone_result(self) -> bool: ...


def normalize_messages(messages: Iterable[Message], caps: HistoryCaps) -> list[Message]:
    """A system message that the template would lose stays where it is, as the user's."""
    chat: list[Message] = []
    was_system = False
    for message in messages:
        follows_system, was_system = was_system, message.role == "system"
        if was_system:
            leading = all(earlier.role == "system" for earlier in chat)
            if not (caps.takes_system if leading else caps.takes_later_system):
                message = replace(message, role="user")
        before = chat[-1].role if chat else "system"
        repeated = bool(chat) and before == message.role != "tool"
        if repeated and (
            before != "user" or was_system or follows_system or not caps.takes_any_order
        ):
            message = _joined(chat.pop(), message)
        elif (before, message.role) in _GAPS and not caps.takes_any_order:
            chat.append(Message(_GAPS[before, message.role], ""))
        chat.append(message)
        lone = message.role == "tool" and not any(m.calls or m.role == "tool" for m in chat[-2:-1])
        if lone and not caps.takes_lone_result:
            raise OptionError("A tool's result must follow the message that calls it. Add that.")
    if any(len(message.calls) > 1 for message in chat) and not caps.takes_several_calls:
        chat = list(_call_by_call(chat))
    return [part for message in chat for part in _with_its_text(message, caps)]


def _with_its_text(message: Message, caps: HistoryCaps) -> list[Message]:
    """Text that the template would lose beside a call goes before it, as a message of its own."""
    if not (message.calls and message.content.strip()) or caps.takes_text_beside_call:
        return [message]
    gap = [] if caps.takes_text_before_call else [Message("user", "")]
    text = Message("assistant", message.content, images=message.images)
    return [text, *gap, replace(message, content="", images=())]


def _call_by_call(chat: Sequence[Message]) -> Iterator[Message]:
    """Each call gets a message of its own, which its result follows."""
    starts = [at for at, message in enumerate(chat) if not at or message.role != "tool"]
    for start, end in itertools.pairwise([*starts, len(chat)]):
        message, *results = chat[start:end]
        if len(message.calls) < 2:
            yield from chat[start:end]
            continue
        places = {call.id: at for at, call in enumerate(message.calls)}
        placed = {places.get(result.call_id, -1): result for result in results}
        if -1 in placed or len(placed) < len(results):  # The ids do not tell, so the order does.
            placed = dict(enumerate(results))
        for at, call in enumerate(message.calls):
            yield replace(Message("assistant", "") if at else message, calls=(call,))
            yield from [placed.pop(at)] if at in placed else ()
        yield from placed.values()


def as_json(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Gives each result the id and the name of its call, or else of the first without a result."""
    listed: list[dict[str, Any]] = []
    waiting: list[tuple[str, dict[str, Any]]] = []
    for message in messages:
        entry = replace(message, images=()).as_dict()
        if message.calls:
            waiting = [(call["id"], call) for call in entry["tool_calls"]]
            for index, (given, call) in enumerate(waiting):
                call["id"] = _plain_id(given or f"{len(listed)} {index}")
        if message.role == "tool":
            own = [each for each in waiting if each[0] == message.call_id] or waiting
            entry["tool_call_id"] = _plain_id(message.call_id)
            if own:
                call = waiting.pop(waiting.index(own[0]))[1]
                entry |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        listed.append(entry)
    return listed


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON data, with every string and key changed."""
    if isinstance(value, dict):
        return {change(key): with_strings(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [with_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


# The empty turn that a template which demands alternation needs between these two.
_GAPS = {("system", "assistant"): "user", ("tool", "user"): "assistant"}


def _joined(first: Message, second: Message) -> Message:
    return Message(
        first.role,
        "\n\n".join(filter(None, (first.content, second.content))),
        "\n\n".join(filter(None, (first.reasoning, second.reasoning))),
        first.calls + second.calls,
        images=first.images + second.images,
    )


def _plain_id(given: str) -> str:
    """Mistral's templates take only nine letters and digits."""
    if re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
