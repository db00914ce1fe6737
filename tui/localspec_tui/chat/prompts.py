"""Turns the chat's messages into requests, and finds those that the context drops."""

import contextlib
from typing import Any

import localspec
from localspec.api import internal
from localspec_tui.chat.message import Message

Prompt = list[dict[str, Any]]


def prompt_for(model: "localspec.Model", messages: list[Message], sending: bool = True) -> Prompt:
    """A model that cannot see is told the names of earlier images, and refuses one being sent."""
    sees = "images" in model.capabilities
    new = messages[-1] if sending else None
    prompt = [part for message in messages for part in message.for_prompt(sees or message is new)]
    if new and prompt[-1]["role"] == "assistant":  # The reply goes on from this message.
        prompt[-1]["reasoning_content"] = new.reasoning
    return prompt


def start_reply(
    model: "localspec.Model", prompt: Prompt, label: str | None, options: dict[str, Any]
) -> tuple["localspec.Reply", list["localspec.Notice"]]:
    """A tool's schema is its server's to correct, so one that cannot be enforced is left out."""
    options = options | {"truncate": True}
    with contextlib.suppress(localspec.GrammarError):
        return internal.chat(model, prompt, label, **options), []
    usable, notices = [], []
    for tool in options.get("tools") or ():
        try:
            model.chat("Hi", tools=[tool]).cancel()
        except localspec.GrammarError as error:
            notices.append(localspec.Notice(f"The tool {tool['name']} is left out. {error}"))
        else:
            usable.append(tool)
    fewer: dict[str, Any] = options | {"tools": usable or None}
    return internal.chat(model, prompt, label, **fewer), notices


def prefill(
    model: "localspec.Model", prompt: Prompt, label: str | None, options: dict[str, Any]
) -> "localspec.Reply":
    """A reply of no tokens. Its prompt is fitted at once, and prefilled when the reply is read."""
    return internal.prefill(model, prompt, label, **options | {"truncate": True})


def last_dropped(messages: list[Message], dropped: int) -> Message | None:
    """The latest message that a reply's prompt lacks.

    `Reply.dropped` counts the prompt's messages, where each result of a call is one of its own.
    """
    last = None
    for message in messages:
        if dropped > 0 and message.role != "system":
            last = message
            dropped -= 1 + len(message.calls)
    return last


def is_about_dropping(event: "localspec.Event") -> bool:
    """Whether this is the notice of dropped turns, for which the transcript has a mark."""
    return isinstance(event, localspec.Notice) and event.message.startswith("The oldest ")
