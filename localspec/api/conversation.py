"""A chat that remembers its turns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from localspec.api.read_only import read_only
from localspec.api.reply import Reply
from localspec.errors import OptionError
from localspec.events import ToolCall
from localspec.options import RequestOptions, request_options
from localspec.text import tools
from localspec.text.messages import Message, messages_of, with_images


class Conversation:
    """Made by `Model.conversation`. Each turn reads only what is new."""

    def __init__(
        self,
        chat: Callable[..., Reply],
        system: str | None,
        messages: Sequence[Mapping[str, Any]],
        defaults: RequestOptions,
    ) -> None:
        request_options(defaults)
        if not isinstance(messages, list | tuple):
            raise OptionError(f"messages must be a list of messages, not {messages!r:.60}.")
        self._chat = chat
        self._defaults = defaults
        self._earlier = messages_of(messages, system) if messages else messages_of("", system)[:-1]
        self._latest: Reply | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The chat so far, with as much of the latest reply as has been written. Read-only."""
        return read_only([message.as_dict() for message in self._so_far()])

    def send(self, text: str, **options: Unpack[RequestOptions]) -> Reply:
        """The reply to a message. An unfinished earlier reply is cancelled and kept as it is."""
        if not isinstance(text, str):
            raise OptionError(f"The message must be a string, not {text!r:.60}.")
        images = request_options(self._defaults | options)["images"]
        reply = self._go_on(with_images(messages_of(text, None), images), options)
        self._defaults.pop("images", None)  # They are in the history now.
        return reply

    def answer(self, results: Mapping[str, Any], **options: Unpack[RequestOptions]) -> Reply:
        """The reply to the results of the latest reply's calls, which are given by their ids."""
        ids = [call.id for call in self._latest.tool_calls] if self._latest else []
        if not ids:
            raise OptionError("The latest reply has called no tool. Use send.")
        if not isinstance(results, Mapping) or results.keys() != set(ids):
            raise OptionError(f"Give a dict with a result for each of the calls {', '.join(ids)}.")
        parts = [
            {"role": "tool", "tool_call_id": i, "content": tools.text(results[i])} for i in ids
        ]
        return self._go_on(messages_of(parts, None), options)

    def run(self, text: str, rounds: int = 8, **options: Unpack[RequestOptions]) -> Reply:
        """Sends a message, then runs the functions that the model calls and sends their results.

        Gives the last reply, finished. After `rounds` such rounds, that may be a call again.
        """
        if type(rounds) is not int or rounds < 0:
            raise OptionError(f"rounds must be a whole number of at least 0, not {rounds!r:.60}.")
        functions = {}
        for tool in request_options(self._defaults | options)["tools"] or ():
            if not callable(tool) or inspect.iscoroutinefunction(tool):
                raise OptionError("run takes only plain functions as tools. Use send and answer.")
            functions[tools.name_of(tool)] = tool
        reply = self.send(text, **options)
        # A choice that forced every reply would never let the model answer.
        options["tool_choice"] = "auto"
        for _ in range(rounds):
            if not (calls := reply.tool_calls) or reply.finish_reason != "tool_calls":
                break
            reply = self.answer({call.id: _result(call, functions) for call in calls}, **options)
        reply.text()
        return reply

    def _go_on(self, new: list[Message], options: RequestOptions) -> Reply:
        messages = self._so_far() + new
        given = self._defaults | options | {"images": None}
        reply = self._chat([message.as_dict() for message in messages], **given)
        if self._latest:
            self._latest.cancel()
        self._earlier, self._latest = messages, reply
        return reply

    def _so_far(self) -> list[Message]:
        return self._earlier + (messages_of([self._latest.message], None) if self._latest else [])


def _result(call: ToolCall, functions: Mapping[str, Callable[..., Any]]) -> object:
    if call.name not in functions:
        return f"Error: there is no tool {call.name}."
    return tools.call(functions[call.name], call.arguments)
