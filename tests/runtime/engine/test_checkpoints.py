"""A chat on a hybrid prefills at most its last turn again, with few checkpoints."""

import random

import pytest

from localspec.api.internal import prefill
from localspec.api.model import engine_of
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.interface import shared_length
from localspec.backend.kv import states
from localspec.engine import pipeline
from tests.support import templates, tiny, vision
from tests.support.texts import finished, noise

BRIEF = {"max_tokens": 20, "seed": 1}
# The template's tokens after a message's text, at a byte each, and a checkpoint's leeway.
SLACK = 25


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A hybrid with Qwen3.5's template, which drops the reasoning of all but the last turn."""
    template = templates.collection()["Qwen3.5-4B"]
    options = {"template": template, "tokens": templates.vocabulary(template), "context": 16384}
    return tiny.random_model(tmp_path_factory.mktemp("thinker") / "m.gguf", "qwen35", **options)


@pytest.fixture
def large_states(monkeypatch):
    """A sequence keeps as few checkpoints as a real model's does."""
    monkeypatch.setattr(states, "_SMALL_CHECKPOINTS_BYTES", 0)


def user(text):
    return {"role": "user", "content": text}


def answer(seed):
    return {"role": "assistant", "content": noise(40, seed), "reasoning_content": noise(50, seed)}


def round_of_tools(seed, length):
    call = {"id": "a", "function": {"name": "search", "arguments": {"query": noise(9, seed)}}}
    result = {"role": "tool", "tool_call_id": "a", "content": noise(length, seed)}
    return [answer(seed) | {"tool_calls": [call]}, result]


def prompts(seed, turns):
    """Yields each chat that the model sees, and whether its last message has been sent."""
    draws, history = random.Random(seed), []

    def text():
        return noise(draws.choice([3, 40, 150, 600]), draws.random())

    for _ in range(turns):
        typed = text()
        for length in draws.choice([[], [0, 2, len(typed) // 2 + 1]]):
            yield [*history, user(typed[:length])], False
        turn = [user(typed)]
        for action in ["send", *draws.choices(["tools"] * 4 + ["regenerate", "edit"], k=5)]:
            if action == "tools":
                turn += round_of_tools(draws.random(), draws.choice([10, 10, 10, 300]))
            elif action != "send":
                turn = turn[:1] if action == "regenerate" else [user(text())]
            yield history + turn, True
        history += [*turn, answer(draws.random())]


@pytest.mark.usefixtures("large_states")
@pytest.mark.parametrize(
    ("most", "seed", "turns"),
    [(4, 0, 2), *(pytest.param(most, most, 8, marks=pytest.mark.slow) for most in (3, 4))],
)
def test_a_chat_goes_back_only_to_where_its_prompt_has_changed(
    load, thinker, monkeypatch, prefilled, most, seed, turns
):
    monkeypatch.setattr(pipeline, "_TARGET_CACHE_SHARE", 0)
    monkeypatch.setattr(states, "_USUAL_CHECKPOINTS", most)
    model, before, counts = load(thinker, context=16384), [], set()
    for chat, sent in prompts(seed, turns):
        prefilled.clear()
        reply = model.chat(chat, **BRIEF) if sent else prefill(model, chat)
        tokens = list(finished(reply)._processor.request.token_ids[: reply.stats.prompt_tokens])
        assert sum(prefilled) <= len(tokens) - shared_length(before, tokens) + SLACK
        counts.add(len(engine_of(model).target.sequences[0]._checkpoints))
        before = tokens
    assert max(counts) == most
    engine_of(model).forget()
    assert finished(model.chat(chat, **BRIEF)).tokens == reply.tokens


@pytest.mark.usefixtures("large_states")
def test_the_next_chat_finds_a_long_system_prompt(load, thinker, monkeypatch):
    monkeypatch.setattr(pipeline, "_TARGET_CACHE_SHARE", 0)
    model, chat = load(thinker), [{"role": "system", "content": noise(1400)}]
    for turn in range(4):
        chat += [user(noise(300, turn + 1))]
        finished(model.chat(chat, **BRIEF))
        chat += [answer(turn)]
    assert finished(model.chat([chat[0], user("Hi")], **BRIEF)).stats.cached_tokens > 1400


def test_only_an_edit_leaves_a_copy_in_main_memory(load, thinker):
    model, chat = load(thinker), []
    copies = engine_of(model).pipeline.cache_managers[0]._prompt_cache._keys
    for turn in range(3):
        chat += [user(noise(60, turn))]
        for _ in range(2):
            length = finished(model.chat(chat, max_tokens=60, seed=1)).stats.prompt_tokens
        chat += [answer(turn)]
    assert not copies
    finished(model.chat([*chat[:-2], user("Something else")], **BRIEF))
    assert len(copies) == 1
    assert finished(model.chat(chat[:-1], **BRIEF)).stats.cached_tokens >= length - SLACK


def test_replies_to_one_prompt_keep_their_tokens_while_they_take_turns(
    load, thinker, together, prefilled
):
    model = load(thinker, parallel=1)
    replies = [model.chat(noise(60), max_tokens=100, seed=n, speculation="off") for n in (1, 2)]
    together(model, replies)
    assert sum(prefilled) <= replies[0].stats.prompt_tokens + SLACK


@pytest.mark.usefixtures("large_states")
def test_a_hybrid_draft_goes_back_only_a_turn(load, thinker, monkeypatch):
    def counting(context, parts):
        rows.extend(len(part) for part in parts if not context.settings.verifies)
        return run(context, parts)

    model, chat, rows, run = load(thinker, thinker), [], [], LlamaContext.run
    monkeypatch.setattr(LlamaContext, "run", counting)
    for turn in range(4):
        chat += [user(noise(100, turn))]
        rows.clear()
        reply = finished(model.chat(chat, speculation=3, **BRIEF))
        assert reply.stats.accepted > 10
        assert sum(rows) < 250
        chat += [answer(turn)]


def test_the_resume_points_of_a_message_with_an_image(load, tmp_path):
    model = load(vision.write_model(tmp_path / "v", "qwen35"))

    def encoded(text):
        talk = model.conversation(max_tokens=1, temperature=0)
        finished(talk.send("First", images=[vision.picture(1)]))
        return talk.send(text, images=[vision.picture(len(text))])._processor.request

    one, other = encoded("abc"), encoded("wxyz")
    end, start = one.resume_points
    assert one.token_ids[end : end + 2] == model.tokenize("bc")
    assert 0 < shared_length(one.token_ids, other.token_ids) - start <= 4
    assert min(one.token_ids[:start]) < 0 > min(one.token_ids[start:end])
