"""Messages through the official client."""

import anthropic
import pytest

from localspec.server import request_context
from tests.support.clients import anthropic_client
from tests.support.serving import HI, TEXT, WEATHER, Gate

TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
both = pytest.mark.parametrize("stream", [False, True])


def send(http, stream, **fields):
    messages = anthropic_client(http).messages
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
        body = {"model": "any", "max_tokens": 32000, "system": system, "metadata": {"a": "b"}}
        body["context_management"] = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        body |= {"messages": [*HI, {"role": "system", "content": "Later."}]}
        body |= {"thinking": {"type": "adaptive", "display": "omitted"}}
        body |= {"output_config": {"effort": "high"}}
        return letters.post("/v1/messages?beta=true", json=body).json()["usage"]

    assert usage(1)["input_tokens"] > 140
    assert usage(2)["input_tokens"] == 1


def test_an_overflow_is_told_in_the_words_that_claude_code_knows(letters):
    turns = [{"role": role, "content": "x" * 200} for role in ("user", "assistant", "user")]
    with pytest.raises(anthropic.BadRequestError) as refusal:
        send(letters, True, messages=turns)
    count = anthropic_client(letters).messages.count_tokens
    assert count(model="any", messages=HI).input_tokens == 21
    tokens = count(model="any", messages=turns).input_tokens
    said = refusal.value.body["error"]["message"]
    assert said.startswith(f"prompt is too long: {tokens} tokens > 511 maximum")


@both
def test_a_full_context_is_told_from_the_limit(load, serve, files, stream):
    http = serve(load(files["target"], context=32))
    reasons = [send(http, stream, max_tokens=limit).stop_reason for limit in (11, 12)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


@both
def test_no_tokens_warm_the_cache(letters, stream):
    system = f"Rules for {stream}. " * 10
    warm = send(letters, stream, system=system, max_tokens=0)
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    assert warm.usage.input_tokens > 100
    assert send(letters, stream, system=system).usage.input_tokens == 1


@pytest.mark.parametrize("between", ["\n", "\r\n", ""])
def test_only_the_billing_line_is_left_out(letters, asked, between):
    line = "x-anthropic-billing-header: cc_version=2.1.e51; cc_entrypoint=cli; cch=a5145;"
    send(letters, False, system=f"{line}{between}Be brief.\nBe kind.")
    assert asked[0]["prompt"][0] == {"role": "system", "content": "Be brief.\nBe kind."}


def after_a_call(*blocks):
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    return [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": list(blocks)}]


def result_of(content, **fields):
    return {"type": "tool_result", "tool_use_id": "1", "content": content, **fields}


def test_the_model_can_tell_that_a_tool_failed(agent, asked):
    for fields in {}, {"is_error": False}, {"is_error": True}, {"status": "failed"}:
        send(agent, False, messages=after_a_call(result_of("42", **fields)))
    told = [call["prompt"][-1]["content"] for call in asked]
    assert told == ["42"] * 2 + ["Error: the tool failed.\n42"] * 2


def test_documents_are_read_and_one_that_a_tool_only_names_is_noted(agent, asked):
    text = {"type": "document", "title": "Memo", "source": {"type": "text", "data": "Buy milk."}}
    found = {"type": "search_result", "title": "Cats", "source": "cats.md"}
    found["content"] = [{"type": "text", "text": "They purr."}]
    pdf = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}
    read = "Memo\nBuy milk.\nCats\ncats.md\nThey purr."
    note = "[The tool gave a document, which this model cannot read.]"
    send(agent, False, messages=[{"role": "user", "content": [text, found]}])
    send(agent, False, messages=after_a_call(result_of([text, found, pdf])))
    send(agent, False, messages=after_a_call(result_of("Read."), pdf))
    assert [call["prompt"][-1]["content"] for call in asked] == [read, f"{read}\n{note}", note]
    with pytest.raises(anthropic.BadRequestError, match="file for a document"):
        send(agent, False, messages=[{"role": "user", "content": [pdf]}])
    found["citations"] = {"enabled": True}
    assert send(agent, False, messages=after_a_call(result_of([found]))).content
    with pytest.raises(anthropic.BadRequestError, match="citations"):
        send(agent, False, messages=[{"role": "user", "content": [found]}])


@pytest.mark.parametrize(
    ("thinking", "think", "budget"),
    [
        ({"type": "enabled", "budget_tokens": 1024}, True, 1024),
        ({"type": "between_tools"}, False, None),
        ({"type": "disabled"}, False, None),
    ],
)
def test_thinking(agent, asked, thinking, think, budget):
    send(agent, False, tools=TOOLS, thinking=thinking)
    assert (asked[0]["think"], asked[0].get("thinking_budget")) == (think, budget)


@both
def test_omitted_thinking_comes_back_in_its_signature(agent, stream, asked):
    thinking = {"type": "adaptive", "display": "omitted"}
    thought, use = blocks = send(agent, stream, tools=TOOLS, thinking=thinking).content
    assert thought.thinking == ""
    turns = [{"role": "assistant", "content": blocks}]
    turns.append({"role": "user", "content": [result_of("Sun", tool_use_id=use.id)]})
    send(agent, stream, messages=HI + turns, tools=TOOLS)
    assert asked[-1]["prompt"][1]["reasoning_content"] == "Hmm"


def test_old_thinking_and_reminders_are_cleared_as_asked(agent, asked):
    said = [{"type": "thinking", "thinking": "Hmm", "signature": ""}, {"type": "text", "text": "A"}]
    reminder = {"role": "system", "content": "Mind.", "clear_at": "next_user_message"}
    turn = [*HI, reminder, {"role": "assistant", "content": said}]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    body = {"messages": [*turn, *turn, *HI, reminder], "context_management": {"edits": [edit]}}
    assert agent.post("/v1/messages", json=body).is_success
    told = [(message["content"], message["reasoning_content"]) for message in asked[0]["prompt"]]
    assert told == [("hi", ""), ("A", ""), ("hi", ""), ("A", "Hmm"), ("hi", ""), ("Mind.", "")]


def test_a_deferred_tool_waits_until_it_is_found(agent, asked):
    tools = [*TOOLS, {"name": "time", "input_schema": {}, "defer_loading": True}]
    found = after_a_call(result_of([{"type": "tool_reference", "tool_name": "time"}]))
    search = {"type": "tool_search_tool_regex", "name": "tool_search_tool_regex"}
    for fields in {}, {"messages": found}, {"tools": [*tools, search]}:
        send(agent, False, **{"tools": tools} | fields)
    offered = [[tool["function"]["name"] for tool in call["tools"]] for call in asked]
    assert offered == [["weather"], ["weather", "time"], ["weather", "time"]]


def test_a_silent_stream_is_pinged(load, serve, files, monkeypatch):
    monkeypatch.setattr(request_context, "PING_SECONDS", 0.01)
    gate = Gate()
    http = serve(load(files["target"], drafters=[gate]))
    body = {"messages": HI, "max_tokens": 4, "stream": True}
    with http.stream("POST", "/v1/messages", json=body) as response:
        lines = response.iter_lines()
        assert "event: ping" in lines
        gate.permits.release(100)
        assert "event: message_stop" in lines


def test_the_models_are_listed(letters):
    assert [model.display_name for model in anthropic_client(letters).models.list()] == ["letters"]
