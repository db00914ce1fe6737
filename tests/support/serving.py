"""A real server on loopback, in a thread of the test's process."""

import contextlib
import threading

import httpx2

from localspec.server.app import listen, make_server
from tests.support import tiny

HI = [{"role": "user", "content": "hi"}]
TEXT = "QWERTYUIOPASDFGHJKLZXCVBNM"
WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
# A template of the Hermes kind. After a tool's result the last token differs, and so the script.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if messages[-1].role == 'tool' %}~
{%- elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def caller(path, name="weather", arguments=('{"city": ', '"Oslo"}'), context=2048):
    """Thinks `Hmm` and calls the tool, and answers its result with `Sunny.`"""
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    call = [
        "<tool_call>",
        f'\n{{"name": "{name}", "arguments": ',
        *arguments,
        "}\n",
        "</tool_call>",
    ]
    pieces = ["<think>", "Hmm", "</think>", *call, "<|eot_id|>", "~", "Sunny."]
    special = dict.fromkeys(markers, 4) | {"<|eot_id|>": 3}
    return tiny.scripted_model(path, pieces, special=special, template=TEMPLATE, context=context)


@contextlib.contextmanager
def serving(models, key=None, queue=32, **settings):
    """Gives a client of it."""
    with listen("127.0.0.1", 0, key) as listener:
        server = make_server(models, "127.0.0.1", key, queue, **settings)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx2.Client(base_url=url, timeout=120, trust_env=False, verify=False) as client:
                yield client
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def in_hand(http):
    return http.get("/health").json()["requests"]


class Gate:
    """A drafter that lets one step through for each permit."""

    def __init__(self):
        self.permits, self.steps = threading.Semaphore(0), 0

    def propose(self, tokens, limit):
        self.steps += 1
        assert self.permits.acquire(timeout=60)
        return []
