"""Responses that go on from earlier ones, or name their items."""

import openai
import pytest

from localspec.server import response_store
from localspec.server.protocols import responses_history
from localspec.server.response_store import ResponseStore, StoredItems
from tests.support.clients import openai_client
from tests.support.serving import HI, TEXT, WEATHER

TOOLS = [{"type": "function", **WEATHER}]
both = pytest.mark.parametrize("stream", [False, True])


def respond(http, stream=False, **fields):
    responses, fields = openai_client(http).responses, {"model": "any", "input": "hi"} | fields
    if not stream:
        return responses.create(**fields)
    with responses.stream(**fields) as events:
        return events.get_final_response()


def contents(call):
    return [message["content"] for message in call["prompt"]]


@both
def test_a_turn_gives_the_prompt_of_its_whole_history(agent, stream, asked):
    first = respond(agent, stream, tools=TOOLS, instructions="Only for this turn.")
    thought, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    second = respond(agent, stream, tools=TOOLS, input=[result], previous_response_id=first.id)
    assert (second.output_text, second.previous_response_id) == ("Sunny.", first.id)
    named = [{"type": "item_reference", "id": thought.id}, {"id": call.id}]
    by_name = respond(agent, stream, tools=TOOLS, input=[*HI, *named, result])
    whole = [*HI, *(item.to_dict() for item in respond(agent, tools=TOOLS).output), result]
    whole[2]["call_id"] = call.call_id
    respond(agent, tools=TOOLS, input=whole)
    assert asked[1]["prompt"] == asked[2]["prompt"] == asked[4]["prompt"]
    for earlier in second, by_name:
        respond(agent, stream, input="Thanks", previous_response_id=earlier.id)
        assert asked[-1]["prompt"][:3] == asked[1]["prompt"]
        assert contents(asked[-1]) == ["hi", "", "Sun", "Sunny.", "Thanks"]


def test_turns_may_branch_and_reuse_the_prompt_cache(letters, asked):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No, café."}]}
    first = respond(letters, input=[*HI, refusal, *HI])
    for text in "left", "right":
        later = respond(letters, input=text, previous_response_id=first.id)
        assert contents(asked[-1]) == ["hi", "No, café.", "hi", TEXT, text]
        assert later.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


def test_a_call_that_was_cut_short_is_not_in_the_next_turn(agent, asked):
    cut = respond(agent, tools=TOOLS, max_output_tokens=6)
    assert cut.output[-1].type == "function_call"
    respond(agent, input="Again", tools=TOOLS, previous_response_id=cut.id)
    reply = asked[-1]["prompt"][1]
    assert (reply["reasoning_content"], reply["tool_calls"]) == ("Hmm", [])


def assert_lost(http, response, **fields):
    with pytest.raises(openai.BadRequestError, match="whole history") as refusal:
        respond(http, previous_response_id=response.id, **fields)
    assert refusal.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match="store: false"):
        respond(http, input=[{"id": response.output[0].id}], **fields)


@both
def test_nothing_is_kept_without_store(letters, stream):
    first = respond(letters)
    assert_lost(letters, respond(letters, stream, store=False, previous_response_id=first.id))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        [{"extra_body": {"cache_salt": salt}} for salt in "ab"],
        [{"extra_headers": {"Authorization": f"Bearer {key}"}} for key in "ab"],
    ],
    ids=["salt", "key"],
)
def test_only_the_same_client_finds_a_response(letters, ours, theirs):
    own, plain = respond(letters, **ours), respond(letters)
    for response, fields in (own, theirs), (own, {}), (plain, ours):
        assert_lost(letters, response, **fields)
    named = [*HI, {"id": own.output[0].id}, *HI]
    assert respond(letters, input=named, previous_response_id=own.id, **ours).output_text == TEXT


def test_a_response_and_an_item_do_not_stand_for_each_other(letters):
    first = respond(letters)
    assert first.id[-16:] not in first.output[0].id
    for fields in {"previous_response_id": first.output[0].id}, {"input": [{"id": first.id}]}:
        with pytest.raises(openai.BadRequestError, match="not found"):
            respond(letters, **fields)


def test_a_request_cannot_name_more_than_a_body_holds(letters, monkeypatch):
    monkeypatch.setattr(responses_history, "MAX_BYTES_WITH_IMAGES", 1000)
    named = [{"id": respond(letters).output[0].id}, *HI]
    assert respond(letters, input=named * 2).output_text == TEXT
    with pytest.raises(openai.APIStatusError, match=r"413.*Name fewer"):
        respond(letters, input=named * 20)


def test_the_store_drops_what_was_least_recently_used(monkeypatch):
    monkeypatch.setattr(response_store, "MAX_BYTES", 35_000)
    store, texts = ResponseStore(), {name: name * 10_000 for name in "abcde"}
    for name, previous in ("a", ""), ("b", "a"), ("c", ""):
        store.add(b"", name, StoredItems(texts[name], previous))
    store.add(b"", "huge", StoredItems("x" * 35_000))
    assert store.get(b"", "b") == [texts["a"], texts["b"]]
    store.add(b"", "d", StoredItems(texts["d"], "c"))
    assert [name for name in ("huge", *"cdb") if store.get(b"", name)] == ["b"]
    for number in range(100):
        store.add(b"", str(number), StoredItems(""))
    assert (store.get(b"", "0"), store.get(b"", "99")) == (None, [""])
