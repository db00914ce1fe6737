"""Replies share passes, and each has the text that it would have alone."""

import asyncio
import itertools
import shutil

import pytest

import localspec
from localspec.api.model import engine_of
from localspec.spec.proposers.ngram import NgramState
from tests.support import tiny
from tests.support.processes import wait_until
from tests.support.systems import changes_a_loaded_file
from tests.support.texts import finished, noise


def asks(count, length=20, **options):
    return [(noise(length, seed), {"seed": seed} | options) for seed in range(count)]


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3moe", "qwen35", "mamba"])
def test_every_kind_of_model_batches(load, fresh, together, tmp_path, kind):
    target = tiny.random_model(tmp_path / "target.gguf", kind)
    model = load(target, tiny.random_model(tmp_path / "draft.gguf", kind, noise=0.4))
    asked = asks(4, 40, max_tokens=50)
    replies = [model.complete(prompt, **options) for prompt, options in asked]
    passes = together(model, replies)
    assert [reply.tokens for reply in replies] == [fresh(target, p, **o) for p, o in asked]
    drafting = [sum(len(part.parents) > 1 for part in parts) for parts in passes if len(parts) > 1]
    assert max(map(len, passes)) == 4
    # A model that recomputes after a wrong draft token drafts only for a single reply.
    assert max(drafting) <= 1 if kind == "mamba" else max(drafting) == 4


def test_each_reply_keeps_its_own_options(load, fresh, together, files):
    model = load(files["target"], files["good"], parallel=5)
    own = [
        {"temperature": 0, "speculation": "off"},
        {"seed": 1, "speculation": 3, "repeat_penalty": 1.4},
        {"seed": 2, "json_schema": {"type": "array", "items": {"type": "integer"}, "minItems": 9}},
        {"seed": 3, "speculation": "lookup", "stop": "e"},
        {"temperature": 0, "verify": "rejection"},
    ]
    replies = [model.complete("Once", max_tokens=40, **options) for options in own]
    assert max(map(len, together(model, replies))) == 5
    for reply, options in zip(replies, own, strict=True):
        assert reply.tokens == fresh(files["target"], "Once", max_tokens=40, **options)


