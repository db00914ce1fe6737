"""A call that does not fit its tool is never delivered as a good one."""

import json

import pytest

from localspec.events import Finish, InvalidToolCall, Stats, Text, ToolCallPiece
from localspec.server.calls import CallFilter, InvalidCallError
from tests.support.serving import HI, WEATHER

WRITTEN = 'weather({"city": "Oslo"})'


def bodies(strict=False, **fields):
    function = WEATHER | {"strict": strict}
    tools = [{"type": "function", "function": function}]
    anthropic = {"name": "weather", "input_schema": WEATHER["parameters"], "strict": strict}
    own = {
        "/v1/chat/completions": {"messages": HI, "tools": tools},
        "/v1/responses": {"input": HI, "tools": [{"type": "function", **function}]},
        "/v1/messages": {"messages": HI, "tools": [anthropic]},
        "/api/chat": {"messages": HI, "tools": tools},
    }
    return {path: body | fields for path, body in own.items()}


def frames(response):
    lines = (line.removeprefix("data: ") for line in response.text.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


@pytest.fixture
def invalid(monkeypatch):
    """The grammar keeps a model from most mistakes, so the check is made to find one."""
    monkeypatch.setattr("localspec.text.tools.validation.fault", lambda *_, **__: "Oslo is too far")


def test_strict_reaches_the_model_from_every_protocol(agent, asked):
    for path, body in bodies(strict=True).items():
        assert agent.post(path, json=body).is_success
    assert [call["tools"][0]["function"]["strict"] for call in asked] == [True] * 4


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("tools", [WEATHER | {"strict": True, "parameters": {"not": {}}}]),
        ("response_format", {"type": "json_schema", "schema": {"not": {}}}),
        ("grammar", "root ::= absent"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_field(agent, param, value):
    body = {"messages": HI, "tools": [WEATHER], param: value}
    response = agent.post("/v1/chat/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_whole_body_gives_an_invalid_call_as_text(agent, invalid, caplog):
    caplog.set_level("INFO", "localspec.server")
    chat, response, message, ollama = (
        agent.post(path, json=body).json() for path, body in bodies(stream=False).items()
    )
    [choice] = chat["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (WRITTEN, "stop")
    assert "tool_calls" not in choice["message"] | ollama["message"]
    assert [item["type"] for item in response["output"]] == ["reasoning", "message"]
    assert response["output"][1]["content"][0]["text"] == ollama["message"]["content"] == WRITTEN
    assert (message["content"], message["stop_reason"]) == (
        [{"type": "text", "text": WRITTEN}],
        "end_turn",
    )
    assert (caplog.text.count(" invalid_calls=1"), "Oslo" in caplog.text) == (4, False)


def test_a_stream_fails_before_its_json_is_complete(agent, invalid):
    chat, response, message, ollama = (
        frames(agent.post(path, json=body)) for path, body in bodies(stream=True).items()
    )
    calls = (c for frame in chat[:-1] for c in frame["choices"][0]["delta"].get("tool_calls", ()))
    received = [
        "".join(call["function"]["arguments"] for call in calls),
        "".join(f["delta"] for f in response if "function_call_arguments" in f["type"]),
        "".join(frame.get("delta", {}).get("partial_json", "") for frame in message),
    ]
    assert all(text.startswith('{"city"') and "}" not in text for text in received)
    errors = chat[-1]["error"], response[-1]["response"]["error"], message[-1]["error"]
    assert all("Oslo is too far" in error["message"] for error in errors)
    assert "".join(frame["message"]["content"] for frame in ollama) == WRITTEN


def test_anthropic_has_a_stop_reason_for_a_strict_tool(agent, invalid):
    body = bodies(strict=True)["/v1/messages"]
    *_, ending, last = frames(agent.post("/v1/messages", json=body | {"stream": True}))
    reasons = ending["delta"], agent.post("/v1/messages", json=body).json()
    assert [each["stop_reason"] for each in reasons] == ["schema_enforcement_failed"] * 2
    assert last == {"type": "message_stop"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_ends_as_a_length_stop(agent, stream):
    limits = {"max_tokens": 6, "think": True, "options": {"num_predict": 6}}
    reasons = '"finish_reason":"length"', '"reason":"max_output_tokens"', '"max_tokens"', '"length"'
    for (path, body), reason in zip(bodies(stream=stream, **limits).items(), reasons, strict=True):
        text = agent.post(path, json=body).text
        assert reason in text
        assert "not valid" not in text


def piece(index, arguments):
    return ToolCallPiece(index, f"id{index}", "f", arguments)


def passed(in_pieces, *events):
    calls = CallFilter(in_pieces)
    return (out for event in events for out in calls.passed(event))


def test_good_calls_around_a_bad_one_are_numbered_without_it():
    finish, verdict = Finish("tool_calls", Stats()), InvalidToolCall(1, "id1", "f", "{}", "no")
    events = piece(0, "{}"), piece(1, "{}"), Text("And"), verdict, piece(2, "{}"), finish
    last = ToolCallPiece(1, "id2", "f", "{}")
    assert list(passed(False, *events)) == [
        piece(0, "{}"),
        Text("f({})"),
        Text("And"),
        last,
        finish,
    ]


@pytest.mark.parametrize("reason", ["stop", "length"])
@pytest.mark.parametrize("arguments", ['{"a": "}", "b": {}} \n', '{"a": 1}}', '{"a": "\n"}', "[1]"])
def test_no_start_of_a_bad_call_is_complete_json(arguments, reason):
    ending = Text("Done."), InvalidToolCall(0, "id0", "f", arguments, "no"), Finish(reason, Stats())
    received, failed = "", False
    try:
        for event in passed(True, *(piece(0, each) for each in arguments), *ending):
            received += getattr(event, "arguments", "")
            with pytest.raises(json.JSONDecodeError):
                json.loads(received, strict=False)
    except InvalidCallError:
        failed = True
    assert failed == (reason == "stop")
    assert len(received) >= len(arguments) - 3
