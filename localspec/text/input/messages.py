"""Validates chat messages in OpenAI's shape, and copies them into `Message`s."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from localspec.errors import OptionError
from localspec.events import ToolCall
from localspec.options import Image
from localspec.text.input import images

Prompt = str | Sequence[Mapping[str, Any]]

# Stands in a message's content for each of its images. It is a Unicode noncharacter.
IMAGE = "\ufdd1"
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a chat, with an `IMAGE` in its `content` for each of its `images`.

    `call_id` names the call that a tool's message answers. `name` is the speaker's.
    """

    role: str
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    images: tuple[bytes, ...] = ()
    name: str = ""

    @property
    def uses_tools(self) -> bool:
        return bool(self.calls) or self.role == "tool"

    def as_dict(self) -> dict[str, Any]:
        more = {
            "reasoning_content": self.reasoning,
            "tool_calls": [_call_as_dict(call) for call in self.calls],
            "tool_call_id": self.call_id,
            "name": self.name,
        }
        content = self._parts() if self.images else self.content
        return {"role": self.role, "content": content} | {k: v for k, v in more.items() if v}

    def _parts(self) -> list[dict[str, Any]]:
        first, *rest = self.content.split(IMAGE)
        parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
        for image, text in zip(self.images, rest, strict=True):
            url = f"data:image/*;base64,{base64.b64encode(image).decode()}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
            parts.append({"type": "text", "text": text})
        return [part for part in parts if part.get("text") != ""]


def messages_of(prompt: Prompt, system: str | None) -> list[Message]:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise OptionError("The prompt must be a string or a list of at least one message.")
    messages = [_checked(message) for message in prompt]
    if system is not None and not isinstance(system, str):
        raise OptionError(f"system must be a string, not {system!r:.60}.")
    if system and messages[0].role == "system":
        raise OptionError("Give the system prompt once: as system= or as the first message.")
    return [_checked({"role": "system", "content": system}), *messages] if system else messages


def with_images(messages: list[Message], given: Sequence[Image] | None) -> list[Message]:
    """The messages, with these images put before the text of the user's last one."""
    if not given:
        return messages
    if not (own := [at for at, message in enumerate(messages) if message.role == "user"]):
        raise OptionError("Images go with a user's message, and there is none. Add one.")
    last, data = messages[own[-1]], tuple(map(images.read, given))
    last = replace(last, content=IMAGE * len(data) + last.content, images=data + last.images)
    return [*messages[: own[-1]], last, *messages[own[-1] + 1 :]]


def count_leading_system(messages: Sequence[Message]) -> int:
    return next((at for at, m in enumerate(messages) if m.role != "system"), len(messages))


def for_template(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The messages as the JSON that a chat template takes.

    Each result gets the id and the name of its call, or else of the first call without a result.
    """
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


def _plain_id(given: str) -> str:
    """Mistral's templates take only nine letters and digits."""
    if re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _checked(message: object) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise OptionError(
            f"A message needs a role ({', '.join(_ROLES)}), which {message!r:.80} lacks."
        )
    role = "system" if message["role"] == "developer" else message["role"]
    content = message.get("content")
    reasoning = calls = call_id = None
    if role == "assistant":
        content = "" if content is None else content
        reasoning, calls = message.get("reasoning_content"), message.get("tool_calls")
    elif role == "tool":
        call_id = message.get("tool_call_id")
    if not isinstance(content, str | list | tuple):
        raise OptionError(
            f"A message needs a string or a list of parts as content, which {message!r:.80} lacks."
        )
    if not (isinstance(reasoning or "", str) and isinstance(call_id or "", str)):
        raise OptionError("A message's reasoning_content and tool_call_id must be strings.")
    # A tool's message names its function, which its call already says.
    name = "" if role == "tool" else message.get("name") or ""
    if not isinstance(name, str):
        raise OptionError(f"A message's name must be a string, not {name!r:.60}.")
    if not isinstance(calls or [], list | tuple):
        raise OptionError(f"tool_calls must be a list, not {calls!r:.60}.")
    parts = [_part(part) for part in ([content] if isinstance(content, str) else content)]
    return Message(
        role,
        "".join(IMAGE if isinstance(p, bytes) else p.replace(IMAGE, "\ufffd") for p in parts),
        reasoning or "",
        tuple(map(_call, calls or ())),
        call_id or "",
        tuple(part for part in parts if isinstance(part, bytes)),
        name,
    )


def _part(part: object) -> str | bytes:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            head, _, data = url.partition(",")
            if not (head.startswith("data:") and head.endswith(";base64")):
                raise OptionError("An image is never fetched. Send it as a base64 data: URL.")
            try:
                return base64.b64decode(data)
            except ValueError as error:
                raise OptionError(f"An image's data is not base64: {error}.") from error
    raise OptionError(f"A part of a message must be text or image_url, not {part!r:.80}.")


def _call(call: object) -> ToolCall:
    match call:
        case {"function": {"name": str(name), **function}, **rest} if name:
            given = function.get("arguments") or {}
            try:
                arguments = json.loads(given if isinstance(given, str) else json.dumps(given))
            except (TypeError, ValueError, RecursionError):
                arguments = None
            # Clients send back a call that was cut short, and the chat must be able to go on.
            if not isinstance(arguments, dict) and isinstance(given, str):
                arguments = {"arguments": given}
            if isinstance(arguments, dict):
                return ToolCall(str(rest.get("id") or ""), name, arguments)
    raise OptionError(
        f"A tool call needs a function with a name and JSON arguments, which {call!r:.80} lacks."
    )


def _call_as_dict(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
