"""The open chat: its tree of messages, the thread that is shown, and its settings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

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
        self.settings = self._stored_settings = settings
        self.thread: list[Message] = []
        self._children = defaultdict[int | None, list[Message]](list)

    @classmethod
    def reopen(cls, history: History, chat_id: int, showing: int | None = None) -> "Chat":
        """Opens the thread that was last shown, unless it lacks the message `showing`."""
        stored = history.load(chat_id)
        chat = cls(history, stored.settings, stored.model)
        chat.id, chat.title = chat_id, stored.title
        by_id: dict[int | None, Message] = {message.id: message for message in stored.messages}
        for message in stored.messages:
            chat._children[message.parent].append(message)
        chat.thread = _thread_to(stored.leaf, by_id)
        if showing in by_id and by_id[showing] not in chat.thread:
            chat.thread = chat._with_descendants(_thread_to(showing, by_id))
        return chat

    def add(
        self,
        role: str,
        content: str,
        position: int | None = None,
        attached: Sequence[Attachment] = (),
    ) -> Message:
        """Puts a message at the end, or at `position` as a new version of what is there."""
        if self._history.unsaved:  # Saving a reply can give it another id.
            self._history.flush(wait=True)
        before = self.thread[:position]
        if self.id is None or not self._history.exists(self.id):
            if self.id is None:
                self.title = _title(content, attached)
            before = self._save_afresh(before)
        elif not before and self.title in (
            _title(first.content, first.attachments) for first in self._children[None]
        ):
            self.title = _title(content, attached)
            self._history.set_title(self.id, self.title)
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
        self._show(self._with_descendants([*self.thread[:position], version]))

    def take_back(self, position: int) -> None:
        """Ends the thread before `position`. The messages from there on stay, as `taken_back`."""
        self._show(self.thread[:position])

    def taken_back(self) -> list[Message]:
        """The versions of the message that would follow the thread."""
        return self._children[self.thread[-1].id if self.thread else None]

    def resume(self) -> Message:
        """Makes the last reply ready to be written further."""
        if self.id and not self._history.exists(self.id):
            self._save_afresh(self.thread)
        self._show(self.thread)
        reply = self.thread[-1]
        # A call cannot go on from its middle, and neither can a character. None of the calls ran.
        reply.finish, reply.calls = "", []
        reply.content, reply.reasoning = (
            text.removesuffix("\ufffd") for text in (reply.content, reply.reasoning)
        )
        return reply

    def configure(self, settings: ChatSettings, named: Iterable[str] = ()) -> None:
        """Saves what has changed, and what the user has `named` even if this window had it so."""
        self.settings = settings
        if self.id:
            names = settings.differences(self._stored_settings).union(named)
            self._history.configure(self.id, settings, names)
            self._stored_settings = settings
            self._history.erase_removed()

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

    def _show(self, thread: list[Message]) -> None:
        if self.id:
            self._history.set_leaf(self.id, thread[-1].id if thread else None)
        self.thread = thread

    def _with_descendants(self, thread: list[Message]) -> list[Message]:
        while later := self._children[thread[-1].id]:
            thread.append(later[-1])
        return thread

    def _save_afresh(self, thread: list[Message]) -> list[Message]:
        """Saves a new chat, or one that another window has deleted."""
        self.id = self._history.create(self.title, self.model, self.settings)
        self._stored_settings = self.settings
        self._children.clear()
        self.thread = []
        for old in thread:
            new = self.add(old.role, old.content, attached=old.attachments)
            new.reasoning, new.finish, new.usage = old.reasoning, old.finish, old.usage
            new.model, new.calls, new.notices = old.model, old.calls, old.notices
            self._history.update(new)
        return self.thread


def _title(content: str, attached: Sequence[Attachment]) -> str:
    words = " ".join((content or " ".join(each.name for each in attached))[:400].split())
    return words if len(words) <= _TITLE_LENGTH else f"{words[:_TITLE_LENGTH]}…"


def _thread_to(leaf: int | None, by_id: dict[int | None, Message]) -> list[Message]:
    thread, unused = [], dict(by_id)
    while leaf in unused:
        thread.append(unused.pop(leaf))
        leaf = thread[-1].parent
    return thread[::-1]
