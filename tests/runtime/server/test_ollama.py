"""Ollama's routes through the official client."""

import json
import re

import ollama
import pytest

from tests.support import tiny
from tests.support.growing import size_of
from tests.support.serving import HI, TEXT, WEATHER

TOOLS = [{"type": "function", "function": WEATHER}]
both = pytest.mark.parametrize("stream", [False, True])


def client_of(http):
    return ollama.Client(str(http.base_url), trust_env=False, verify=False)


def parts(method, stream, **fields):
    result = method(model="any", stream=stream, **fields)
    return list(result) if stream else [result]


@both
def test_chat_and_generate(letters, stream):
    client, options = client_of(letters), {"num_predict": 3, "num_ctx": 99, "seed": -1}
    chat = parts(client.chat, stream, messages=HI, logprobs=True)
    assert "".join(part.message.content for part in chat) == TEXT
    assert "".join(entry.token for part in chat for entry in part.logprobs or ()) == TEXT
    assert [part.done for part in chat] == [False] * (len(chat) - 1) + [True]
    assert (chat[-1].done_reason, chat[-1].prompt_eval_count, chat[-1].eval_count) == (
        "stop",
        21,
        26,
    )
    raw = parts(client.generate, stream, prompt="<|im_start|>user", raw=True, options=options)
    assert "".join(part.response for part in raw) == "QWE"
    assert (raw[-1].done_reason, raw[-1].prompt_eval_count) == ("length", 5)


def test_ollama_streams_unless_told_not_to(letters):
    response = letters.post("/api/generate", json={"prompt": "hi", "options": {"num_predict": -2}})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert "".join(json.loads(line)["response"] for line in response.text.splitlines()) == TEXT


@both
def test_a_call_and_its_result(agent, stream, asked):
    client = client_of(agent)
    messages = [part.message for part in parts(client.chat, stream, messages=HI, tools=TOOLS)]
    [call] = [call for message in messages for call in message.tool_calls or ()]
    assert "".join(message.thinking or "" for message in messages) == "Hmm"
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Oslo"})
    other = {"function": {"name": "time", "arguments": {}}}
    history = [*HI, {"role": "assistant", "tool_calls": [other, call]}]
    history += [{"role": "tool", "tool_name": name, "content": "x"} for name in ("weather", "time")]
    answer = parts(client.chat, stream, messages=history, tools=TOOLS, think=False)
    assert "".join(part.message.content for part in answer) == "Sunny."
    _, reply, *results = asked[-1]["prompt"]
    assert [r["tool_call_id"] for r in results] == [c["id"] for c in reply["tool_calls"]][::-1]
    assert asked[-1]["think"] is False


@both
def test_generate_goes_on_from_its_context(letters, stream, asked):
    client, context = client_of(letters), None
    for prompt, system in ("one", "Bé brief."), ("two", None), ("three", "Ramble."):
        context = parts(client.generate, stream, prompt=prompt, system=system, context=context)[
            -1
        ].context
    second, third = ([message["content"] for message in call["prompt"]] for call in asked[1:])
    assert second == ["Bé brief.", "one", TEXT, "two"]
    assert third == ["Ramble.", "one", TEXT, "two", TEXT, "three"]
    for fields in {"context": [1, 2]}, {"context": [9000]}, {"context": context, "raw": True}:
        with pytest.raises(ollama.ResponseError, match="`context`"):
            client.generate("any", "four", **fields)


def test_a_python_function_with_unions_is_a_tool(agent, asked):
    def weather(city: int | str, days: list[int] | bool | None):
        """The client joins each union's types by commas."""

    [call] = client_of(agent).chat("any", HI, tools=[weather]).message.tool_calls
    assert call.function.arguments == {"city": "Oslo"}
    assert ", " in asked[0]["tools"][0]["function"]["parameters"]["properties"]["city"]["type"]


def test_a_reply_may_have_no_tokens(letters):
    reply = client_of(letters).generate("any", "hi", options={"num_predict": 0})
    assert (reply.response, reply.done_reason, reply.eval_count) == ("", "length", 0)


def test_num_ctx_asks_for_a_size(load, serve, tmp_path, monkeypatch):
    monkeypatch.setattr("localspec.loading.load_plan.CONTEXTS", (256,))
    model = load(tiny.scripted_model(tmp_path / "m.gguf", ["a"], context=4096))
    client, sizes = client_of(serve(model)), []
    for prompt, size in ("hi", None), ("hi", 600), ("", 2000), ("hi", 10), ("hi", 10**9):
        client.generate("any", prompt, options={"num_ctx": size})
        sizes.append(size_of(model))
        assert client.ps().models[0].context_length == 4096
    assert sizes[0] == 256 < 600 <= sizes[1] < 2000 <= sizes[2] == sizes[3] < sizes[4] == 4096


def test_a_format(letters):
    reply = client_of(letters).generate("any", "hi", format={"enum": [41, 42]})
    assert reply.response in ("41", "42")


def test_continue_learns_that_a_model_can_infill(letters, coder, agent):
    shown = [http.post("/api/show", json={"name": "any"}).json() for http in (letters, coder)]
    assert [".Suffix" in each["template"] for each in shown] == [False, True]
    assert client_of(coder).generate("any", "a", suffix="b").response == "x = 1\n    y\nz"
    thinker = client_of(agent).show("any")
    assert thinker.capabilities == ["completion", "tools", "thinking"]
    assert thinker.modelinfo["llama.context_length"] == 2048


def test_tags_ps_and_version(letters):
    [listed], [loaded] = client_of(letters).list().models, client_of(letters).ps().models
    assert (listed.model, listed.details.family, listed.digest) == (
        "letters",
        "llama",
        loaded.digest,
    )
    assert loaded.expires_at > listed.modified_at
    assert loaded.size > listed.size
    assert re.fullmatch(r"\d+\.\d+\.\d+", letters.get("/api/version").json()["version"])


def test_no_route_changes_the_library(letters):
    client = client_of(letters)
    for change in client.pull, client.push, client.delete, client.create:
        with pytest.raises(ollama.ResponseError, match=r"^Not Found"):
            change("letters")
