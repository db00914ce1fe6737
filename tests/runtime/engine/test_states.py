"""A hybrid takes memory for the recurrent states of further replies only when they overlap."""

import threading

import numpy as np
import pytest

import localspec
from localspec.api.internal import grow_context
from localspec.api.model import engine_of
from localspec.backend.context.llama_context import LlamaContext
from localspec.engine import outputs
from localspec.engine.cache.host import PromptCache
from localspec.engine.cache.manager import KVCacheManager
from localspec.loading import loader
from localspec.loading.profile import CURVES
from tests.support import rules
from tests.support.growing import least_memory, limit_main_memory
from tests.support.texts import finished, noise

BRIEF = {"max_tokens": 40, "seed": 1}


def sequences(model):
    return len(engine_of(model).target.sequences)


def overlapping(model, count, first=0):
    return [model.complete(noise(30, seed), **BRIEF) for seed in range(first, first + count)]


def test_replies_that_do_not_overlap_share_one_sequence(load, roomy):
    model = load(roomy["qwen35"])
    cancelled = model.complete(noise(30), **BRIEF)
    next(iter(cancelled))
    cancelled.cancel()
    replies = [finished(model.complete(noise(100, seed), **BRIEF)) for seed in (1, 2, 1)]
    assert (sequences(model), replies[-1].stats.cached_tokens) == (1, 88)


@pytest.mark.parametrize("kind", ["qwen35", "mamba"])
def test_sequences_come_with_the_replies_and_keep_the_cache(load, fresh, together, roomy, kind):
    model = load(roomy[kind], roomy[kind], parallel=3)
    finished(model.complete(noise(100, 9), **BRIEF))
    for count, expected in ((2, 2), (5, 3)):
        passes = together(model, replies := overlapping(model, count))
        assert (sequences(model), max(map(len, passes))) == (expected, expected)
        assert [draft.context.settings.parallel for draft in engine_of(model).drafts] in (
            [],
            [expected],
        )
    alone = [fresh(roomy[kind], noise(30, seed), **BRIEF) for seed in range(5)]
    assert [reply.tokens for reply in replies] == alone
    assert finished(model.complete(noise(100, 9), **BRIEF)).stats.cached_tokens == 88


def test_a_running_reply_goes_on_when_another_joins(load, fresh, roomy, prefilled, monkeypatch):
    model, joined = load(roomy["qwen35"]), threading.Event()
    first = model.complete(noise(30), speculation="off", **BRIEF)
    next(event for event in first.events() if type(event) is localspec.Step)
    engine_of(model).thread.submit(joined.wait)
    monkeypatch.setattr(outputs, "_STEPS_AHEAD", 10**6)
    [second] = overlapping(model, 1, first=1)
    second._processor.poll()
    joined.set()
    finished(first), finished(second)
    assert (sequences(model), sum(prefilled)) == (2, 60)
    assert first.tokens == fresh(roomy["qwen35"], noise(30), **BRIEF)


def test_without_memory_replies_take_turns_until_there_is_some(
    load, fresh, together, roomy, monkeypatch
):
    model = load(roomy["mamba"])
    with monkeypatch.context() as patch:
        limit_main_memory(patch, model, engine_of(model).plan.placement.host)
        together(model, replies := overlapping(model, 2))
    assert (sequences(model), "take turns" in replies[1].notices[-1]) == (1, True)
    assert replies[1].tokens == fresh(roomy["mamba"], noise(30, 1), **BRIEF)
    together(model, overlapping(model, 2))
    assert sequences(model) == 2


def test_a_failed_allocation_is_not_tried_again(load, together, roomy, monkeypatch):
    def short_of_memory(weights, settings):
        tried.append(settings.parallel)
        if settings.parallel > 1:
            raise localspec.LoadError("out of memory")
        return LlamaContext(weights, settings)

    model, tried = load(roomy["qwen35"]), []
    monkeypatch.setattr(loader, "LlamaContext", short_of_memory)
    for first in (0, 2):
        together(model, replies := overlapping(model, 2, first))
        assert [len(reply.tokens) for reply in replies] == [40, 40]
    assert tried == [2, 1]


@pytest.mark.usefixtures("small_start")
def test_a_growing_context_keeps_its_sequences_or_takes_their_memory(
    load, together, roomy, monkeypatch
):
    model = load(roomy["qwen35"], kernels="off")
    together(model, overlapping(model, 4))
    grow_context(model, 512)
    assert sequences(model) == 4
    together(model, [model.complete(noise(60, seed), **BRIEF) for seed in (5, 6)])
    copy = engine_of(model)._growth._bytes_in_use()
    limit_main_memory(monkeypatch, model, least_memory(model, 4096) + copy + 100)
    grow_context(model, 4096)
    assert (engine_of(model).target.size, sequences(model)) == (4096, 1)
    again = [finished(model.complete(noise(60, seed), **BRIEF)) for seed in (5, 6)]
    assert [reply.stats.cached_tokens for reply in again] == [48, 48]


def test_a_draft_model_that_shares_cells_follows_its_target_to_fewer_sequences(load, roomy):
    def cache_manager(parallel):
        model = load(roomy["llama"], context=2048, parallel=parallel, flash_attention=True)
        return KVCacheManager(engine_of(model).target, PromptCache(1 << 30, None, can_seq_rm=True))

    def last_logits(manager, text):
        sequence = manager.allocate(text[:-1], None)
        cached.append(len(sequence.tokens))
        logits = np.array(sequence.feed(text[len(sequence.tokens) :]))
        manager.free(sequence)
        return logits

    # The first two start alike, and so do the next two, and so on.
    texts = [[10 + n // 2] * 40 + [30 + n] * 40 for n in range(12)]
    before, after, cached = cache_manager(4), cache_manager(1), []
    wanted = [last_logits(before, text) for text in texts]
    after.take_over(before.hand_over(with_cache=True))
    for text, logits in reversed(list(zip(texts, wanted, strict=True))):
        assert np.allclose(last_logits(after, text), logits, atol=0.1)
    assert cached[12:20] == [79] * 8


def test_a_block_of_16_gives_chains_of_15_with_a_cost_curve_of_their_own(load, tmp_path):
    target, head = rules.pair(tmp_path, "dflash", "qwen35", keys={"block_size": 16})
    load(target, kernels="off")
    curves = len(CURVES.read())
    model = load(target, head, kernels="off")
    assert len(CURVES.read()) == curves + 2, "one for the head, and another for the target"
    reply = model.complete(rules.prompt(), temperature=0, max_tokens=49, speculation=15)
    steps = [event for event in reply.events() if type(event) is localspec.Step]
    assert [step.accepted for step in steps] == [0, 15, 15, 15]
    assert reply.text() == rules.text(rules.PROMPT_WORDS, 49)
