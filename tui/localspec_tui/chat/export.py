"""A chat as a Markdown or JSON file."""

import contextlib
import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from localspec import OptionError
from localspec.api import internal
from localspec_registry import private
from localspec_tui import file_names
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.markdown.syntax import closed
from localspec_tui.chat.message import Message

VERSION = 2


def export(chat: Chat, path: Path) -> None:
    """As JSON if the name ends in `.json`, else as Markdown. Never overwrites.

    The file is as private as the history, and one that cannot be finished is removed.
    """
    text = exported(chat, as_json=path.suffix.lower() == ".json")
    try:
        with contextlib.ExitStack() as on_failure:
            with open(path, "xb", opener=private.opener) as file:
                on_failure.callback(path.unlink)
                file.write(f"{text}\n".encode(errors="replace"))
                file.flush()
                os.fsync(file.fileno())
            on_failure.pop_all()
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def exported(chat: Chat, as_json: bool) -> str:
    return _json(chat) if as_json else _markdown(chat)


def file_stem(title: str) -> str:
    """A name for the export of a chat with this title."""
    return re.sub(r"\W+", "-", title).strip("-").lower()[:40] or "chat"


def unused_name(title: str) -> str:
    """A name for a Markdown export that no file in the current folder has."""
    names = file_names.numbered(file_stem(title), ".md")
    return next(name for name in names if not os.path.lexists(name))


def _json(chat: Chat) -> str:
    """A message has `attachments`, `calls` and `notices` only where there are some."""
    messages = [
        {"role": m.role, "content": m.content, "reasoning": m.reasoning} | _additions(m)
        for m in chat.thread
    ]
    head = {"version": VERSION, "title": chat.title, "model": chat.model}
    whole = head | vars(chat.settings) | {"messages": messages}
    return json.dumps(whole, indent=2, ensure_ascii=False)


def _additions(message: Message) -> dict[str, Any]:
    fields = asdict(message)
    for attachment in fields["attachments"]:
        if not attachment["units"]:
            del attachment["units"]
    return {name: fields[name] for name in ("attachments", "calls", "notices") if fields[name]}


def _markdown(chat: Chat) -> str:
    parts = [f"# {chat.title}"]
    if chat.settings.system:
        parts += ["## System", closed(chat.settings.system)]
    for message in chat.thread:
        parts += [f"## {message.role.capitalize()}", closed(message.text())]
        parts += [f"> {' '.join(notice.split())}" for notice in message.notices]
        for call in message.calls:
            parts += [
                internal.files.fenced(f"Call of {call.name}", call.arguments),
                internal.files.fenced("Result", call.result),
            ]
    return "\n\n".join(parts)
