"""The recent turns and output items of the Responses API, which later requests name by id."""

import threading
from dataclasses import dataclass

MAX_BYTES = 64_000_000
# What Python takes for an entry beside its text, so that small ones are bounded too.
_ENTRY_BYTES = 500


@dataclass(frozen=True)
class StoredItems:
    """Some items, as JSON in ASCII with commas between them.

    A response has only its own input and output, and names the response before it as `previous`.
    """

    text: str
    previous: str = ""


class ResponseStore:
    """A cache in memory, which drops what was least recently used. Any thread may use it.

    An entry is found only by the `owner` that added it, which is a digest of fixed size.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[bytes, str], StoredItems] = {}
        self._size = 0
        self._lock = threading.Lock()

    def add(self, owner: bytes, id: str, items: StoredItems) -> None:
        if (size := _size(items)) > MAX_BYTES:
            return
        with self._lock:
            self._entries[owner, id] = items
            self._size += size
            while self._size > MAX_BYTES:
                self._size -= _size(self._entries.pop(next(iter(self._entries))))

    def get(self, owner: bytes, id: str) -> list[str] | None:
        """The texts of this entry and of all before it, in order, or None if one is gone.

        The first turn counts as used last, so it outlasts the turns that are useless without it.
        """
        texts: list[str] = []
        with self._lock:
            while not texts or id:
                if not (items := self._entries.pop((owner, id), None)):
                    return None
                self._entries[owner, id] = items
                texts.append(items.text)
                id = items.previous
        return texts[::-1]


def _size(items: StoredItems) -> int:
    return _ENTRY_BYTES + len(items.text)
