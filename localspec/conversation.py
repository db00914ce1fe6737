"""A chat that remembers its turns."""

from typing import TYPE_CHECKING, Unpack

from localspec.errors import OptionError
from localspec.options import Options, RequestOptions
from localspec.reply import Reply
from localspec.text.messages import Message, messages_of

if TYPE_CHECKING:
    from localspec.model import Model


class Conversation:
    """Made by `Model.conversation`. Each turn reads only what is new."""

    def __init__(self, model: "Model", system: str | None, defaults: RequestOptions) -> None:
        Options.of(defaults)
        self._model = model
        self._defaults = defaults
        self._earlier = messages_of("", system)[:-1]
        self._latest: Reply | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of the chat so far, with as much of the latest reply as has been written."""
        messages: list[Message] = [dict(message) for message in self._earlier]
        if self._latest:
            messages.append({"role": "assistant", "content": self._latest.partial_text})
        return messages

    def send(self, text: str, **options: Unpack[RequestOptions]) -> Reply:
        """The reply to a message. An unfinished earlier reply is cancelled and kept as it is."""
        if not isinstance(text, str):
            raise OptionError(f"The message must be a string, not {text!r:.60}.")
        messages = [*self.messages, {"role": "user", "content": text}]
        reply = self._model.chat(messages, **(self._defaults | options))
        if self._latest:
            self._latest.cancel()
        self._earlier, self._latest = messages, reply
        return reply
