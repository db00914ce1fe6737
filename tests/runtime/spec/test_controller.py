"""The planner on recorded models, where the clock is a number."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.loading.profile import Profile, estimate, spot_check, through
from localspec.spec.controller import SpecController
from localspec.spec.cost_curve import CostCurve
from localspec.spec.draft_tree import DraftTree
from localspec.spec.pricing import Prices
from localspec.spec.shapes import ShapeBucket
from localspec.spec.tree import best_first
from tests.support import replay
from tests.support.replay import SIZE, recorded

TARGET = replay.shaped(1.0, {1: 1, 32: 5})


def steps_of(recording, draft_curve, measured=TARGET):
    played = replay.Replay([TARGET, draft_curve], replay.Variant(), SIZE, measured)
    return (step for [step] in played.steps(recording)), played.drafts[0]


def test_a_slow_draft_is_disabled_says_why_and_is_enabled_when_it_is_cheap():
    curve = list(TARGET)
    steps, _ = steps_of(recorded(900, right=0.9), curve)
    early = [next(steps) for _ in range(40)]
    assert all("too slow" in step.disabled_reason and not step.num_drafted for step in early[3:])
    curve[:] = [time / 20 for time in curve]
    late = list(steps)[-40:-2]
    assert not any(step.disabled_reason for step in late)
    assert sum(len(step.token_ids) for step in late) > 2.5 * len(late)


def test_a_draft_that_turns_slow_is_disabled():
    curve = [time / 20 for time in TARGET]
    steps, _ = steps_of(recorded(600, right=0.9), curve)
    assert not any(next(steps).disabled_reason for _ in range(20))
    curve[:] = TARGET
    assert "too slow" in [next(steps) for _ in range(5)][-1].disabled_reason


def test_a_confidently_wrong_draft_is_disabled_and_costs_little():
    recording, cheap = recorded(600, right=0), replay.shaped(0.1, {1: 1, 32: 8})
    steps = list(steps_of(recording, cheap)[0])
    assert "wrong too often" in steps[-3].disabled_reason
    assert sum(bool(step.disabled_reason) for step in steps) > 500
    played = replay.Replay([TARGET, cheap], replay.Variant(), SIZE)
    learning, later = played.speedups([recording, recording])
    assert learning > 0.95
    assert later > 0.98


@pytest.mark.parametrize("device", ["CUDA-like", "Metal-like"])
def test_a_useless_draft_costs_a_gpu_little_even_in_the_first_reply(device):
    played = replay.Replay(replay.GPUS[device][::2], replay.Variant(), SIZE, gpu=True)
    first, *later = played.speedups([recorded(100, right=0, prompt=700)] * 3)
    assert first > 0.95
    assert min(later) > 0.97


def test_an_untried_draft_prefills_a_long_prompt_only_once_it_has_been_right():
    def prefilled(right):
        steps, context = steps_of(
            recorded(60, right, prompt=500), replay.shaped(0.05, {1: 1, 32: 3})
        )
        list(steps)
        return max(shape[0] for [shape] in context.shapes)

    assert prefilled(right=0) < 40
    assert prefilled(right=1) > 490


def test_a_request_that_is_behind_plain_decoding_takes_only_safer_bets():
    times, probs = [1.0, 1.3, 1.6, 1.9], [0.9, 0.5, 0.35]
    assert [Prices(times, 1.0, lead).best_count(probs) for lead in (5, 0, -1, -3)] == [3, 3, 1, 0]


def test_a_draft_is_long_only_where_that_is_cheap_or_the_reply_is_far_ahead():
    text = recorded(400, right=1)
    copied = replace(text, prompt=[*text.prompt, *text.reply, SIZE - 1, *text.prompt])

    def drafted(slope, speculation="auto"):
        curves = [replay.shaped(1.0, {1: 1, 32: 1 + 31 * slope}), [0.001] * 32]
        played = replay.Replay(curves, replay.Variant(speculation), SIZE)
        played.speedups([copied] * 3)  # The planner comes to trust the lookup.
        return [step.num_drafted for [step] in played.steps(copied)]

    dear = drafted(0.3)
    assert dear[1] <= 10 < 20 < max(dear)
    assert drafted(0.05)[1] > 20
    assert drafted(0.3, speculation=24)[1] == 24


def test_a_size_that_wastes_a_little_in_every_pass_is_given_up():
    bucket, prices, sizes = ShapeBucket(), Prices([1.0, 1.01], 1.0), []
    for probs in [[0.9]] * 5 + [[]] * 100:
        sizes.append(bucket.fit_trees([probs], prices, 40, 1000))
        bucket.record(sizes[-1], 0.0)
    assert (sizes[0], sizes[15], sizes[-1]) == (2, 2, 1)


def test_a_draft_that_becomes_right_is_enabled():
    recording = recorded(1500, right=0)
    recording.rows[1][200:] = recording.rows[0][200:]
    steps = list(steps_of(recording, replay.shaped(0.1, {1: 1, 32: 8}))[0])
    assert steps[150].disabled_reason
    assert all(len(step.token_ids) > 2 for step in steps[-20:-2])


def test_a_curve_that_was_measured_too_steep_is_corrected():
    steep = replay.shaped(1.0, {1: 1, 32: 22})
    steps, _ = steps_of(recorded(300, right=0.9), replay.shaped(0.1, {1: 1, 32: 8}), steep)
    late = list(steps)[-22:-2]
    assert sum(len(step.token_ids) for step in late) > 2.5 * len(late)


def test_a_hopeless_cached_curve_is_replaced_at_the_next_load():
    def timer(rows):
        return TARGET[rows - 1]

    cached = CostCurve([*replay.shaped(5.0, {1: 1, 32: 40}), 0, 0])
    assert spot_check(cached, timer).times(0) == pytest.approx(TARGET)
    slower = CostCurve([2 * time for time in TARGET] + [0, 0])
    assert spot_check(slower, timer) is slower
    assert slower.times(0) == pytest.approx(TARGET)


@pytest.mark.parametrize(("seconds", "static_shapes"), [(0.02, True), (0.2, False)])
def test_only_quick_passes_are_held_and_timed_once_they_repeat(seconds, static_shapes):
    timed = []

    def timer(rows):
        timed.append(rows)
        return seconds * TARGET[rows - 1] + (0 if timed[-3:] == [rows] * 3 else 0.003)

    context = SimpleNamespace(static_shapes=True, size=4096)
    times = Profile(context, timer).curve.times(0)
    assert context.static_shapes is static_shapes
    assert times[7] == pytest.approx(seconds * TARGET[7] + (0 if static_shapes else 0.003))


def test_a_first_curve_costs_a_few_small_passes():
    timed = []
    curve = estimate(32, lambda rows: timed.append(rows) or TARGET[rows - 1])
    assert curve.times(0) == pytest.approx(TARGET)
    assert sum(timed) < 16


@pytest.mark.parametrize(
    ("timed", "expected"),
    [
        ({1: 1, 4: 1.3, 8: 2.1}, {2: 1.1, 6: 1.7, 10: 2.5}),
        ({1: 1, 4: 9, 8: 2}, {4: 2, 8: 2, 10: 2.04}),
        ({1: 1, 4: 1.5, 8: 30}, {8: 3}),
        ({1: 5, 4: 1, 8: 1.4}, {1: 1}),
        ({1: 1}, {1: 1, 2: 1.02}),
    ],
)
def test_a_hiccup_is_cut_from_a_first_curve(timed, expected):
    times = through(timed, 10)
    assert {rows: times[rows - 1] for rows in expected} == pytest.approx(expected)


def test_the_draft_prefills_nothing_before_the_first_token():
    steps, context = steps_of(recorded(50, right=0.9), replay.shaped(0.05, {1: 1, 32: 5}))
    next(steps)
    assert context.seconds == 0
    assert next(steps).draft_prompt_seconds > 0


def test_a_long_prompt_is_not_prefilled_for_a_short_reply():
    steps, context = steps_of(recorded(12, 0.9, prompt=3000), replay.shaped(0.1, {1: 1, 32: 8}))
    assert sum(len(step.token_ids) for step in steps) == 12
    assert context.seconds < replay.cost(context.curve, 300)


def test_speculation_shrinks_as_the_batch_fills():
    curves = [replay.shaped(1.0, {1: 1, 8: 1.1, 32: 4}), replay.shaped(0.02, {1: 1, 32: 3})]

    def drafts_and_speed(count):
        played = replay.Replay(curves, replay.Variant(), SIZE)
        passes = list(played.steps(*(recorded(200, 0.8, seed=n) for n in range(count))))
        full = [steps for steps in passes[1:] if len(steps) == count]
        return np.mean(
            [step.num_drafted for steps in full for step in steps]
        ), count / played.clock()

    alone, together = drafts_and_speed(1), drafts_and_speed(8)
    assert 0 < together[0] < alone[0] / 2
    assert together[1] > 1.3 * alone[1]


def test_draft_tokens_go_to_the_request_where_they_are_likeliest():
    looping, novel = recorded(120, 0, prompt=200), recorded(120, 0, seed=1)
    looping.reply[:] = looping.prompt[50:170]
    played = replay.Replay([TARGET], replay.Variant(drafts=0), SIZE)
    both = [steps for steps in played.steps(looping, novel) if len(steps) == 2]
    assert sum(first.num_drafted for first, _ in both) > 100
    assert sum(second.num_drafted for _, second in both) == 0


def on_gpu(*recordings, **variant):
    played = replay.Replay(replay.GPUS["CUDA-like"][::2], replay.Variant(**variant), SIZE, gpu=True)
    for _ in played.steps(*recordings):
        pass
    return played


@pytest.mark.parametrize("texts", [1, 3])
def test_static_shapes_are_reused_and_pay_on_a_gpu(texts):
    recordings = [recorded(400, 0.75, seed=n) for n in range(texts)]
    held, free = on_gpu(*recordings), on_gpu(*recordings, static_shapes=False)
    assert min(held.target.reuse(), held.drafts[0].reuse()) > 0.8 > free.target.reuse()
    assert held.clock() < free.clock()


def test_a_held_shape_widens_for_a_long_copy_and_narrows_after_it():
    recording = recorded(400, 0, prompt=200)
    recording.reply[50:200] = recording.prompt[20:170]
    rows = [part[0] for [part] in on_gpu(recording, drafts=0).target.shapes if part[1]]
    assert (rows[20], max(rows[1:]), rows[-1]) == (1, 32, 1)


def test_padding_is_never_a_draft_token():
    tree = DraftTree(None, None, [], ())
    for token, prob in ((6, 0.5), (7, 0.2)):
        tree.add(tree.root, token, "draft").set_prob(prob)
    tree.chosen = [tree.root, *tree.nodes]
    tree.pad(6, 3)
    assert [node.path for node in tree.chosen] == [(), (6,), (), (7,), (), ()]
    assert tree.batch().parents == [-1, 0, 1, 0, 0, 0]
    assert [len(node.children) for node in tree.chosen] == [2, 0, 0, 0, 0, 0]


def test_time_outside_the_passes_counts(monkeypatch):
    def slow_learning(spec_controller, plan, outcome):
        played.target.seconds += 2
        learn(spec_controller, plan, outcome)

    learn = SpecController.accept
    monkeypatch.setattr(SpecController, "accept", slow_learning)
    played = replay.Replay([TARGET, replay.shaped(0.02, {1: 1, 32: 3})], replay.Variant(), SIZE)
    [step] = list(played.steps(recorded(300, 0.8)))[-5]
    believed = played.spec_controller.curve.times(300)[step.num_drafted]
    assert believed == pytest.approx(TARGET[step.num_drafted] + 2, rel=0.1)


@pytest.mark.parametrize(
    ("prices", "count"),
    [([1, 1.9, 2.8, 3.7], 0), ([1, 1.2, 2.2, 3.2], 1), ([1, 1.9, 2.8, 2.0], 3), ([1], 0)],
)
def test_every_count_is_considered_on_a_jagged_curve(prices, count):
    assert Prices(prices, 1.0).best_count([0.8, 0.6, 0.4]) == count


def test_the_curve_follows_a_growing_context_and_ignores_a_hiccup():
    def truth(rows, length):
        return 1 + 0.2 * rows + length / 1000 * (0.3 + 0.1 * rows)

    random = np.random.default_rng(0)
    curve = CostCurve([truth(rows, 0) for rows in range(1, 17)] + [0, 0])
    for length in range(0, 4000, 8):
        rows = int(random.integers(2, 6))
        curve.observe(rows, length, 1, truth(rows, length) * random.normal(1, 0.04))
    curve.observe(3, 4000, 1, 100.0)
    for rows in (1, 3, 12):
        assert curve.times(4000)[rows - 1] == pytest.approx(truth(rows, 4000), rel=0.15)
    assert curve.times(0)[2] == pytest.approx(truth(3, 0), rel=0.25)


@given(st.lists(st.tuples(st.integers(0, 30), st.floats(0.01, 1)), max_size=30), st.integers(1, 4))
def test_chosen_nodes_are_a_tree_with_few_leaves(growth, most_leaves):
    tree = DraftTree(None, None, [], ())
    for token, (parent, prob) in enumerate(growth):
        nodes = [tree.root, *tree.nodes]
        tree.add(nodes[parent % len(nodes)], token, "draft").set_prob(prob)
    rows = [tree.root, *best_first(tree.nodes, 20, most_leaves - 1)]
    assert all(node.parent in rows[:index] for index, node in enumerate(rows) if index)
    assert len(set(rows) - {node.parent for node in rows}) <= most_leaves


def test_a_hard_reply_does_not_disable_a_good_draft_for_the_next():
    costly = [replay.shaped(1.0, {1: 1, 32: 9}), replay.shaped(0.15, {1: 1, 32: 8})]
    played = replay.Replay(costly, replay.Variant(), SIZE)
    played.speedups([recorded(400, right=0.9)])
    assert "wrong too often" in list(played.steps(recorded(300, 0, seed=1)))[-3][0].disabled_reason
    assert played.speedups([recorded(50, right=0.9, seed=2)])[0] > 1.3


def test_bad_luck_at_the_start_does_not_disable_a_good_draft_for_the_whole_reply():
    costly = [replay.shaped(1.0, {1: 1, 32: 9}), replay.shaped(0.15, {1: 1, 32: 8})]
    played, unlucky = replay.Replay(costly, replay.Variant(), SIZE), recorded(100, 1, seed=1)
    unlucky.rows[1][:3] = recorded(100, 0, seed=1).rows[1][:3]
    assert played.speedups([unlucky])[0] > 1.5


def test_timings_that_are_sometimes_slow_do_not_bias_the_curve():
    curve = CostCurve([0.001] * 4 + [0, 0])
    for number in range(20_000):
        curve.observe(1, 0, 1, 0.002 if number % 13 == 0 else 0.001)
    assert curve.times(0)[0] == pytest.approx(0.001, rel=0.06)
