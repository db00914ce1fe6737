"""The labels of the chats' cached prompts, by which they are deleted with their text."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from localspec import LocalspecError

if TYPE_CHECKING:
    from localspec.engine.core import EngineCore

DEFAULT_MEGABYTES = 4096
# The label of a prompt that was read ahead with text that the history does not hold.
_UNSENT = "unsent"


class PromptCache:
    """The chats' share of the cached prompts. It belongs to the runner's thread.

    `deleted_chats` reads the ids of all chats that any window has deleted. Without it there is no
    history on disk, and no prompt goes there either.
    """

    def __init__(self, deleted_chats: Callable[[], set[int]] | None) -> None:
        self._deleted_chats = deleted_chats
        self._deleted: set[int] = set()

    def label(self, chat: int | None, unsent: bool = False) -> str | None:
        """What has no label is never written to disk."""
        if self._deleted_chats is None:
            return None
        return _UNSENT if unsent or chat is None or chat in self._deleted else _chat_label(chat)

    def delete_files(self, chat: int) -> None:
        """Deletes every model's files of this chat. Any thread may call this."""
        if self._deleted_chats:
            _discard(_chat_label(chat), None)

    def discard(self, chat: int, engine: "EngineCore | None") -> None:
        """Deletes a chat's prompts from this model's memory, and every model's from the disk."""
        if self._deleted_chats:
            _discard(_chat_label(chat), engine)
            self.discard_unsent(engine)
        elif engine:
            engine.forget()

    def discard_unsent(self, engine: "EngineCore | None") -> None:
        _discard(_UNSENT, engine)

    def clean(self, engine: "EngineCore | None") -> None:
        """Deletes the prompts of deleted chats, and unsent text that has spilled to the disk."""
        deleted: set[int] = set()
        # A history that cannot be read is tried again at the next call.
        with contextlib.suppress(LocalspecError):
            deleted = self._deleted_chats() - self._deleted if self._deleted_chats else set()
        self._deleted |= deleted
        for chat in deleted:
            _discard(_chat_label(chat), engine)
        _discard(_UNSENT, engine if deleted else None)


def _chat_label(chat: int) -> str:
    return f"chat {chat}"


def _discard(label: str, engine: "EngineCore | None") -> None:
    """Deletes the files with this label at once, and what the engine holds after its step."""
    from localspec.engine.cache import disk

    if engine:
        engine.discard(label)
    disk.clear(label)
