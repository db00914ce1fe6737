"""A chat that remembers its turns."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, Unpack

from localspec.api.attached_files import AttachedFiles, Files, TokenCounter, advising
from localspec.api.read_only import read_only
from localspec.api.reply import Reply
from localspec.errors import OptionError
from localspec.events import InvalidToolCall, ToolCallPiece
from localspec.options import RequestOptions, request_options
from localspec.text.input.messages import Message, messages_of, with_images
from localspec.text.tools import tool_set

# A choice that forced every reply would never let the model answer.
_UNFORCED: RequestOptions = {"tool_choice": "auto"}


class _ChatModel(TokenCounter, Protocol):
    @property
    def chat(self) -> Callable[..., Reply]: ...


class Conversation:
    """A chat with its history, made by `Model.conversation`. A turn prefills only what is new."""

    def __init__(
        self,
        model: _ChatModel,
        system: str | None,
        messages: Sequence[Mapping[str, Any]],
        defaults: RequestOptions,
    ) -> None:
        request_options(defaults)
        if not isinstance(messages, list | tuple):
            raise OptionError(f"messages must be a list of messages, not {messages!r:.60}.")
        self._model = model
        self._defaults = defaults
        self._earlier = messages_of(messages, system) if messages else messages_of("", system)[:-1]
        self._latest: Reply | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The chat so far, with as much of the latest reply as has been written. Read-only."""
        return read_only([message.as_dict() for message in self._history()])

    def send(
        self,
        text: str,
        *,
        files: Files | None = None,
        passages: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Reply:
        """The reply to a message. An unfinished earlier reply is cancelled and kept as it is.

        What the model gets of the `files` becomes part of the message, and so stays in the chat.
        """
        if not isinstance(text, str):
            raise OptionError(f"The message must be a string, not {text!r:.60}.")
        images = request_options(self._defaults | options)["images"]
        attached = AttachedFiles.of(self._model, messages_of(text, None), files, passages)
        with advising(attached.advice):
            reply = self._reply_to(
                self._history() + with_images(attached.messages, images), options
            )
        self._defaults.pop("images", None)  # They are in the history now.
        return reply._told(attached.notices)

    def answer(self, results: Mapping[str, Any], **options: Unpack[RequestOptions]) -> Reply:
        """The reply to the results of the latest reply's calls, which are given by their ids.

        An invalid call takes no result. The model is told what was wrong with it.
        """
        latest = self._latest
        if not (latest and (latest.tool_calls or latest.invalid_tool_calls)):
            raise OptionError("The latest reply has called no tool. Use send.")
        ids = [call.id for call in latest.tool_calls]
        if not isinstance(results, Mapping) or results.keys() != set(ids):
            raise OptionError(f"Give a dict with a result for each of the valid calls, {ids}.")
        return self._reply_to(self._earlier + _with_results(latest, results), options)

    def run(
        self,
        text: str,
        rounds: int = 8,
        *,
        files: Files | None = None,
        passages: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Reply:
        """Sends a message, then runs the functions that the model calls and sends their results.

        An invalid call is not run: the model is told why, and may try again. Gives the last reply,
        finished. After `rounds` such rounds, that may be a call again.
        """
        import asyncio  # Importing it at the top would slow the start of every command.

        functions = self._functions(rounds, options)
        if any(map(inspect.iscoroutinefunction, functions.values())):
            _refuse_running_loop()
        reply = first = self.send(text, files=files, passages=passages, **options)
        # One loop serves all the calls, as a function may keep a connection on it.
        with contextlib.closing(asyncio.Runner(loop_factory=asyncio.new_event_loop)) as runner:
            for _ in range(rounds):
                if not _awaits_results(reply):
                    break
                results = {}
                for call in reply.tool_calls:
                    result = tool_set.call(functions[call.name], call.arguments)
                    if inspect.isawaitable(result):
                        _refuse_running_loop()
                        result = runner.run(_awaited(result))
                    results[call.id] = result
                reply = self.answer(results, **options | _UNFORCED)._told(first._given)
        reply.text()
        return reply

    async def arun(
        self,
        text: str,
        rounds: int = 8,
        *,
        files: Files | None = None,
        passages: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Reply:
        """`run`, without blocking the event loop. A function that is not async runs on a thread."""
        import asyncio

        functions = self._functions(rounds, options)
        reply = await asyncio.to_thread(
            lambda: self.send(text, files=files, passages=passages, **options)
        )
        first = reply
        await reply.atext()
        for _ in range(rounds):
            if not _awaits_results(reply):
                break
            results = {}
            for call in reply.tool_calls:
                function = functions[call.name]
                result = await asyncio.to_thread(tool_set.call, function, call.arguments)
                results[call.id] = await result if inspect.isawaitable(result) else result
            reply = await asyncio.to_thread(self.answer, results, **options | _UNFORCED)
            await reply._told(first._given).atext()
        return reply

    def _functions(self, rounds: int, options: RequestOptions) -> dict[str, Callable[..., Any]]:
        """Checks the arguments of `run`, and gives its tools by name."""
        if type(rounds) is not int or rounds < 0:
            raise OptionError(f"rounds must be a whole number of at least 0, not {rounds!r:.60}.")
        functions = {}
        for tool in request_options(self._defaults | options)["tools"] or ():
            if not callable(tool):
                raise OptionError("run takes only functions as tools. Use send and answer.")
            functions[tool_set.name_of(tool)] = tool
        return functions

    def _reply_to(self, messages: list[Message], options: RequestOptions) -> Reply:
        given = self._defaults | options | {"images": None}
        reply = self._model.chat([message.as_dict() for message in messages], **given)
        if self._latest:
            self._latest.cancel()
        self._earlier, self._latest = messages, reply
        return reply

    def _history(self) -> list[Message]:
        return self._earlier + (messages_of([self._latest.message], None) if self._latest else [])


def _awaits_results(reply: Reply) -> bool:
    """Whether the model ended its turn with calls, be they only invalid ones; runs to the end."""
    only_invalid = bool(reply.invalid_tool_calls) and not reply.tool_calls
    return reply.finish_reason == "tool_calls" or (reply.finish_reason == "stop" and only_invalid)


def _refuse_running_loop() -> None:
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise OptionError("run cannot wait for an async tool inside an event loop. Await arun instead.")


async def _awaited(result: Awaitable[object]) -> object:
    return await result


def _with_results(reply: Reply, results: Mapping[str, Any]) -> list[Message]:
    """The reply's message with all of its calls, and a result or an error for each."""
    calls: dict[str, dict[str, str]] = {}
    contents = {id: tool_set.text(result) for id, result in results.items()}
    for event in reply.events():
        if isinstance(event, ToolCallPiece):
            function = calls.setdefault(event.id, {"name": event.name or "?", "arguments": ""})
            function["arguments"] += event.arguments
        elif isinstance(event, InvalidToolCall):
            contents[event.id] = f"Error: the call was not run, because {event.reason}. Correct it."
    assistant = {
        "role": "assistant",
        "content": reply.text(),
        "reasoning_content": reply.reasoning,
        "tool_calls": [{"id": id, "function": function} for id, function in calls.items()],
    }
    answers = [{"role": "tool", "tool_call_id": id, "content": contents[id]} for id in calls]
    return messages_of([assistant, *answers], None)
