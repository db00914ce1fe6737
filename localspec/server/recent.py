"""The output items of recent responses, which a later request may name by their ids."""

import json

from localspec.server.bodies import Json

MAX_ITEMS, MAX_BYTES = 512, 4_000_000


class RecentItems:
    """A cache in memory, which drops the least recently used items first."""

    def __init__(self) -> None:
        self._items: dict[str, str] = {}
        self._size = 0

    def add(self, item: Json) -> None:
        text = json.dumps(item)
        self._size += len(text) - len(self._items.pop(item["id"], ""))
        self._items[item["id"]] = text
        while len(self._items) > MAX_ITEMS or self._size > MAX_BYTES:
            self._size -= len(self._items.pop(next(iter(self._items))))

    def get(self, id: str) -> Json | None:
        if id not in self._items:
            return None
        self._items[id] = self._items.pop(id)
        item: Json = json.loads(self._items[id])
        return item
