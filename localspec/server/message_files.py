"""Turns the files in a request's messages into text and images that the model can take.

An agent sends a tool's result again with every later turn, so an error would stop it for good.
Whatever a tool gave that cannot be read therefore becomes a note, which says why.
"""

import base64
import hashlib
from collections.abc import Callable

from localspec.api.attached_files import fit
from localspec.api.model import Model
from localspec.errors import OptionError
from localspec.server.api_error import GONE, APIError
from localspec.server.bodies import MAX_BYTES, Json
from localspec.server.messages import content_of, image_part, inline_image_part, unreadable_note
from localspec.text.documents import reader
from localspec.text.documents.folders import MAX_FILES
from localspec.text.input import images

# The digests of tools' images that have been decoded once, which need not be tried at each turn.
_sound_images: set[bytes] = set()
_MAX_SOUND_IMAGES = 1024


class MessageFiles:
    """The reader of one request's files, which counts them against its limits."""

    def __init__(self, model: Model, abandoned: Callable[[], bool]) -> None:
        self._model, self._abandoned = model, abandoned
        self._files = self._characters = 0

    def read(self, messages: list[Json]) -> list[Json]:
        with reader.one_process():
            return [self._message(message) for message in messages]

    def _message(self, message: Json) -> Json:
        if not isinstance(message["content"], list):
            return message
        is_result = message["role"] == "tool"
        parts = (self._part(p, is_result or "from_tool" in p) for p in message["content"])
        return message | {"content": content_of(parts)}

    def _part(self, part: Json, from_tool: bool) -> str | Json:
        if part["type"] == "text":
            return str(part["text"])
        if self._abandoned():
            raise APIError(GONE, "The client has left.")
        try:
            if part["type"] == "file":
                return self._file(part["name"], part["data"], from_tool)
            return self._image(image_part(part["image_url"]["url"]), from_tool)
        except OptionError as error:
            if not from_tool:
                raise
            return unreadable_note("a file" if part["type"] == "file" else "an image", str(error))

    def _image(self, part: Json, from_tool: bool) -> str | Json:
        if not from_tool:
            return part
        url = part["image_url"]["url"]
        if not (url.startswith("data:") and "images" in self._model.capabilities):
            return unreadable_note("an image")
        digest = hashlib.sha256(data := _decoded(url, "The image")).digest()
        if digest not in _sound_images:
            images.pixels(data)
            if len(_sound_images) >= _MAX_SOUND_IMAGES:
                _sound_images.clear()
            _sound_images.add(digest)
        return part

    def _file(self, name: str, encoded: str, from_tool: bool) -> str | Json:
        name = name or ("page.html" if encoded.startswith("data:text/html") else "The file")
        if images.is_image(data := _decoded(encoded, name)):
            return self._image(inline_image_part(base64.b64encode(data).decode()), from_tool)
        self._files += 1
        if self._files > MAX_FILES:
            raise OptionError(f"The request has over {MAX_FILES} files. Send fewer.")
        document = reader.read_data(data, name)
        if from_tool and not fit(self._model, [document], self._model.context):
            raise OptionError(
                f"{name} ({document.length}) is larger than the context. Ask for a part of it."
            )
        self._characters += len(document.text)
        if self._characters > MAX_BYTES:
            most = MAX_BYTES // 10**6
            raise OptionError(f"The request's files have over {most} MB of text. Send fewer.")
        # No protocol has a place for notices, so the model gets them, and can pass them on.
        return "\n".join([document.fenced(), *(f"[{notice}]" for notice in document.notices)])


def _decoded(encoded: str, name: str) -> bytes:
    """Clients send either a data URL, or only its base64."""
    if encoded.startswith("data:"):
        head, _, encoded = encoded.partition(",")
        if not head.endswith(";base64"):
            raise OptionError(f"{name} is a data URL without base64. Encode it so.")
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise OptionError(f"{name} is not in base64: {error}. Encode it so.") from error
