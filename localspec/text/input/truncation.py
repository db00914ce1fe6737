"""Drops the oldest turns of a chat that does not fit the context, for the `truncate` option."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from localspec.errors import ContextError
from localspec.text.input.messages import Message, count_leading_system
from localspec.text.output.encoded import EncodedPrompt

# About so many tokens of a template surround a message, and so many stand for an image.
_TEMPLATE_TOKENS, _IMAGE_TOKENS = 8, 256
# Text has fewer characters a token, so measuring more of one message would change no cut.
_CHARACTERS_A_TOKEN = 8


def fit(
    messages: list[Message],
    context: int,
    max_tokens: int | None,
    encode: Callable[[list[Message]], EncodedPrompt],
    tokenize: Callable[[str], list[int]],
) -> EncodedPrompt:
    """The prompt of as many turns as leave room for a reply. The system prompt and the last stay.

    Dropping a turn changes the prompt's start, after which all the rest must be prefilled again.
    So the chat is cut only at places that lie about half a context apart. They are counted from
    the chat's start, and thus stay the same from one request to the next.
    """

    def size(message: Message) -> int:
        calls = "".join(str(call.arguments) for call in message.calls)
        text = (message.reasoning + message.content + calls)[: _CHARACTERS_A_TOKEN * context]
        return len(tokenize(text)) + _TEMPLATE_TOKENS + _IMAGE_TOKENS * len(message.images)

    system = messages[: count_leading_system(messages)]
    starts = [at for at, m in enumerate(messages) if m.role == "user" and at > len(system)]
    starts.insert(0, len(system))
    room = context - _reply_tokens(messages, context, max_tokens, size)

    @functools.cache
    def last(turns: int) -> EncodedPrompt:
        return encode(system + messages[starts[-turns] :])

    def overflows(turns: int) -> bool:
        try:
            return len(last(turns).tokens) > room
        except ContextError:
            return True

    # The search starts from the end, so that no prompt far beyond the context is rendered.
    # It doubles the number of turns until they overflow, and then bisects.
    fitting = 1
    tried = len(starts) if characters(messages) < 4 * room else 2
    while fitting < len(starts) and not overflows(tried := min(tried, len(starts))):
        fitting, tried = tried, 2 * tried
    fitting += bisect.bisect_left(range(fitting + 1, min(tried, len(starts))), 1, key=overflows)
    if dropped := len(starts) - fitting:
        # A context that follows the free memory varies a little, which must not move the cuts.
        spacing = min(1 << (context.bit_length() - 1), context - sum(map(size, system))) // 2
        cuts = _cuts(messages, starts, spacing, size)
        dropped = next((cut for cut in cuts if cut >= dropped), dropped)
    return replace(last(len(starts) - dropped), dropped=starts[dropped] - len(system))


def characters(messages: Sequence[Message]) -> int:
    return sum(len(message.content) for message in messages)


def _reply_tokens(
    messages: Sequence[Message],
    context: int,
    max_tokens: int | None,
    size: Callable[[Message], int],
) -> int:
    """The room to keep for the reply: its limit, or else twice the longest reply so far."""
    if max_tokens is None:
        replies = (message for message in messages if message.role == "assistant")
        longest = max(replies, key=lambda m: len(m.reasoning) + len(m.content), default=None)
        max_tokens = max(context // 32, 2 * size(longest) if longest else 0)
    return min(max_tokens, context // 4)


def _cuts(
    messages: Sequence[Message], starts: Sequence[int], spacing: int, size: Callable[[Message], int]
) -> Iterator[int]:
    """The numbers of the turns that are the first to start after each `spacing` tokens."""
    tokens = 0
    for turn in range(1, len(starts)):
        tokens += sum(map(size, messages[starts[turn - 1] : starts[turn]]))
        if tokens >= spacing:
            tokens = 0
            yield turn
