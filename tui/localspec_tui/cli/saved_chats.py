"""The chat's history, as `run` and `localspec chats` use it."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence

import localspec
from localspec_tui import figures
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.history import History, history_path
from localspec_tui.chat.message import Call, Message
from localspec_tui.cli.output import tell

_MOST_CHATS, _EARLIER_MESSAGES, _MOST_CHARACTERS = 1000, 4, 4000


@contextlib.contextmanager
def opened(create: bool = False) -> Iterator[History]:
    """The history. Where there is none yet, reading it leaves no file."""
    history = History(history_path() if create or history_path().exists() else None)
    try:
        yield history
    finally:
        history.close()
        if history.unsaved:
            tell(f"localspec: the reply is not saved. {history.unsaved}")


def reopen(history: History, number: int | None) -> Chat:
    """The chat of this id, or else the latest."""
    if number is None:
        if not (latest := history.search(limit=1)):
            raise localspec.OptionError(
                "There is no chat to continue. `run` keeps a prompt and its reply only with --save."
            )
        number = latest[0].id
    if not (number < 2**63 and history.exists(number)):
        raise localspec.OptionError(f"There is no chat {number}. `localspec chats` lists them.")
    return Chat.reopen(history, number)


def cut_reply(chat: Chat) -> Message | None:
    """The chat's last reply, ready to be written further, if it was begun and then cut."""
    last = chat.thread[-1] if chat.thread else None
    begun = last and last.cut and (last.content or last.reasoning).strip("\ufffd")
    return chat.resume() if begun else None


def questions() -> list[list[dict[str, str]]]:
    """For each of the user's messages in the latest chats, its text and that of a few before it."""
    threads = []
    with opened() as history:
        for summary in history.search(limit=_MOST_CHATS):
            thread = Chat.reopen(history, summary.id).prompt()
            texts = [
                {"role": each.role, "content": each.text()[-_MOST_CHARACTERS:]} for each in thread
            ]
            threads += [
                texts[max(0, at - _EARLIER_MESSAGES) : at + 1]
                for at, each in enumerate(thread)
                if each.role == "user"
            ]
    return threads


def last_model() -> str | None:
    """The model that the chat loaded last. A history that cannot be read knows none."""
    with contextlib.suppress(localspec.LocalspecError), opened() as history:
        return history.preference("model")
    return None


@contextlib.contextmanager
def saving(
    history: History, chat: Chat, asked: Message, model: str, notices: Sequence[str]
) -> Iterator[Callable[["localspec.Reply"], None]]:
    """Saves the question at once, and at the end as much as there is of the reply it is given.

    If `asked` is a cut reply, the new text joins it.
    """
    chat.model, message = model, asked
    if asked.role == "user":
        chat.add("user", asked.content, attached=asked.attachments)
        message = chat.add("assistant", "")
    message.notices = list(notices)
    started: list[localspec.Reply] = []
    ending = "cancelled"
    try:
        yield started.append
    except Exception:
        ending = "error"
        raise
    finally:
        message.finish = ending if started else "error"
        for reply in started:
            _copy(reply, message, model)
        history.update(message)


def _copy(reply: "localspec.Reply", message: Message, model: str) -> None:
    message.model, message.finish = model, reply.finish_reason or message.finish
    message.content += reply.partial_text
    message.reasoning += reply.reasoning
    message.usage = figures.usage(reply.stats) if reply.stats.tokens else ""
    if reply.finish_reason == "tool_calls":
        message.calls = [Call(c.id, c.name, json.dumps(c.arguments)) for c in reply.tool_calls]
