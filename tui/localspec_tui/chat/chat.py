"""The open chat: its tree of messages, the thread that is shown, and its settings."""

import json
from collections import defaultdict
from pathlib import Path

from localspec import OptionError
from localspec_tui.chat.history import History, Message
from localspec_tui.chat.settings import ChatSettings

EXPORT_VERSION = 1
_TITLE_LENGTH = 60


class Chat:
    """It enters the history with its first message."""

    def __init__(self, history: History, settings: ChatSettings, model: str = "") -> None:
        self._history = history
        self.id: int | None = None
        self.title = "New chat"
        self.model = model
        self.settings = settings
        self.thread: list[Message] = []
        self._children = defaultdict[int | None, list[Message]](list)

    @classmethod
    def reopen(cls, history: History, chat_id: int) -> "Chat":
        stored = history.load(chat_id)
        chat = cls(history, stored.settings, stored.model)
        chat.id, chat.title = chat_id, stored.title
        by_id: dict[int | None, Message] = {message.id: message for message in stored.messages}
        for message in stored.messages:
            chat._children[message.parent].append(message)
        at = stored.leaf
        while at in by_id:
            chat.thread.append(by_id.pop(at))
            at = chat.thread[-1].parent
        chat.thread.reverse()
        return chat

    def add(self, role: str, content: str, position: int | None = None) -> Message:
        """Puts a message at the end, or at `position` as a new version of what is there."""
        before = self.thread[:position]
        if self.id is None or not self._history.exists(self.id):
            before = self._save_afresh(before, content)
        assert self.id
        message = self._history.add(self.id, before[-1].id if before else None, role, content)
        self._children[message.parent].append(message)
        self.thread = [*before, message]
        return message

    def versions(self, message: Message) -> list[Message]:
        return self._children[message.parent]

    def show_version(self, position: int, version: Message) -> None:
        """Follows the latest messages below it."""
        thread = [*self.thread[:position], version]
        while later := self._children[thread[-1].id]:
            thread.append(later[-1])
        self.thread = thread
        if self.id:
            self._history.set_leaf(self.id, thread[-1].id)

    def configure(self, settings: ChatSettings | None = None, model: str | None = None) -> None:
        self.settings, self.model = settings or self.settings, model or self.model
        if self.id:
            self._history.configure(self.id, self.model, self.settings)

    def prompt(self, position: int | None = None) -> list[dict[str, str]]:
        """What the model is asked: the system prompt and the thread before `position`."""
        system = (
            [{"role": "system", "content": self.settings.system}] if self.settings.system else []
        )
        return system + [{"role": m.role, "content": m.content} for m in self.thread[:position]]

    def last_position(self, role: str) -> int | None:
        return max((at for at, m in enumerate(self.thread) if m.role == role), default=None)

    def export(self, path: Path) -> None:
        """As JSON if the name ends in `.json`, else as Markdown. Never overwrites."""
        if path.suffix.lower() == ".json":
            messages = [
                {"role": m.role, "content": m.content, "reasoning": m.reasoning}
                for m in self.thread
            ]
            head = {"version": EXPORT_VERSION, "title": self.title, "model": self.model}
            whole = head | vars(self.settings) | {"messages": messages}
            text = json.dumps(whole, indent=2, ensure_ascii=False)
        else:
            turns = (f"## {m['role'].capitalize()}\n\n{m['content']}" for m in self.prompt())
            text = "\n\n".join([f"# {self.title}", *turns])
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text + "\n")
        except OSError as error:
            raise OptionError(
                f"Cannot write {path}: {error.strerror}. Choose another name."
            ) from error

    def _save_afresh(self, thread: list[Message], content: str) -> list[Message]:
        """For a new chat, and for one that another window has deleted."""
        if self.id is None:
            words = " ".join(content[:400].split())
            self.title = words[:_TITLE_LENGTH] + "…" * (len(words) > _TITLE_LENGTH)
        self.id = self._history.create(self.title, self.model, self.settings)
        self._children.clear()
        self.thread = []
        for old in thread:
            new = self.add(old.role, old.content)
            new.reasoning, new.finish, new.usage = old.reasoning, old.finish, old.usage
            self._history.update(new)
        return self.thread
