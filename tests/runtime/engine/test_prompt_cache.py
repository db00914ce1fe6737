"""Prompts are kept in the context, then in main memory, and are not read again."""

import pytest

from localspec.api.model import engine_of
from localspec.engine import pipeline
from tests.support.texts import finished, noise

BRIEF = {"max_tokens": 12, "seed": 1}


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("context", [4096, 1400], ids=["in the context", "in main memory"])
def test_chats_that_take_turns_keep_their_prompts(load, fresh, roomy, context, flash):
    model = load(roomy["llama"], context=context, flash_attention=flash)
    talks = [model.conversation(system=noise(900, seed), **BRIEF) for seed in range(3)]
    last = [finished(talk.send("One")) for talk in talks]
    for question in ("Two", "Three"):
        for number, talk in enumerate(talks):
            reply = finished(talk.send(question))
            assert reply.stats.cached_tokens >= last[number].stats.prompt_tokens > 900
            assert reply.tokens == fresh(roomy["llama"], talk.messages[:-1], "chat", **BRIEF)
            last[number] = reply


@pytest.mark.parametrize("kind", ["qwen35", "gemma3", "mamba"])
def test_a_model_that_cannot_be_cut_goes_back_to_a_checkpoint(load, fresh, roomy, kind):
    model, shared = load(roomy[kind]), noise(2000)
    first, second = (shared + noise(50, seed) for seed in (1, 2))
    third = shared[:1800] + noise(300, 3)
    finished(model.complete(first, **BRIEF))
    for prompt, least in ((second, 1950), (first, 2050 - 12), (third, 1800 - 512)):
        reply = finished(model.complete(prompt, **BRIEF))
        assert reply.stats.cached_tokens >= least
        assert reply.tokens == fresh(roomy[kind], prompt, **BRIEF)


def test_texts_with_a_common_start_share_its_cells(load, fresh, together, roomy):
    model = load(roomy["llama"], context=768)
    prompts = [noise(500) + noise(20, seed) for seed in range(1, 5)]
    replies = [model.complete(prompt, speculation="off", **BRIEF) for prompt in prompts]
    passes = together(model, replies)
    assert max(map(len, passes)) == 4
    assert sum(len(part.tokens) for parts in passes for part in parts) < 500 + 4 * (20 + 12 + 32)
    assert [r.tokens for r in replies] == [fresh(roomy["llama"], p, **BRIEF) for p in prompts]


def test_the_least_recently_used_sequence_goes_first(load, roomy, monkeypatch):
    monkeypatch.setattr(pipeline, "_TARGET_CACHE_SHARE", 0)
    model = load(roomy["llama"], context=1024, flash_attention=True)

    def reused(seed):
        return finished(model.complete(noise(300, seed), **BRIEF)).stats.cached_tokens > 290

    assert [reused(seed) for seed in (1, 2, 3, 1, 4)] == [False, False, False, True, False]
    assert [reused(seed) for seed in (1, 3, 2)] == [True, True, False]


def test_forgetting_drops_every_sequence(load, roomy):
    model = load(roomy["llama"])
    for seed in (1, 2):
        finished(model.complete(noise(300, seed), **BRIEF))
    engine_of(model).forget()
    assert finished(model.complete(noise(300, 1), **BRIEF)).stats.cached_tokens == 0


@pytest.mark.parametrize("context", [4096, 512], ids=["in the context", "in main memory"])
@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_only_the_same_salt_reuses_a_prompt(load, roomy, kind, context):
    model = load(roomy[kind], roomy[kind], context=context, flash_attention=True)

    def cached(salt):
        reply = finished(model.complete(noise(300), cache_salt=salt, speculation=2, **BRIEF))
        return reply.stats.cached_tokens

    salts = (None, "", "a")
    assert list(map(cached, salts)) == [0, 0, 0]
    draft = engine_of(model).drafts[0].context
    assert not any(count for sequence in draft.sequences for count in sequence.shared.values())
    assert min(map(cached, salts)) > 280


def test_requests_with_other_salts_share_nothing_while_they_run(load, together, roomy):
    model = load(roomy["llama"], flash_attention=True)
    replies = [model.complete(noise(300), cache_salt=salt, **BRIEF) for salt in "aab"]
    together(model, replies)
    assert [reply.stats.cached_tokens > 250 for reply in replies] == [False, True, False]
    assert replies[2].stats.cached_tokens == 0
