"""Tools for templates that have none: calls and results are tagged JSON in ordinary messages."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from localspec.backend.chat.template import Template
from localspec.text.messages import Message

OPENING, CALLS = "<tool_call>", "tool-calls"
_TEMPLATE = (
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for call in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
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


@functools.cache
def template() -> Template:
    """llama.cpp derives the parser and the arguments' grammar from it. It never makes a prompt."""
    return Template(_TEMPLATE, "", "", ())


def rewritten(messages: Sequence[Message], schemas: Sequence[dict[str, Any]]) -> Iterator[Message]:
    if schemas:
        listed = "\n".join(_json(schema["function"]) for schema in schemas)
        at = int(messages[0].role == "system")
        told = Message("system", _INSTRUCTIONS.format(listed))
        messages = [*messages[:at], told, *messages[at:]]
    for message in messages:
        if message.role == "tool":
            result = _TAG.sub(r"<\\\1", message.content)
            text = f"<tool_response>\n{result}\n</tool_response>"
            yield Message("user", text, images=message.images)
            continue
        calls = (_json({"name": call.name, "arguments": call.arguments}) for call in message.calls)
        text = message.content + "\n".join(f"{OPENING}\n{call}\n</tool_call>" for call in calls)
        yield Message(message.role, text, message.reasoning, images=message.images)


def grammar(derived: str, count: int, parallel: bool) -> str:
    """Allows only the spacing that `rewritten` gives, so that the next prompt repeats the reply."""
    own = re.compile(r"(root|space|tool-calls?) ::=")
    rules = [line for line in derived.split("\n") if not own.match(line)]
    spaced = re.sub(r'(?<=[ (])"([,:])" space', r'"\1 "', "\n".join(rules))
    tools = " | ".join(f"tool-{index}" for index in range(count))
    more = r' ("\n" tool-call)*' if parallel else ""
    call = rf'tool-call ::= "{OPENING}\n" ({tools}) "\n</tool_call>"'
    return f'{spaced}\nspace ::= ""\n{call}\n{CALLS} ::= tool-call{more}\nroot ::= {CALLS}\n'


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
