"""Rearranges a chat into a shape that its template supports, without losing any of its text."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from localspec.errors import OptionError
from localspec.text.input.messages import Message
from localspec.text.input.template_caps import TemplateCaps

# The role of the empty turn that a strictly alternating template needs between these two.
_GAPS = {("system", "assistant"): "user", ("tool", "user"): "assistant"}


def normalize_messages(messages: Iterable[Message], caps: TemplateCaps) -> list[Message]:
    """The chat as the template can render it. `docs/tools.md` lists the changes.

    Each of the `caps` costs a render, so it is read only if the chat needs it.
    """
    chat: list[Message] = []
    is_system = False
    for message in messages:
        follows_system, is_system = is_system, message.role == "system"
        if is_system:
            leading = all(earlier.role == "system" for earlier in chat)
            if not (caps.supports_system if leading else caps.supports_later_system):
                message = replace(message, role="user")
        before = chat[-1].role if chat else "system"
        repeated = bool(chat) and message.role == before and before != "tool"
        two_users = before == "user" and not (is_system or follows_system)
        if repeated and not (two_users and caps.supports_any_order):
            message = _joined(chat.pop(), message)
        elif (before, message.role) in _GAPS and not caps.supports_any_order:
            chat.append(Message(_GAPS[before, message.role], ""))
        lone_result = message.role == "tool" and not (chat and chat[-1].uses_tools)
        if lone_result and not caps.supports_lone_result:
            raise OptionError("A tool's result must follow the message that calls it. Add that.")
        chat.append(message)
    if any(len(message.calls) > 1 for message in chat) and not caps.supports_parallel_calls:
        chat = list(_one_call_each(chat))
    return [part for message in chat for part in _split_text_from_calls(message, caps)]


def _split_text_from_calls(message: Message, caps: TemplateCaps) -> list[Message]:
    """Text that the template would lose beside a call goes before it, as a message of its own."""
    if not (message.calls and message.content.strip()) or caps.supports_text_beside_call:
        return [message]
    gap = [] if caps.supports_text_before_call else [Message("user", "")]
    text = Message("assistant", message.content, images=message.images)
    return [text, *gap, replace(message, content="", images=())]


def _one_call_each(chat: Sequence[Message]) -> Iterator[Message]:
    """Gives each call a message of its own, followed by its result."""
    starts = [at for at, message in enumerate(chat) if not at or message.role != "tool"]
    for start, end in itertools.pairwise([*starts, len(chat)]):
        message, *results = chat[start:end]
        if len(message.calls) < 2:
            yield from chat[start:end]
            continue
        places = {call.id: at for at, call in enumerate(message.calls)}
        placed = {places.get(result.call_id, -1): result for result in results}
        if -1 in placed or len(placed) < len(results):  # The ids do not match, so use the order.
            placed = dict(enumerate(results))
        for at, call in enumerate(message.calls):
            yield replace(Message("assistant", "") if at else message, calls=(call,))
            if at in placed:
                yield placed.pop(at)
        yield from placed.values()


def _joined(first: Message, second: Message) -> Message:
    return Message(
        first.role,
        "\n\n".join(filter(None, (first.content, second.content))),
        "\n\n".join(filter(None, (first.reasoning, second.reasoning))),
        first.calls + second.calls,
        images=first.images + second.images,
    )
