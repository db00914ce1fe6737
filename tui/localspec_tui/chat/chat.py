"""The open chat: its tree of messages, the thread that is shown, and its settings."""

from collections import defaultdict
from collections.abc import Sequence

from localspec.settings.values import ChatSettings
from localspec_tui.chat.history import History
from localspec_tui.chat.message import Attachment, Message

_TITLE_LENGTH = 60


class Chat:
    """A tree of messages, of which one `thread` is shown. Its first message saves it."""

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

    def add(
        self,
        role: str,
        content: str,
        position: int | None = None,
        attached: Sequence[Attachment] = (),
    ) -> Message:
        """Puts a message at the end, or at `position` as a new version of what is there."""
        before = self.thread[:position]
        if self.id is None or not self._history.exists(self.id):
            before = self._save_afresh(before, content or " ".join(a.name for a in attached))
        assert self.id
        parent = before[-1].id if before else None
        message = self._history.add(self.id, parent, role, content, attached)
        self._children[message.parent].append(message)
        self.thread = [*before, message]
        return message

    def versions(self, message: Message) -> list[Message]:
        return self._children[message.parent]

    def show_version(self, position: int, version: Message) -> None:
        """Switches the thread to another version of a message, and its latest descendants."""
        thread = [*self.thread[:position], version]
        while later := self._children[thread[-1].id]:
            thread.append(later[-1])
        self.thread = thread
        if self.id:
            self._history.set_leaf(self.id, thread[-1].id)

    def configure(self, settings: ChatSettings) -> None:
        self.settings = settings
        if self.id:
            self._history.configure(self.id, self.model, self.settings)

    def prompt(self, position: int | None = None) -> list[Message]:
        """The system prompt and the thread before `position`, without what was refused."""
        kept = [Message(0, None, "system", self.settings.system)] if self.settings.system else []
        question = len(kept)
        for message in self.thread[:position]:
            if message.role == "user":
                question = len(kept)
            kept.append(message)
            if message.refused:
                del kept[question:]
        return kept

    def last_prompt(self) -> list[Message]:
        """The prompt of the latest reply; empty if nothing has been asked."""
        prompt = self.prompt()
        if prompt and prompt[-1].role == "assistant":
            del prompt[-1]
        return prompt if any(message.role == "user" for message in prompt) else []

    def last_position(self, role: str) -> int | None:
        positions = reversed(range(len(self.thread)))
        return next((at for at in positions if self.thread[at].role == role), None)

    def _save_afresh(self, thread: list[Message], content: str) -> list[Message]:
        """Saves a new chat, or one that another window has deleted."""
        if self.id is None:
            words = " ".join(content[:400].split())
            self.title = words if len(words) <= _TITLE_LENGTH else f"{words[:_TITLE_LENGTH]}…"
        self.id = self._history.create(self.title, self.model, self.settings)
        self._children.clear()
        self.thread = []
        for old in thread:
            new = self.add(old.role, old.content, attached=old.attachments)
            new.reasoning, new.finish, new.usage = old.reasoning, old.finish, old.usage
            new.model, new.calls = old.model, old.calls
            self._history.update(new)
        return self.thread
