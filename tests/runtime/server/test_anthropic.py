"""Messages through the official client."""

import anthropic
import pytest

from localspec.server import exchange
from tests.support.serving import HI, TEXT, WEATHER, Gate

TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
both = pytest.mark.parametrize("stream", [False, True])


def client_of(http):
    return anthropic.Anthropic(base_url=http.base_url, api_key="k", max_retries=0, http_client=http)


def send(http, stream, **fields):
    messages = client_of(http).messages
    fields = {"model": "any", "messages": HI, "max_tokens": 1000} | fields
    if not stream:
        return messages.create(**fields)
    with messages.stream(**fields) as events:
        return events.get_final_message()


@both
@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, (TEXT, "end_turn", None)),
        ({"max_tokens": 3}, ("QWE", "max_tokens", None)),
        ({"stop_sequences": ["!", "RT"]}, ("QWE", "stop_sequence", "RT")),
    ],
)
def test_a_message_ends(letters, stream, fields, ending):
    message = send(letters, stream, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == 21


@both
def test_a_call_and_its_result(agent, stream, asked):
    message = send(agent, stream, tools=TOOLS, thinking={"type": "adaptive"})
    thought, use = message.content
    assert (thought.thinking, message.stop_reason) == ("Hmm", "tool_use")
    assert (use.name, use.input) == ("weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": use.id}
    result["content"] = [
        {"type": "text", "text": "Sun"},
        {"type": "tool_reference", "tool_name": "time"},
    ]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    assert send(agent, stream, messages=HI + turns, tools=TOOLS).content[0].text == "Sunny."
    _, reply, answer = asked[-1]["prompt"]
    assert (reply["reasoning_content"], reply["tool_calls"][0]["id"]) == ("Hmm", use.id)
    assert answer == {"role": "tool", "tool_call_id": use.id, "content": "Sun\ntime"}


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_call_without_thinking(agent, choice, asked):
    assert [b.type for b in send(agent, False, tools=TOOLS, tool_choice=choice).content] == [
        "tool_use"
    ]
    assert asked[0]["tool_choice"] != "auto"


def test_what_claude_code_sends_keeps_its_cache(letters):
    def usage(build):
        texts = f"x-anthropic-billing-header: cc_version={build}", "Rules. " * 20
        system = [
            {"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in texts
        ]
        body = {"model": "any", "max_tokens": 32000, "system": system, "context_management": {}}
        body |= {"messages": [*HI, {"role": "system", "content": "Later."}]}
        body |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
        return letters.post("/v1/messages?beta=true", json=body).json()["usage"]

    assert usage(1)["input_tokens"] > 140
    assert usage(2)["input_tokens"] == 1


def test_an_overflow_is_told_in_the_words_that_claude_code_knows(letters):
    turns = [{"role": role, "content": "x" * 200} for role in ("user", "assistant", "user")]
    with pytest.raises(anthropic.BadRequestError) as refusal:
        send(letters, True, messages=turns)
    assert refusal.value.body["error"]["message"].startswith("prompt is too long")
    count = client_of(letters).messages.count_tokens
    assert count(model="any", messages=HI).input_tokens == 21
    assert count(model="any", messages=turns).input_tokens > 600


def test_a_silent_stream_is_pinged(load, serve, files, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.01)
    gate = Gate()
    http = serve(load(files["target"], drafters=[gate]))
    body = {"messages": HI, "max_tokens": 4, "stream": True}
    with http.stream("POST", "/v1/messages", json=body) as response:
        lines = response.iter_lines()
        assert "event: ping" in lines
        gate.permits.release(100)
        assert "event: message_stop" in lines


def test_the_models_are_listed(letters):
    assert [model.display_name for model in client_of(letters).models.list()] == ["letters"]
