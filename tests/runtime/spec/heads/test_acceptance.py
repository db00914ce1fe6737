"""A wrongly driven head still gives the right text, so these count its accepted tokens."""

import numpy as np
import pytest

import localspec
from localspec import Step, Text
from localspec.api.model import engine_of
from localspec.backend.context import head as head_context
from localspec.backend.kv.head_state import HeadKVState
from localspec.backend.kv.hidden_states import HiddenStateReader
from tests.support import rules
from tests.support.architectures import KINDS, tapped
from tests.support.planning import FixedCurve

START, TOKENS, CHAIN = 100, 73, 5
READ_LAYERS = [kind for kind in KINDS if kind.startswith(("dflash", "dspark", "eagle3"))]


@pytest.fixture
def count(load, tmp_path):
    """The events of a reply, which must be the right text however the head fares."""

    def run(kind, target=None, speculation=CHAIN, **changes):
        model, head = rules.pair(tmp_path, kind, target, **changes)
        options = {"max_tokens": TOKENS, "temperature": 0, "speculation": speculation}
        reply = load(model, head or "built-in").complete(rules.prompt(START), **options)
        events = list(reply.events())
        assert reply.text() == rules.text(START + rules.PROMPT_WORDS, TOKENS)
        return events

    return run


def acceptance(events):
    stats = events[-1].stats
    assert stats.drafted >= TOKENS * 3 // 4
    return stats.acceptance_rate


@pytest.mark.parametrize(
    ("kind", "target"),
    [*KINDS.items(), ("dflash", "qwen35"), ("dspark", "gemma4"), ("eagle3", "qwen35")],
)
def test_a_head_that_knows_the_rule_is_accepted(count, kind, target):
    events = count(kind, target)
    assert acceptance(events) > 0.95
    assert {event.source for event in events if isinstance(event, Text)} == {"target", "head"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_is_right_again_after_each_wrong_draft_token(count, kind):
    steps = [event for event in count(kind, gaps=True) if isinstance(event, Step)]
    corrections = [step.tokens[-1] for step in steps if step.accepted < step.drafted]
    assert len(corrections) >= TOKENS // 11 - 1
    assert all(map(rules.is_gap, corrections))


@pytest.mark.parametrize("kind", KINDS)
def test_the_planner_makes_use_of_a_head(count, kind):
    assert count(kind, speculation="auto", gaps=True)[-1].stats.tokens_per_step > 3


def test_a_block_is_shorter_where_verifying_a_token_is_dear(load, tmp_path):
    files = rules.pair(tmp_path, "dflash", None)

    def first_block(cost_of_a_token):
        model = load(*files)
        engine, sizes = engine_of(model), []
        engine.spec_controller.curve = FixedCurve(1000.0, cost_of_a_token)
        run = engine.drafts[0].run
        engine.drafts[0].run = lambda *given: sizes.append(done := run(*given)) or done
        model.complete(rules.prompt(START), max_tokens=20, temperature=0).text()
        return sizes[0][0]

    assert first_block(0.3) < first_block(0.01)


def shifted(start, rows, seen):
    return np.vstack([seen[-1][-1] if seen else rows[0] * 0, rows[:-1]])


def stale(start, rows, seen):
    return rows if start < rules.PROMPT_WORDS else np.tile(seen[0][-1], (len(rows), 1))


def without_the_prompt(start, rows, seen):
    return rows * (np.arange(start, start + len(rows)) >= rules.PROMPT_WORDS - 1)[:, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        (kind, mistake)
        for kind in KINDS
        for mistake in (shifted, stale, without_the_prompt)
        if (kind, mistake) != ("assistant", without_the_prompt)  # It reads the target's cache.
    ],
)
def test_wrong_states_are_noticed(count, monkeypatch, kind, mistake):
    add, seen = HeadKVState.add, []

    def adding(head_state, start, rows):
        if not start:
            seen.clear()
        if len(rows):
            add(head_state, start, mistake(start, rows, seen))
            seen.append(rows)

    monkeypatch.setattr(HeadKVState, "add", adding)
    assert acceptance(count(kind)) < 0.4


@pytest.mark.slow
@pytest.mark.parametrize("kind", READ_LAYERS)
@pytest.mark.parametrize("which", range(3))
def test_one_wrong_layer_is_noticed(count, kind, which):
    layers = tapped(rules.SIZE)
    layers[which] -= 1
    assert acceptance(count(kind, keys={"target_layers": layers})) < 0.4


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in READ_LAYERS])
def test_the_last_layer_s_input_for_its_output_is_noticed(count, monkeypatch, kind):
    def hidden_reader(context, layers=None, masked=False):
        is_target = layers is not None
        return HiddenStateReader(context, [rules.SIZE.layers - 1] if is_target else (), masked)

    monkeypatch.setattr(head_context, "HiddenStateReader", hidden_reader)
    assert acceptance(count(kind)) < 0.4


def test_an_eagle_3_head_that_skips_the_logits_of_its_prefill_still_reads_its_cache(tmp_path):
    """The rule needs a cell from far back in the prompt."""
    target, head = rules.pair(tmp_path, "eagle3-d2t")
    with localspec.load(target, head, threads=1) as model:
        context, flags = engine_of(model).drafts[-1].context, []
        if not context.draft_vocab:
            pytest.skip("This processor has none of our kernels.")
        run = context._handle.run
        context._handle.run = lambda batch: (
            flags.append(*context.draft_vocab.fills_cache),
            run(batch),
        )
        reply = model.complete(rules.prompt(), temperature=0, max_tokens=24, speculation=3)
        assert reply.text() == rules.text(rules.PROMPT_WORDS, 24)
    assert (flags[:2], reply.stats.acceptance_rate) == ([True, False], 1)
