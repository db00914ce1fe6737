"""The earlier items that a request of the Responses API names, and the storing of its own."""

import hashlib
from collections.abc import Sequence

from localspec.server.api_error import APIError
from localspec.server.bodies import MAX_BYTES_WITH_IMAGES, Body, Json
from localspec.server.formatter import to_json
from localspec.server.protocols.responses_items import Input, Item, ItemReference
from localspec.server.response_store import ResponseStore, StoredItems

_WHY = (
    "The server keeps recent responses in memory until it stops, unless `store` was false, and "
    "finds them only for the same API key and `cache_salt`."
)


class _StoredInput(Body):
    input: Input


def owner_of(keys: Sequence[str], salt: str) -> bytes:
    """What tells one client from another in the store: the keys and the salt that it sends."""
    return hashlib.sha256(to_json([keys, salt]).encode()).digest()


class ResponseHistory:
    """One request's view of the store. `items` are those of the `previous` response, then `given`.

    The constructor parses the stored items, so call it on a thread. `stores` is the body's `store`.
    """

    def __init__(
        self,
        store: ResponseStore,
        owner: bytes,
        previous: str,
        given: Sequence[Item | ItemReference],
        stores: bool,
    ) -> None:
        self._store, self._owner, self._previous, self._stores = store, owner, previous, stores
        # A small body could otherwise name one large item thousands of times.
        self._room = MAX_BYTES_WITH_IMAGES
        earlier = self._earlier() if previous else []
        own = [each for item in given for each in self._resolved(item)]
        self.items = earlier + own
        dumped = (item.model_dump(by_alias=True, exclude_unset=True) for item in own)
        self._input = list(map(to_json, dumped)) if stores else []

    def keep(self, id: str, output: Sequence[Json]) -> None:
        """Stores a response. A call that was cut short has no result, so the next turn lacks it."""
        if not self._stores:
            return
        turn = list(self._input)
        for item in output:
            self._store.add(self._owner, item["id"], StoredItems(text := to_json(item)))
            if item["status"] == "completed" or "call_id" not in item:
                turn.append(text)
        self._store.add(self._owner, id, StoredItems(",".join(turn), self._previous))

    def _earlier(self) -> list[Item]:
        is_response = self._previous.startswith("resp_")
        if not (texts := is_response and self._store.get(self._owner, self._previous)):
            raise APIError(
                400,
                f"Previous response with id {self._previous!r:.80} not found. {_WHY} Leave out "
                "`previous_response_id`, and send the whole history in `input`.",
                "previous_response_id",
                "previous_response_not_found",
            )
        return self._parsed(texts)

    def _resolved(self, item: Item | ItemReference) -> list[Item]:
        if not isinstance(item, ItemReference):
            return [item]
        is_item = not item.id.startswith("resp_")
        if not (texts := is_item and self._store.get(self._owner, item.id)):
            raise APIError(
                400,
                f"The `item_reference` {item.id!r:.80} was not found. {_WHY} Send `store: false`, "
                "and the items themselves.",
                "input",
            )
        return self._parsed(texts)

    def _parsed(self, texts: list[str]) -> list[Item]:
        self._room -= sum(map(len, texts))
        if self._room < 0:
            most = MAX_BYTES_WITH_IMAGES // 10**6
            raise APIError(413, f"The stored items that it names are over {most} MB. Name fewer.")
        stored = _StoredInput.parse(f'{{"input":[{",".join(filter(None, texts))}]}}'.encode())
        return [item for item in stored.input if not isinstance(item, ItemReference)]
