"""A chat as a Markdown or JSON file."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from localspec import OptionError
from localspec.text.files import fenced
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.markdown.dialect import closed
from localspec_tui.chat.message import Message


def export(chat: Chat, path: Path) -> None:
    """As JSON if the name ends in `.json`, else as Markdown. Never overwrites."""
    text = _json(chat) if path.suffix.lower() == ".json" else _markdown(chat)
    try:
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text + "\n")
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}. Choose another name.") from error


def _json(chat: Chat) -> str:
    """Version 2 adds `attachments` and `calls`, and is used only by a chat that has some."""
    messages = [
        {"role": m.role, "content": m.content, "reasoning": m.reasoning} | _additions(m)
        for m in chat.thread
    ]
    version = 2 if any(m.attachments or m.calls for m in chat.thread) else 1
    head = {"version": version, "title": chat.title, "model": chat.model}
    whole = head | vars(chat.settings) | {"messages": messages}
    return json.dumps(whole, indent=2, ensure_ascii=False)


def _additions(message: Message) -> dict[str, Any]:
    fields = asdict(message)
    return {name: fields[name] for name in ("attachments", "calls") if fields[name]}


def _markdown(chat: Chat) -> str:
    parts = [f"# {chat.title}"]
    if chat.settings.system:
        parts += ["## System", closed(chat.settings.system)]
    for message in chat.thread:
        parts += [f"## {message.role.capitalize()}", closed(message.text())]
        for call in message.calls:
            parts += [fenced(f"Call of {call.name}", call.arguments), fenced("Result", call.result)]
    return "\n\n".join(parts)
