"""The penalties and llama.cpp's other samplers, as a caller sees them."""

import collections
import contextlib

import numpy as np
import pytest

from localspec import OptionError, Step
from localspec.backend.model.sampling_defaults import sampling_defaults
from localspec.options import request_options
from localspec.sampling.sampler import Sampler
from localspec.spec.tree import Node
from localspec.spec.verify import rejection
from tests.support import tiny
from tests.support.planning import as_on_a_gpu
from tests.support.texts import finished

WORDS = [f"w{number} " for number in range(80)]
SAMPLERS = [
    {"presence_penalty": 1.5, "frequency_penalty": 0.2},
    {"repeat_penalty": 1.5, "repeat_last_n": -1},
    {"dry_multiplier": 2, "dry_allowed_length": 1},
    {"typical_p": 0.5},
    {"top_n_sigma": 0.3},
    {"xtc_probability": 0.5},
    {"xtc_probability": 0.5, "typical_p": 0.9, "temperature": 0},
    {"xtc_probability": 0.5, "dry_multiplier": 1, "top_n_sigma": 1, "grammar": "root ::= [a-z]*"},
]


@pytest.fixture
def looping(load, tmp_path):
    """Greedy tokens of a model that goes round 80 words. Each has a logit of 37.5, others 0."""
    model = load(tiny.scripted_model(tmp_path / "loop.gguf", WORDS, loop=True))
    (other,) = model.tokenize("x")

    def tokens(prompt="Hi", **options):
        # So a penalty that takes 8 from the next word ends the loop.
        asked = {"temperature": 0, "max_tokens": 90, "logit_bias": {other: 30}} | options
        written = finished(model.complete(prompt, **asked)).tokens
        return written.index(other) if other in written else None

    tokens.words = finished(model.complete("Hi", temperature=0, max_tokens=80)).tokens
    return tokens


@pytest.mark.parametrize(
    ("options", "ends_at"),
    [
        ({"repeat_penalty": 1.3}, None),
        ({"repeat_penalty": 1.3, "repeat_last_n": 79}, None),
        ({"repeat_penalty": 1.3, "repeat_last_n": 80}, 80),
        ({"repeat_penalty": 1.3, "repeat_last_n": 256}, 80),
        ({"repeat_penalty": 1.3, "repeat_last_n": -1}, 80),
        ({"repeat_penalty": 1.3, "repeat_last_n": 2**31 - 1}, 80),
        ({"presence_penalty": 8}, 80),
        ({"frequency_penalty": 8, "repeat_last_n": 0}, 80),
        ({"frequency_penalty": 4, "max_tokens": 170}, 160),
        ({"dry_multiplier": 8}, None),
        ({"dry_multiplier": 8, "dry_penalty_last_n": -1}, 82),
        ({"dry_multiplier": 8, "dry_penalty_last_n": 2**31 - 1, "dry_allowed_length": 5}, 85),
        ({"dry_multiplier": 1, "dry_penalty_last_n": 99, "dry_base": 2}, 85),
        ({"dry_multiplier": 8, "dry_penalty_last_n": -1, "dry_sequence_breakers": ["w1 "]}, 84),
        ({"dry_multiplier": 8, "dry_penalty_last_n": -1, "dry_sequence_breakers": ["é😀"]}, 82),
        ({"dry_multiplier": 8, "dry_penalty_last_n": -1, "dry_sequence_breakers": []}, 82),
    ],
    ids=str,
)
def test_a_penalty_breaks_a_loop_that_is_within_its_window(looping, options, ends_at):
    assert looping(**options) == ends_at


