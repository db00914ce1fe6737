"""The fallback format of tool calls: JSON between tags, inside ordinary messages."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from localspec.text.input.messages import Message
from localspec.text.tools.call_format import NAME, CallFormat

_OPENING, _CLOSING = "<tool_call>", "\n</tool_call>"
_HEAD = f'{_OPENING}\n{{"name": "{NAME}", "arguments": '
# It allows only the spacing that `rewritten` gives, so that the next prompt repeats the reply.
FORMAT = CallFormat(
    (_HEAD,), f"}}{_CLOSING}\n{_HEAD}", f"}}{_CLOSING}", triggers=(_OPENING,), exact=True
)
_INSTRUCTIONS = """You can call these tools:
<tools>
{}
</tools>

To call one, write its name and its arguments as JSON, exactly in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Then stop, and wait for its result. Once you have the result, answer in plain words."""
_TAG = re.compile(r"<(/?tool_(?:call|response)>)")


def rewritten(messages: Sequence[Message], schemas: Sequence[dict[str, Any]]) -> Iterator[Message]:
    """The chat with the tools, calls and results written as plain text."""
    if schemas:
        listed = "\n".join(_json(_without_strict(schema["function"])) for schema in schemas)
        at = int(messages[0].role == "system")
        instructions = Message("system", _INSTRUCTIONS.format(listed))
        messages = [*messages[:at], instructions, *messages[at:]]
    for message in messages:
        if message.role == "tool":
            result = _TAG.sub(r"<\\\1", message.content)
            text = f"<tool_response>\n{result}\n</tool_response>"
            yield Message("user", text, images=message.images)
            continue
        calls = (_json({"name": call.name, "arguments": call.arguments}) for call in message.calls)
        text = message.content + "\n".join(f"{_OPENING}\n{call}{_CLOSING}" for call in calls)
        yield Message(message.role, text, message.reasoning, images=message.images)


def _without_strict(function: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in function.items() if key != "strict"}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