@pytest.mark.parametrize("parallel", [1, 3])
def test_no_more_than_parallel_share_a_pass(load, together, files, parallel):
    model = load(files["target"], parallel=parallel)
    replies = [model.complete(p, **o) for p, o in asks(6, max_tokens=10, speculation="off")]
    passes = together(model, replies)
    assert (max(map(len, passes)), len(passes)) == (parallel, 60 // parallel)


def test_a_long_prompt_does_not_stall_the_others(load, together, roomy):
    model = load(roomy["llama"])
    writing = model.complete("Hi", max_tokens=100, speculation="off")
    passes = together(model, [writing, model.complete(noise(2000), max_tokens=1)])
    slices = [parts for parts in passes[1:] if any(not part.parents for part in parts)]
    assert len(slices) > 50
    for tree, piece in slices:
        assert tree.parents
        assert len(piece.tokens) <= 32


def test_a_short_request_is_not_stuck_behind_long_ones(load, fresh, together, roomy):
    model, asked = load(roomy["llama"], parallel=2), asks(2, max_tokens=300, speculation="off")
    replies = [model.complete(prompt, **options) for prompt, options in asked]
    passes = together(model, [*replies, model.complete("Z?", max_tokens=3)])
    short = model.tokenize("Z?")
    assert any(part.tokens == short for parts in passes[:40] for part in parts)
    assert [reply.tokens for reply in replies] == [fresh(roomy["llama"], p, **o) for p, o in asked]


@pytest.mark.parametrize(("length", "tokens"), [(480, 5), (300, 200)])
def test_a_stream_of_short_requests_starves_nobody(load, files, length, tokens):
    model, served = load(files["target"]), itertools.count()
    victim = model.complete(noise(length), max_tokens=tokens, speculation="off")

    async def client():
        while not victim.finish_reason and (number := next(served)) < 400:
            await model.complete(noise(60, number), max_tokens=10 + number % 9).atext()

    async def crowd():
        await asyncio.gather(*(client() for _ in range(8)), victim.atext())

    asyncio.run(crowd())
    assert next(served) < 400


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35"])
def test_replies_that_outgrow_the_cells_wait_for_each_other(load, fresh, together, roomy, kind):
    model, asked = load(roomy[kind], roomy[kind], context=256), asks(4, 30, max_tokens=200)
    replies = [model.complete(prompt, **options) for prompt, options in asked]
    passes = together(model, replies)
    assert (max(map(len, passes)), len(passes[-2])) == (4, 1)
    assert [reply.tokens for reply in replies] == [fresh(roomy[kind], p, **o) for p, o in asked]


@pytest.mark.parametrize("parallel", [1, 2])
def test_one_thread_reads_two_replies_in_turn(load, fresh, files, parallel):
    model = load(files["target"], files["good"], parallel=parallel, context=256)
    asked = asks(2, 150, max_tokens=60)
    replies = [model.complete(prompt, **options) for prompt, options in asked]
    for _ in itertools.zip_longest(*(reply.events() for reply in replies)):
        pass
    assert [reply.tokens for reply in replies] == [fresh(files["target"], p, **o) for p, o in asked]


def test_a_failure_ends_only_its_own_reply(load, fresh, together, files):
    class Fussy:
        def propose(self, tokens, limit):
            return [1 // (tokens[0] != tiny.byte_token("!") or len(tokens) < 9)]

    model = load(files["target"], drafters=[Fussy()])
    failing, sound = (model.complete(prompt, seed=1, max_tokens=30) for prompt in "!?")
    together(model, [failing, sound])
    with pytest.raises(ZeroDivisionError):
        failing.text()
    assert sound.tokens == fresh(files["target"], "?", seed=1, max_tokens=30)


@pytest.mark.parametrize("method", ["sync", "draft", "accept"])
def test_a_failing_proposer_spares_the_replies_without_it(
    load, fresh, together, files, monkeypatch, method
):
    model = load(files["target"])
    monkeypatch.setattr(NgramState, method, lambda *_: 1 / 0)
    failing, sound = (
        model.complete(noise(100, n), seed=1, max_tokens=9, speculation=mode)
        for n, mode in enumerate(("auto", "off"))
    )
    together(model, [failing, sound])
    with pytest.raises(ZeroDivisionError):
        failing.text()
    assert sound.tokens == fresh(files["target"], noise(100, 1), seed=1, max_tokens=9)
    if method != "accept":
        again = finished(model.complete(noise(100, 0), max_tokens=1))
        assert again.stats.cached_tokens == 99


def test_a_reply_gains_no_lead_from_the_steps_that_it_shares_with_a_prefill(load, together, roomy):
    leads = []

    class Watcher:
        def propose(self, tokens, limit):
            leads.extend(r.spec.lead for r in engine_of(model).scheduler.running if r.spec)
            return []

    model = load(roomy["llama"], drafters=[Watcher()])
    together(
        model,
        [model.complete("Hi", max_tokens=30, seed=1), model.complete(noise(2000), max_tokens=1)],
    )
    assert len(leads) > 10
    assert set(leads) == {0}


@changes_a_loaded_file
def test_a_failing_draft_model_spares_the_replies_without_it(
    load, fresh, together, files, tmp_path
):
    model = load(files["target"], draft := shutil.copy(files["good"], tmp_path))
    shutil.copy(files["wrong"], draft)
    failing, sound = (model.complete("Hi", seed=1, max_tokens=9, speculation=s) for s in (2, "off"))
    together(model, [failing, sound])
    with pytest.raises(localspec.LocalspecError, match="has changed"):
        failing.text()
    assert sound.tokens == fresh(files["target"], "Hi", seed=1, max_tokens=9)


def test_cancelling_one_leaves_the_other_whole(load, fresh, files):
    class Canceller:
        def propose(self, tokens, limit):
            if len(tokens) > 12:
                doomed.cancel()
            return []

    model = load(files["target"], drafters=[Canceller()])
    doomed, sound = (model.complete(prompt, seed=1, max_tokens=60) for prompt in "!?")
    for _ in itertools.zip_longest(doomed.events(), sound.events()):
        pass
    assert (doomed.finish_reason, sound.finish_reason) == ("cancelled", "length")
    assert sound.tokens == fresh(files["target"], "?", seed=1, max_tokens=60)


def test_a_reply_that_is_cancelled_while_the_engine_is_idle_is_freed(load, files):
    model = load(files["target"])
    reply, engine = model.complete("unread", seed=1), engine_of(model)
    next(iter(reply))
    wait_until(lambda: not engine.thread._owner.locked())
    assert engine.scheduler.requests
    reply.cancel()
    wait_until(lambda: not engine.scheduler.requests)


def test_a_reply_that_nobody_holds_is_dropped(load, files):
    model = load(files["target"])
    next(iter(model.complete("forgotten", seed=1)))
    finished(model.complete("x", max_tokens=3))
    assert engine_of(model).scheduler.requests == []


def test_the_estimate_is_not_taken_from_a_stale_curve(load, files):
    model = load(files["target"], files["target"])  # Its curve says that a pass takes 1,000 s.
    events = model.complete("Hi", temperature=0, max_tokens=200).events()
    figures = [event.stats for event in events if isinstance(event, localspec.Step)]
    assert [stats.estimated_speedup for stats in figures[:3]] == [1, 1, 1]
    assert all(0 < stats.estimated_speedup <= stats.tokens_per_step for stats in figures)


def test_plain_decoding_gives_one_token_a_step_with_its_end(load, tmp_path):
    model = load(tiny.scripted_model(tmp_path / "m.gguf", ["Hel", "lo"]))
    stats = finished(model.chat("Hi", speculation="off")).stats
    assert (stats.tokens, stats.steps, stats.tokens_per_step) == (2, 3, 1)


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_crowd_of_long_prompts_is_prefilled_about_once(load, together, roomy, prefilled, kind):
    model = load(roomy[kind])
    together(model, [model.complete(p, **o) for p, o in asks(36, 500, max_tokens=8)])
    assert 36 * 490 < sum(prefilled) < 1.05 * 36 * 500
