"""The chats' prompts are cached under labels, so that they can be deleted with their text."""

import contextlib
from collections.abc import Callable

import localspec
from localspec.api import internal
from localspec.api.internal import UNSENT

DEFAULT_MEGABYTES = 4096


class ChatPromptCache:
    """The chats' share of the prompt cache. Only `delete_files` may be called off its thread.

    `deleted_chats` reads the ids of all chats that any window has deleted. Without it there is no
    history on disk, and no prompt goes there either.
    """

    def __init__(self, deleted_chats: Callable[[], set[int]] | None) -> None:
        self._deleted_chats = deleted_chats
        self._deleted: set[int] = set()

    def label(self, chat: int | None, unsent: bool = False) -> str | None:
        """The label for a chat's next request. A prompt with none is never written to disk."""
        if self._deleted_chats is None:
            return None
        return UNSENT if unsent or chat is None or chat in self._deleted else chat_label(chat)

    def delete_files(self, chat: int) -> None:
        """Deletes every model's files of this chat."""
        if self._deleted_chats:
            _discard(chat_label(chat), None)

    def discard(self, chat: int, model: "localspec.Model | None") -> None:
        """Deletes a chat's prompts from this model's memory, and every model's from the disk."""
        if self._deleted_chats:
            _discard(chat_label(chat), model)
            self.discard_unsent(model)
        elif model:
            internal.discard_prompts(model, None)

    def discard_unsent(self, model: "localspec.Model | None") -> None:
        _discard(UNSENT, model)

    def clean(self, model: "localspec.Model | None") -> None:
        """Deletes the prompts of deleted chats, and unsent text that has spilled to the disk."""
        deleted: set[int] = set()
        # A history that cannot be read is tried again at the next call.
        with contextlib.suppress(localspec.LocalspecError):
            deleted = self._deleted_chats() - self._deleted if self._deleted_chats else set()
        self._deleted |= deleted
        for chat in deleted:
            _discard(chat_label(chat), model)
        _discard(UNSENT, model if deleted else None)


def chat_label(chat: int) -> str:
    return f"chat {chat}"


def _discard(label: str, model: "localspec.Model | None") -> None:
    """Deletes the files with this label at once, and what the model holds after its step."""
    if model:
        internal.discard_prompts(model, label)
    internal.disk_cache.clear(label)
