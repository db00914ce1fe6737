"""A chat that remembers its turns."""

from collections.abc import Callable
from typing import Unpack

from localspec.api.reply import Reply
from localspec.errors import OptionError
from localspec.options import RequestOptions, request_options
from localspec.text.messages import Message, messages_of


class Conversation:
    """Made by `Model.conversation`. Each turn reads only what is new."""

    def __init__(
        self, chat: Callable[..., Reply], system: str | None, defaults: RequestOptions
    ) -> None:
        request_options(defaults)
        self._chat = chat
        self._defaults = defaults
        self._earlier = messages_of("", system)[:-1]
        self._latest: Reply | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of the chat so far, with as much of the latest reply as has been written."""
        return [message.as_dict() for message in self._so_far()]

    def send(self, text: str, **options: Unpack[RequestOptions]) -> Reply:
        """The reply to a message. An unfinished earlier reply is cancelled and kept as it is."""
        if not isinstance(text, str):
            raise OptionError(f"The message must be a string, not {text!r:.60}.")
        messages = [*self._so_far(), Message("user", text)]
        reply = self._chat([m.as_dict() for m in messages], **(self._defaults | options))
        if self._latest:
            self._latest.cancel()
        self._earlier, self._latest = messages, reply
        return reply

    def _so_far(self) -> list[Message]:
        latest = [Message("assistant", self._latest.partial_text)] if self._latest else []
        return self._earlier + latest
