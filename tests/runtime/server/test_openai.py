"""Chats and completions through the official client."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import tiny
from tests.support.clients import openai_client
from tests.support.processes import wait_until
from tests.support.serving import HI, TEMPLATE, TEXT, WEATHER, caller, in_hand

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TOOLS = [{"type": "function", "function": WEATHER}]
TURNS = [{"role": r, "content": "x" * 50} for r in ("user", "assistant") * 6][:-1]


def frames(http, path, body):
    """A stream without the client, whose types refuse some of what OpenAI itself sends."""
    lines = http.post(path, json=body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@pytest.fixture
def client(letters):
    return openai_client(letters)


def chat(client, stream, **fields):
    """The whole completion, as the client puts a stream together."""
    fields = {"model": "any", "messages": HI} | fields
    if not stream:
        return client.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in client.chat.completions.create(**fields, stream=True, stream_options=usage):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


both = pytest.mark.parametrize("stream", [False, True])


@both
def test_a_chat(client, stream):
    reply = chat(client, stream, n=1, user="me")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (TEXT, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (21, 21 + 26)


@both
def test_a_call_and_its_result(agent, stream, asked):
    client = openai_client(agent)
    [choice] = chat(client, stream, tools=TOOLS).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hmm")
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sun"}
    history = [*HI, choice.message.model_dump(exclude_none=True), result]
    [choice] = chat(client, stream, messages=history, tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == ("Sunny.", "stop")
    assert asked[-1]["prompt"][2]["tool_call_id"] == call.id


@pytest.mark.parametrize(
    "fields",
    [
        {"think": False},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"reasoning_effort": "none"}},
        {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"},
    ],
)
def test_thinking_is_off_for_that_request_alone(agent, fields):
    def message(**more):
        body = {"messages": HI, "tools": TOOLS, **more}
        return agent.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]

    assert "reasoning_content" not in message(**fields)
    assert message()["reasoning_content"] == "Hmm"


def test_text_parts_are_joined_by_a_line_break(client, asked):
    parts = [{"type": "text", "text": text} for text in ("Total: 12", "3 more")]
    chat(client, False, messages=[{"role": "user", "content": parts}])
    assert asked[0]["prompt"][0]["content"] == "Total: 12\n3 more"


@both
def test_each_choice_has_its_own_draws(client, stream):
    def texts(n):
        reply = chat(
            client,
            stream,
            n=n,
            seed=7,
            temperature=100,
            max_tokens=8,
            top_p=1,
            extra_body={"min_p": 0},
        )
        assert reply.usage.prompt_tokens == 21
        assert [choice.index for choice in reply.choices] == list(range(n))
        return [choice.message.content for choice in reply.choices], reply.usage.completion_tokens

    (three, tokens), ([one], fewer) = texts(3), texts(1)
    assert (len(set(three)), three[0]) == (3, one)
    assert tokens > fewer


@both
def test_logprobs(client, stream):
    entries = chat(client, stream, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == TEXT
    for entry in entries:
        best, second = entry.top_logprobs
        assert (best.bytes, best.logprob) == (list(entry.token.encode()), entry.logprob)
        assert math.exp(second.logprob) < 0.001 < 0.999 < math.exp(best.logprob)
    reply = client.completions.create(model="any", prompt="x", max_tokens=3, logprobs=1)
    logprobs = reply.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (list("QWE"), [0, 1, 2])


@both
def test_logprobs_are_those_of_the_answer(load, serve, tmp_path, stream):
    marks = {"<think>": 4, "</think>": 4}
    pieces = ["<think>", "Hmm", "</think>", "Yes", "!"]
    path = tiny.scripted_model(tmp_path / "m.gguf", pieces, special=marks, template=TEMPLATE)
    [choice] = chat(openai_client(serve(load(path))), stream, logprobs=True).choices
    assert choice.message.reasoning_content == "Hmm"
    assert [entry.token for entry in choice.logprobs.content] == ["Yes", "!"]


def test_other_servers_names_for_options(letters, asked):
    theirs = {"n_predict": 2, "repetition_penalty": 1.5, "thinking_budget_tokens": 3}
    same = {"ignore_eos": True, "skip_special_tokens": False, "dry_multiplier": 0.5}
    kwargs = {"chat_template_kwargs": {"preserve_thinking": True, "enable_thinking": True}}
    body = {"messages": HI} | theirs | same | kwargs
    assert letters.post("/v1/chat/completions", json=body).is_success
    ours = {"max_tokens": 2, "repeat_penalty": 1.5, "thinking_budget": 3, "think": True}
    ours["chat_template_kwargs"] = {"preserve_thinking": True}
    assert {name: asked[0][name] for name in ours | same} == ours | same


def test_control_tokens_are_in_the_text_on_request(load, serve, tmp_path):
    pieces = ["A", "<|ref|>", "B"]
    http = serve(load(tiny.scripted_model(tmp_path / "m.gguf", pieces, special={"<|ref|>": 3})))
    bodies = {
        "/v1/chat/completions": {"messages": HI},
        "/v1/completions": {"prompt": "x"},
        "/v1/responses": {"input": "x"},
        "/v1/messages": {"messages": HI},
        "/api/chat": {"messages": HI},
        "/completion": {"prompt": "x"},
    }
    shown = {"skip_special_tokens": False, "options": {"skip_special_tokens": False}}
    for path, body in bodies.items():
        assert '"AB"' in http.post(path, json=body | {"stream": False}).text
        assert '"A<|ref|>B"' in http.post(path, json=body | shown | {"stream": False}).text
        assert "<|ref|>" in http.post(path, json=body | shown | {"stream": True}).text


def test_logit_bias(client):
    reply = chat(client, False, logit_bias={str(tiny.byte_token("!")): 100}, max_tokens=3)
    assert reply.choices[0].message.content == "!!!"


def test_minus_one_means_random_endless_and_off(client, asked):
    fields = {"max_tokens": -1, "seed": -1, "extra_body": {"top_k": -1}}
    assert client.completions.create(model="any", prompt="x", **fields).choices[0].text == TEXT
    hot = {"temperature": 100, "top_p": 1, "extra_body": {"min_p": 0, "top_k": -1}}
    first, second = (chat(client, False, seed=-1, n=2, max_tokens=20, **hot) for _ in range(2))
    assert [c.message for c in first.choices] != [c.message for c in second.choices]
    assert [call["seed"] for call in asked] == [-1] * 5


def test_completions_with_stops_and_limits(letters, client):
    whole = client.completions.create(model="any", prompt="x", stop=["TY"])
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("QWER", "stop")
    # The client's type lacks the null `finish_reason` of every chunk but the last.
    *chunks, last = frames(letters, "/v1/completions", {"prompt": ["x"], "max_tokens": 3})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "QWE"
    assert openai.types.Completion.model_validate(last).choices[0].finish_reason == "length"
    two = client.completions.create(model="any", prompt=["x", "A"])
    assert [choice.text for choice in two.choices] == [TEXT[:16], TEXT.partition("A")[2]]


def test_an_empty_stop_and_a_null_result_ask_for_nothing(client):
    called = {"id": "1", "type": "function", "function": {"name": "f", "arguments": ""}}
    messages = [*HI, {"role": "assistant", "tool_calls": [called]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": None})
    reply = chat(client, False, messages=messages, stop=["", "TY"])
    assert reply.choices[0].message.content == "QWER"


def test_a_raw_prompt_may_spell_control_tokens(client):
    assert (
        client.completions.create(model="any", prompt="<|im_start|>user").usage.prompt_tokens == 5
    )


def test_a_prompt_of_token_ids(client):
    ids = [tiny.byte_token(letter) for letter in "xV"]
    for prompt in (ids, [ids]):
        reply = client.completions.create(model="any", prompt=prompt)
        assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("BNM", 2)
    for prompt in ([-1], [[1000000]], [2**70], [], [[]], [1, "x"], [True], [1.5]):
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="any", prompt=prompt)


def test_a_suffix(coder):
    reply = openai_client(coder).completions.create(
        model="any", prompt="a", suffix="b", max_tokens=1
    )
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("x = 1", 5)


def test_the_model_is_listed_and_found(client):
    [listed] = client.models.list()
    assert (listed.id, client.models.retrieve("letters")) == ("letters", listed)
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_a_prediction_is_counted_in_the_usage(client):
    reply = chat(client, False, prediction={"type": "content", "content": TEXT.replace("F", "-")})
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == TEXT
    assert details.accepted_prediction_tokens > 15
    assert details.rejected_prediction_tokens > 0


def test_response_format(client):
    schema = {"name": "answer", "schema": {"type": "integer", "minimum": 10, "maximum": 20}}
    reply = chat(client, False, response_format={"type": "json_schema", "json_schema": schema})
    assert 10 <= json.loads(reply.choices[0].message.content) <= 20


def test_harmless_fields_are_served_and_the_log_has_no_prompt(client, caplog):
    harmless = {"store": True, "cache_prompt": True, "a\x1b[2J\nb": 1}
    harmless |= {"typical_p": 1.0, "dry_multiplier": 0, "keep_alive": "1m", "images": ["/a.png"]}
    with caplog.at_level("INFO", "localspec.server"):
        secret = [{"role": "user", "content": "a secret"}]
        assert chat(client, False, messages=secret, extra_body=harmless).usage.total_tokens == 53
    [line] = [record.message for record in caplog.records if "localspec" in record.name]
    assert line.startswith("POST /v1/chat/completions 200 model=letters prompt=27 cached=")
    assert line.endswith(" ignored=store,cache_prompt,a??2J?b,images")
    assert all(word in line for word in (" tokens=26 ", " speed=", " accepted="))
    assert "secret" not in line


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 17}, "`n`"),
        ({"n": 0}, "`n`"),
        ({"audio": {}}, "`audio`"),
        ({"mirostat": 2}, "`mirostat`"),
        ({"samplers": ["temperature", "top_k"]}, "`samplers`"),
        ({"n_indent": 2}, "`n_indent`"),
        ({"cache_salt": 1}, "`cache_salt`"),
        ({"continue_final_message": True}, "`continue_final_message`"),
        ({"add_generation_prompt": False}, "`add_generation_prompt`"),
        ({"logit_bias": {"one": 1}}, "logit_bias"),
        ({"temperature": "hot"}, "temperature"),
        ({"keep_alive": "long"}, "keep_alive"),
        ({"stream": "yes"}, "`stream`"),
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "`messages.0.role`"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "content.0.text`"),
        ({"messages": [{"role": "user", "content": "x" * 600}], "stream": True}, "context length"),
        ({"response_format": {"type": "json_schema", "schema": {"not": {}}}}, "not"),
    ],
)
def test_what_cannot_be_honoured_is_named(client, fields, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, False, extra_body=fields)
    assert named in refusal.value.body["message"]
    assert refusal.value.type == "invalid_request_error"


def test_twenty_clients_of_which_some_hang_up(load, serve, files):
    model = load(files["target"], files["good"])
    http = serve(model)
    client = openai_client(http)

    def ask(seed):
        options = {"seed": seed, "max_tokens": 12, "stream": True}
        with client.chat.completions.create(model="any", messages=HI, **options) as stream:
            if seed % 3 == 0:
                return next(stream) and None
            return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    with ThreadPoolExecutor(20) as pool:
        texts = list(pool.map(ask, range(20)))
    expected = [model.chat(HI, seed=s, max_tokens=12).text() if s % 3 else None for s in range(20)]
    assert texts == expected
    wait_until(lambda: in_hand(http) == 0)


def respond(client, stream, **fields):
    fields = {"model": "any", "input": "hi"} | fields
    if not stream:
        return client.responses.create(**fields)
    with client.responses.stream(**fields) as events:
        seen = list(events)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    response = seen[-1].response
    done = [event.item.id for event in seen if event.type == "response.output_item.done"]
    deltas = [event.delta for event in seen if event.type == "response.output_text.delta"]
    assert (done, "".join(deltas)) == ([item.id for item in response.output], response.output_text)
    return response


@both
def test_a_response(client, stream):
    whole, cut = respond(client, stream), respond(client, stream, max_output_tokens=3)
    assert (whole.output_text, whole.status, whole.usage.total_tokens) == (TEXT, "completed", 47)
    assert (cut.output_text, cut.incomplete_details.reason) == ("QWE", "max_output_tokens")


@both
def test_a_response_includes_logprobs_if_asked(client, stream):
    include = ["message.output_text.logprobs"]
    [message] = respond(client, stream, include=include, max_output_tokens=3).output
    assert [entry.token for entry in message.content[0].logprobs] == ["Q", "W", "E"]


@both
def test_a_response_with_a_call_and_its_result(agent, stream, asked):
    search = {"type": "web_search", "external_web_access": False}
    client, tools = openai_client(agent), [{"type": "function", **WEATHER}, search]
    thought, call = respond(client, stream, tools=tools, instructions="Be brief.").output
    assert (thought.content[0].text, call.name) == ("Hmm", "weather")
    assert json.loads(call.arguments) == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    history = [*HI, thought.to_dict(), call.to_dict(), result]
    assert respond(client, stream, input=history, tools=tools).output_text == "Sunny."
    _, reply, answer = asked[-1]["prompt"]
    assert (reply["reasoning_content"], reply["tool_calls"][0]["id"]) == ("Hmm", call.call_id)
    assert (answer["role"], answer["tool_call_id"]) == ("tool", call.call_id)


@both
def test_a_custom_tool_takes_one_text(load, serve, tmp_path, stream, asked):
    model = load(caller(tmp_path / "caller.gguf", "patch", ('{"input": ', '"a\\nb"}')))
    client, tools = openai_client(serve(model)), [{"type": "custom", "name": "patch"}]
    call = respond(client, stream, tools=tools).output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "a\nb")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    history = [*HI, call.to_dict(), result]
    assert respond(client, stream, input=history, tools=tools).output_text == "Sunny."
    _, reply, answer = asked[-1]["prompt"]
    assert reply["tool_calls"][0]["function"] == {"name": "patch", "arguments": {"input": "a\nb"}}
    assert (answer["tool_call_id"], answer["content"]) == (call.call_id, "Done")


def test_only_allowed_tools_are_offered(agent, asked):
    client, functions = openai_client(agent), [WEATHER, {"name": "time"}]
    tools = [{"type": "function", "function": function} for function in functions]
    allowed = {"mode": "required", "tools": tools[:1]}
    chat(
        client, False, tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}
    )
    tools = [{"type": "function", **function} for function in functions]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[:1]}
    respond(client, False, tools=tools, tool_choice=choice)
    assert [(call["tools"], call["tool_choice"]) for call in asked] == [(TOOLS, "required")] * 2


def test_only_a_call_that_was_cut_short_is_incomplete(agent):
    tools = [{"type": "function", **WEATHER}]
    replies = [
        respond(openai_client(agent), False, tools=tools, max_output_tokens=n) for n in (6, 9)
    ]
    assert [reply.output[-1].status for reply in replies] == ["incomplete", "completed"]


def test_a_tool_in_a_namespace_is_called_by_both_names(load, serve, tmp_path):
    client = openai_client(serve(load(caller(tmp_path / "caller.gguf", "mcp__sky__weather"))))
    space = {"type": "namespace", "name": "mcp__sky__", "tools": [{"type": "function", **WEATHER}]}
    space["description"] = "The sky."
    call = respond(client, False, tools=[space]).output[-1]
    assert (call.namespace, call.name) == ("mcp__sky__", "weather")


def test_a_response_that_overflows_fails_as_codex_expects(letters, client):
    with pytest.raises(openai.BadRequestError, match="context length"):
        respond(client, False, input=TURNS)
    # The client's type lacks this code, which Codex looks for.
    *_, last = frames(letters, "/v1/responses", {"input": TURNS})
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert respond(client, False, input=TURNS, truncation="auto").output_text == TEXT
