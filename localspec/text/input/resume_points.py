"""Finds the places in a chat's prompt from which later prompts are likely to differ.

A model that cannot remove tokens at will saves a checkpoint at each. They are, the likeliest first:

- The end of the last user's message. Typing goes on there, and so does another try at the reply.
  Many templates also rewrite all that follows, without its reasoning, once the next message comes.
- The start of that message, which may be edited.
- The start of the first user's message, where the next chat with this system prompt differs.

Only the template knows where it puts a message, so the chat is rendered again with marks there.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from localspec.text.input.messages import Message

# A Unicode noncharacter, reserved for a program's own use.
_MARK = "\ufdd2"
# A system prompt of fewer characters is prefilled again too soon to be worth a checkpoint.
_LONG_SYSTEM_PROMPT = 1024


def offsets_in(
    text: str, messages: Sequence[Message], render: Callable[[list[Message]], str]
) -> list[int]:
    """The places in `text`, which `render` has made of the messages. A template may hide them."""
    users = [at for at, message in enumerate(messages) if message.role == "user"]
    if not users:
        return []
    chat, count = list(messages), min(len(users), 2) + 1
    chat[users[0]] = _marked(messages[users[0]], end="")
    chat[users[-1]] = _marked(messages[users[-1]], end=_MARK)
    pieces = render(chat).split(_MARK)
    if len(pieces) != count + 1 or "".join(pieces) != text:
        return []
    end, start, *first = reversed(list(itertools.accumulate(map(len, pieces[:-1]))))
    return [end, start, *(offset for offset in first if offset >= _LONG_SYSTEM_PROMPT)]


def _marked(message: Message, end: str) -> Message:
    """The marks go inside any white space around the text, which a template may trim."""
    before, text, after = "", "", message.content
    if stripped := message.content.strip():
        before, text, after = message.content.partition(stripped)
    return replace(message, content=f"{before}{_MARK}{text}{end}{after}")
