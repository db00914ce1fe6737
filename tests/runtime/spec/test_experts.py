"""The planner on a mixture of experts, where a token costs the experts that it adds."""

import pytest

import localspec
from localspec.backend.kv.sequence import LlamaSequence
from localspec.loading import profile
from localspec.loading.profile import estimate, spot_check
from localspec.spec.cost_curve import CostCurve
from tests.support import replay, tiny
from tests.support.replay import SIZE, recorded

# A pass of one token takes 20 ms, half of it for its experts. Each token uses a tenth of those that
# its text favours, and adds a little arithmetic.
MIXTURE = [0.01 + 0.1 * (1 - 0.9**count) + 0.0002 * (count - 1) for count in range(1, 65)]
DRAFT = replay.shaped(0.0005, {1: 1, 32: 3})


def timer(count):
    return MIXTURE[count - 1]


def played(target, curve):
    result = replay.Replay([target, DRAFT], replay.Variant(lookup=False), SIZE)
    result.spec_controller.curve = curve
    return result


def test_a_first_curve_bends_as_the_number_of_experts_does():
    assert estimate(32, timer, mixture=True).times(0) == pytest.approx(MIXTURE[:32], rel=0.05)
    assert estimate(32, timer).times(0)[31] > 1.5 * MIXTURE[31]


def test_beyond_the_curve_a_token_costs_no_more_than_the_last_ones_did():
    times = estimate(32, timer, mixture=True).times(0, 1, 64)
    assert times[32:] == pytest.approx(MIXTURE[32:], rel=0.3)
    assert CostCurve([*MIXTURE[:32], 0, 0]).times(0, 1, 64)[63] > 1.8 * MIXTURE[63]


def test_a_slow_mixture_is_not_timed_on_large_passes():
    timed = []
    curve = estimate(32, lambda count: timed.append(count) or 20 * timer(count), mixture=True)
    assert (max(timed), curve.max_tokens) == (8, 32)


def test_a_cached_curve_that_is_too_steep_is_replaced_by_a_bent_one():
    cached = CostCurve([*replay.shaped(0.02, {1: 1, 32: 64}), 0, 0], mixture=True)
    assert spot_check(cached, timer).times(0) == pytest.approx(MIXTURE[:32], rel=0.05)


def test_a_mixture_verifies_fewer_tokens_than_a_dense_model_and_still_gains():
    def drafted(target):
        curve = CostCurve([*target[:32], 0, 0])
        steps = list(played(target, curve).steps(recorded(100, right=0.75)))
        return sum(step.num_drafted for [step] in steps) / len(steps)

    assert drafted(MIXTURE) < 0.8 * drafted(replay.shaped(0.02, {1: 1, 32: 2}))
    curve = estimate(32, timer, mixture=True)
    assert played(MIXTURE, curve).speedups([recorded(100, right=0.75)])[0] > 1.05


def test_several_replies_use_the_cheap_tokens_of_a_large_pass_from_the_start():
    def drafted_at_first(mixture):
        run = played(MIXTURE, estimate(32, timer, mixture=mixture))
        steps = run.steps(*(recorded(40, right=0.8, prompt=4, seed=seed) for seed in range(4)))
        counts = (sum(output.num_drafted for output in outputs) for outputs in steps)
        return sum(list(counts)[:4])

    assert drafted_at_first(mixture=True) > 1.2 * drafted_at_first(mixture=False)


@pytest.mark.parametrize(("kind", "largest"), [("qwen3moe", 32), ("llama", 8)])
def test_only_a_mixture_is_timed_on_a_text(tmp_path, monkeypatch, kind, largest):
    fed, feed = [], LlamaSequence.feed

    def record(sequence, tokens, outputs=1):
        fed.append(list(tokens))
        return feed(sequence, tokens, outputs)

    monkeypatch.setattr(LlamaSequence, "feed", record)
    monkeypatch.setattr(profile, "_MOST_SECONDS", float("inf"))
    with localspec.load(tiny.random_model(tmp_path / "model.gguf", kind), None) as model:
        longest = max(fed, key=len)
        assert len(longest) == largest
        assert (longest == model.tokenize(profile._TEXT)[:largest]) is (kind == "qwen3moe")