@pytest.mark.parametrize(
    ("options", "ends_at"),
    [
        ({"repeat_penalty": 1.3, "repeat_last_n": 80}, 0),
        ({"dry_multiplier": 8, "dry_penalty_last_n": -1}, 2),
        ({"presence_penalty": 8}, 80),
        ({"frequency_penalty": 8}, 80),
    ],
    ids=str,
)
def test_windows_reach_into_the_prompt_and_counts_do_not(looping, options, ends_at):
    assert looping(looping.words, **options) == ends_at


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("options", SAMPLERS, ids=str)
def test_speculation_changes_no_token(load, files, options, on_device):
    with as_on_a_gpu() if on_device else contextlib.nullcontext():
        model = load(files["target"], files["good"])
    asked = {"seed": 3, "max_tokens": 80, "ignore_eos": True}
    plain, chain, tree = (
        finished(model.complete("Hi", speculation=mode, **asked | options))
        for mode in ("off", 3, "auto")
    )
    assert plain.tokens == chain.tokens == tree.tokens
    assert chain.stats.accepted
    assert any(len(event.rejected) > 1 for event in tree.events() if type(event) is Step)
    shared = {name: options[name] for name in ("temperature", "grammar") if name in options}
    assert plain.tokens != finished(model.complete("Hi", **asked | shared)).tokens


@pytest.mark.parametrize("rule", ["match", "rejection"])
def test_xtc_acts_as_often_as_asked_under_both_rules(rule):
    """Where it acts it leaves the last two, as 0.15 is the least above the threshold."""
    p, q = np.array([0.5, 0.3, 0.15, 0.05]), {0: 0.1, 1: 0.2, 2: 0.1, 3: 0.6}
    asked = {"temperature": 1, "top_p": 1, "min_p": 0, "xtc_probability": 0.3}
    row, counts, samples = np.log(p, dtype=np.float32), collections.Counter(), 8000
    for seed in range(samples // 20):
        sampler = Sampler(request_options(asked | {"seed": seed}), len(p))
        for _ in range(20):
            root, drafted = Node(0), Node(sampler.pick(q))
            root.children[drafted.token], drafted.distribution = drafted, q
            token = sampler.draw(row) if rule == "match" else rejection(root, row, sampler)
            sampler.accept(token)
            counts[token] += 1
    expected = samples * (0.7 * p + 0.3 * np.array([0, 0, 0.75, 0.25]))
    # Pearson's statistic passes 16.3 once in a thousand.
    assert sum((counts[token] - each) ** 2 / each for token, each in enumerate(expected)) < 16.3


def test_drawing_again_at_one_position_gives_the_same_token():
    sampler = Sampler(request_options({"seed": 1, "xtc_probability": 0.5, "temperature": 0}), 2)
    row, drawn = np.array([0.5, 0], np.float32), []
    for _ in range(30):
        drawn.append({sampler.draw(row) for _ in range(5)})
        sampler.accept(0)
    assert {0} in drawn
    assert {1} in drawn
    assert {0, 1} not in drawn


def test_ignore_eos_goes_on_until_the_limit_or_the_grammars_end(load, tmp_path):
    model = load(tiny.scripted_model(tmp_path / "m.gguf", ["a", "b"]))
    assert model.chat("Hi", max_tokens=9).text() == "ab"
    reply = finished(model.chat("Hi", max_tokens=9, ignore_eos=True, logit_bias={tiny.EOS: 100}))
    assert (reply.stats.tokens, reply.finish_reason) == (9, "length")
    reply = model.chat("Hi", max_tokens=9, ignore_eos=True, grammar='root ::= "ab" "c"?')
    assert (reply.text(), reply.finish_reason) == ("abc", "stop")


@pytest.mark.parametrize("verify", ["match", "rejection"])
def test_a_penalty_that_overflows_leaves_the_only_allowed_token(model, verify):
    options = {"dry_multiplier": 100, "dry_base": 100, "typical_p": 0.5, "top_n_sigma": 1}
    reply = model.complete("Hi", grammar='root ::= "a"{60}', verify=verify, **options)
    assert reply.text() == "a" * 60


@pytest.mark.parametrize("breakers", ["ab", [""], ["a\0"], ["é" * 21], ["a"] * 65, [1]], ids=str)
def test_breakers_that_llama_cpp_would_cut_are_refused(breakers):
    with pytest.raises(OptionError, match="dry_sequence_breakers must be a list"):
        request_options({"dry_sequence_breakers": breakers})


def test_a_file_may_recommend_xtc_and_the_window():
    keys = {"xtc_probability": "0.500000", "xtc_threshold": "0.250000", "penalty_last_n": "-1"}
    advice = sampling_defaults(lambda key: keys.get(key.removeprefix("general.sampling."), ""))
    assert advice == {"xtc_probability": 0.5, "xtc_threshold": 0.25, "repeat_last_n": -1}
