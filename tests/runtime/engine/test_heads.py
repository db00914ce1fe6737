"""A head stays rightly driven through all that happens to its text.

The models count, and their heads are wrong at each gap and nowhere else. Any other miss is a fault.
"""

import contextlib
import dataclasses
import itertools
import math

import gguf
import numpy as np
import pytest

import localspec
from localspec.api.model import engine_of
from localspec.errors import DecodeError
from localspec.events import Step, Text
from localspec.loading.load_plan import LoadPlan
from localspec.spec.proposers.heads.calibration import Calibration, classify
from localspec.spec.proposers.heads.eagle import EagleState
from tests.support import gpu, heads, rules
from tests.support.marks import slow_except
from tests.support.planning import FixedCurve, as_on_a_gpu, eager
from tests.support.sequences import target_sequence
from tests.support.texts import finished, noise

KINDS = ["mtp", "assistant", "dflash", "dflash2", "dspark", "eagle3"]
# The other kinds of block are fed as DFlash is.
DISTINCT_KINDS = ["mtp", "assistant", "dflash", "eagle3"]
GREEDY = {"temperature": 0, "max_tokens": 45}


def kinds(among, *quick):
    """The kinds that are not `quick` are tried among the slow tests."""
    return pytest.mark.parametrize("kind", slow_except(among, *quick))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("heads"), {}
    for kind in KINDS:
        (folder / kind).mkdir()
        target, head = rules.pair(folder / kind, kind, gaps=True)
        made[kind] = target, head or "built-in"
    return made


def head_of(model):
    return engine_of(model).drafts[-1]


@contextlib.contextmanager
def right_but_for_gaps(model):
    """Yields a list for the replies, whose first draft tokens must have failed only at gaps."""
    head, replies = head_of(model), []
    hits, tries = head.hits, head.tries
    yield replies
    tokens = [token for reply in replies for token in finished(reply).tokens[1:]]
    hits, tries = head.hits - hits, head.tries - tries
    assert tries - hits <= sum(map(rules.is_gap, tokens))
    assert hits > len(tokens) / 2


def count(model, start, length, **options):
    """Continues so many words rightly, with its head at work."""
    options = GREEDY | {"speculation": 3} | options
    with right_but_for_gaps(model) as replies:
        replies.append(reply := model.complete(rules.text(start, length), **options))
        assert reply.text() == rules.text(start + length, options["max_tokens"])
    return reply


class Misleading:
    """Sure of a wrong word, so that the right path is on a branch of the tree."""

    def propose(self, tokens, limit):
        return [(rules.FIRST + (tokens[-1] + 100 * step) % rules.COUNT, 0.99) for step in (1, 2)]


@kinds(KINDS, "mtp", "dflash2", "eagle3")
def test_a_head_shares_a_tree_with_other_drafters(load, pairs, together, kind):
    model = load(*pairs[kind], drafters=[Misleading()])
    misleading, head = (each.stats for each in engine_of(model).spec_controller.proposers[-2:])
    # Where trees can branch, the planner goes on ranking the head second.
    for stats, scale in ((misleading, 0.05), (head, 0.02)) if kind != "mtp" else ():
        stats.odds_scale, stats.learn = scale, lambda *_: None
    expected = rules.text(48, 90)
    options = {"temperature": 0, "max_tokens": 90}
    with right_but_for_gaps(model) as replies:
        replies.append(reply := model.complete(rules.prompt(), **options))
        passes = together(model, [reply])
    assert reply.text() == expected
    forked = any(len(set(part.parents)) < len(part.parents) for each in passes for part in each)
    assert forked == (kind != "mtp")
    misleading.odds_scale, head.odds_scale = 0.001, 1.0
    again = model.complete(rules.prompt(), prediction=rules.text(48, 45), **options).events()
    assert {"head", "lookup"} <= {event.source for event in again if type(event) is Text}


def test_a_head_works_beside_a_draft_model(load, pairs):
    target, head = pairs["eagle3"]
    model = load(target, [head, target])
    reply = model.complete(rules.prompt(), **GREEDY)
    assert {"head", "draft"} <= {event.source for event in reply.events() if type(event) is Text}
    assert reply.text() == rules.text(48, 45)


@pytest.mark.parametrize("target", ["qwen35", "gemma4"])
def test_a_block_serves_a_target_that_cannot_be_cut(load, tmp_path, target):
    model = load(*rules.pair(tmp_path, "dflash", target, gaps=True))
    count(model, 0, 150, speculation="auto")
    assert count(model, 0, 145).stats.cached_tokens > 130


@kinds(DISTINCT_KINDS, "mtp", "dflash")
def test_a_head_drafts_after_a_reply_without_speculation(load, pairs, kind):
    model = load(*pairs[kind])
    finished(model.complete(rules.prompt(), temperature=0, max_tokens=200, speculation="off"))
    assert head_of(model).tries == 0
    assert count(model, 0, 250).stats.cached_tokens > 240


@kinds(DISTINCT_KINDS, "assistant", "eagle3")
@pytest.mark.parametrize("flash", [True, False], ids=["in shared cells", "in main memory"])
def test_a_head_drafts_after_a_reused_prompt(load, pairs, kind, flash):
    model = load(*pairs[kind], flash_attention=flash)
    for start in (0, 400):
        count(model, start, 200)
    for start, length in ((0, 250), (400, 195), (0, 197), (400, 240)):
        assert count(model, start, length).stats.cached_tokens > 180


@kinds(DISTINCT_KINDS, "mtp")
def test_a_head_drafts_after_a_prompt_from_the_disk(load, pairs, kind):
    with load(pairs[kind][0], None, disk_cache=99) as alone:
        finished(alone.complete(rules.text(0, 300), max_tokens=1))
    with load(*pairs[kind], disk_cache=99) as model:
        assert count(model, 0, 300).stats.cached_tokens == 0
    assert count(load(*pairs[kind], disk_cache=99), 0, 346).stats.cached_tokens > 340


@kinds(KINDS, "assistant", "dspark")
def test_replies_at_once_each_have_their_own_drafts(load, pairs, together, kind):
    model = load(*pairs[kind], flash_attention=True)
    spans = [(0, 150), (0, 170), (300, 48), (500, 60)]
    with right_but_for_gaps(model) if kind != "mtp" else contextlib.nullcontext([]) as replies:
        replies += [model.complete(rules.text(*span), **GREEDY) for span in spans]
        passes = together(model, replies)
    assert [reply.text() for reply in replies] == [rules.text(sum(s), 45) for s in spans]
    assert max(map(len, passes)) > 2
    # A hybrid target speculates only for a text that is alone.
    count(model, 500, 105)


@kinds(DISTINCT_KINDS, "eagle3")
def test_a_head_drafts_after_a_cancelled_reply(load, pairs, kind):
    model = load(*pairs[kind])
    reply = model.complete(rules.prompt(), temperature=0, max_tokens=400)
    list(itertools.islice((event for event in reply.events() if type(event) is Step), 4))
    reply.cancel()
    finished(model.complete("w000.", max_tokens=1))
    assert count(model, 0, 48 + len(finished(reply).tokens)).stats.cached_tokens >= 36


@kinds(KINDS, "mtp")
def test_a_head_drafts_under_a_grammar(load, pairs, kind):
    model, grammar = load(*pairs[kind]), 'root ::= ("w0" [0-7] [0-9] ".")+'
    options = {"grammar": grammar, "max_tokens": 60, "seed": 1}
    reply = finished(model.complete(rules.prompt(), **options))
    assert (
        reply.tokens
        == finished(model.complete(rules.prompt(), **options, speculation="off")).tokens
    )
    assert reply.text().startswith(rules.text(48, 32))
    assert "w080." not in reply.text()
    assert reply.stats.accepted > 20


@kinds(["mtp", "dflash", "dflash2"], "mtp")
@pytest.mark.parametrize("verify", ["match", "rejection"])
def test_sampling_with_a_head_keeps_the_targets_distribution(load, pairs, kind, verify):
    """The next word has one chance after every word, whatever came before."""
    model = load(*pairs[kind])
    options = {"temperature": 3.3, "top_k": 0, "top_p": 1, "min_p": 0, "verify": verify}
    sequence = target_sequence(model)
    logits = sequence.feed(model.tokenize(rules.word(0)))[0].astype(float) / options["temperature"]
    sequence.truncate(0)
    chance = 1 / np.exp(logits - logits.max()).sum()
    replies = [
        finished(model.complete(rules.prompt(), seed=seed, max_tokens=12, **options))
        for seed in range(25)
    ]
    steps = [b - a for r in replies for a, b in itertools.pairwise(r.tokens) if a >= rules.FIRST]
    assert 0.5 < chance < 0.9
    assert abs(steps.count(1) - chance * len(steps)) < 4 * math.sqrt(
        len(steps) * chance * (1 - chance)
    )
    assert sum(reply.stats.accepted for reply in replies) > 20
    if verify == "match":
        plain = model.complete(rules.prompt(), seed=0, max_tokens=12, speculation="off", **options)
        assert finished(plain).tokens == replies[0].tokens


@kinds(DISTINCT_KINDS, "mtp", "dflash")
def test_a_head_is_disabled_while_it_is_wrong_and_enabled_when_it_is_right(load, pairs, kind):
    model = load(*pairs[kind])
    spec_controller = engine_of(model).spec_controller
    spec_controller.curve, spec_controller.proposers[-1].curve = (
        FixedCurve(1000.0, 0.1),
        FixedCurve(100.0, 0.0),
    )
    # Where the prompt does not count, the cells that the head reads mislead it for 40 words.
    jumbled = "".join(rules.word(500 - 3 * step) for step in range(48))
    for _ in range(4):
        reply = model.complete(jumbled + rules.word(_), temperature=0, max_tokens=35)
        steps = [event for event in reply.events() if type(event) is Step]
    assert "wrong too often" in steps[-2].asleep
    assert sum(step.drafted for step in steps) < 5
    reply = model.complete(jumbled + rules.word(4), temperature=0, max_tokens=300)
    steps = [event for event in reply.events() if type(event) is Step]
    assert reply.text() == rules.text(5, 300)
    assert steps[-2].asleep is None
    assert reply.stats.accepted > 100


@kinds(DISTINCT_KINDS, "mtp")
def test_an_idle_head_prefills_its_states_in_bulk(load, pairs, kind):
    model = load(*pairs[kind])
    before = head_of(model).context.passes()[0]
    finished(model.complete(rules.prompt(), temperature=0, max_tokens=300, speculation="off"))
    assert head_of(model).context.passes()[0] - before <= (0 if kind == "assistant" else 6)


@kinds(DISTINCT_KINDS, "assistant", "dflash")
def test_a_head_drafts_to_the_end_of_a_crowded_context(load, pairs, kind):
    model = load(*pairs[kind], context=256, flash_attention=True)
    for start, length in ((0, 100), (0, 60), (300, 48), (0, 130)):
        count(model, start, length, speculation="auto", max_tokens=256 - length)


def test_an_assistant_reads_a_window_sized_cache(load, pairs, monkeypatch):
    placed = LoadPlan.placed

    def windowed(survey, share):
        plan = placed(survey, share)
        settings = dataclasses.replace(plan.target.settings, windowed=True)
        return dataclasses.replace(plan, target=dataclasses.replace(plan.target, settings=settings))

    monkeypatch.setattr(LoadPlan, "placed", windowed)
    count(load(*pairs["assistant"], parallel=1), 0, 300, max_tokens=200)


def test_a_head_that_fails_to_prefill_spoils_no_reply(load, pairs, monkeypatch):
    def fail(*_, **__):
        raise DecodeError("No room.")

    model = load(*pairs["dflash"])
    with monkeypatch.context() as patch:
        patch.setattr(head_of(model).context._handle, "run", fail)
        reply = model.complete(rules.text(0, 300), speculation="off", **GREEDY)
        assert reply.text() == rules.text(300, 45)
        assert model.complete(rules.text(0, 345), **GREEDY).text() == rules.text(345, 45)
    count(model, 0, 440)


def quantised(path):
    """The tensors by which a head's matrices, and those that it borrows, go to our kernels."""
    kind = gguf.GGMLQuantizationType.Q8_0
    return {
        tensor.name: (gguf.quantize(np.array(tensor.data), kind), kind)
        for tensor in gguf.GGUFReader(path).tensors
        if tensor.name.endswith(("output.weight", "fc.weight", "_proj.weight", "attn_v.weight"))
        and "conf" not in tensor.name
    }


@kinds(KINDS, "dflash")
@pytest.mark.parametrize("kernels", ["auto", "off"])
def test_a_head_drafts_on_quantised_weights(pairs, tmp_path, monkeypatch, kind, kernels):
    write = rules.heads.write

    def quantising(path, *arguments, **changes):
        return write(path, *arguments, tensors=quantised(write(path, *arguments)), **changes)

    monkeypatch.setattr(rules.heads, "write", quantising)
    target, head = rules.pair(tmp_path, kind, gaps=True)
    with localspec.load(target, head or "built-in", kernels=kernels, threads=1) as model:
        count(eager(model), 0, 150, speculation="auto")
        assert (engine_of(model).kernel_share > 0) == (kernels == "auto")


@kinds(KINDS, "mtp", "dspark", "eagle3")
def test_a_head_holds_its_shape_as_on_a_gpu(load, pairs, kind):
    with as_on_a_gpu():
        model = load(*pairs[kind], flash_attention=True, kv_type="f16")
    count(model, 0, 150, speculation="auto")
    context = head_of(model).context
    passes, reused = context.passes()
    count(model, 0, 60, speculation=4, max_tokens=150)
    assert context.passes()[1] - reused > 0.9 * (context.passes()[0] - passes)


@kinds(["dflash", "dflash2", "dspark"], "dflash")
def test_on_a_gpu_each_reply_gets_its_own_hidden_states(load, pairs, together, kind):
    with as_on_a_gpu():
        model = load(*pairs[kind], flash_attention=True, kv_type="f16")
    with right_but_for_gaps(model) as replies:
        replies += [model.complete(rules.prompt(n), speculation=4, **GREEDY) for n in (300, 500)]
        together(model, replies)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layers", ["all", 3], ids=["all layers", "some layers"])
def test_a_head_drafts_on_a_gpu(pairs, together, kind, layers):
    with gpu.on_gpu(*pairs[kind], gpu_layers=layers, context=512) as model:
        count(model, 0, 150, speculation="auto")
        count(model, 300, 400)
        passes, reused = (context := head_of(model).context).passes()
        count(model, 600, 60, speculation=4, max_tokens=150)
        if context.head_spec.paired or context.flash_attention is not False:
            assert context.passes()[1] - reused > 0.8 * (context.passes()[0] - passes)
        assert count(model, 0, 196).stats.cached_tokens > 190
        replies = [model.complete(rules.prompt(start), **GREEDY) for start in (100, 200)]
        together(model, replies)
    assert [reply.text() for reply in replies] == [rules.text(148, 45), rules.text(248, 45)]


@pytest.mark.parametrize(("confidence", "rate"), [(0.99, 0.2), (0.3, 0.9), (0.6, 0.6)])
def test_a_heads_confidence_comes_to_mean_its_rate(confidence, rate):
    calibration, (first, deep) = (
        Calibration(),
        (classify({7: confidence}, d, False) for d in (0, 4)),
    )
    for step in range(300):
        calibration.learn(first, 7 if step % 10 < 10 * rate else 8)
    assert calibration.odds(first)[7] / (1 + calibration.odds(first)[7]) == pytest.approx(
        rate, abs=0.05
    )
    assert calibration.odds(deep)[7] == pytest.approx(confidence / (1 - confidence))


@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
def test_a_shared_prefix_leaves_the_heads_cache_as_a_fresh_prefill_would(
    load, tmp_path, monkeypatch, kind
):
    def first_draft_logits(model, prompt):
        seen.clear()
        reply = finished(model.complete(prompt, temperature=0, max_tokens=3, speculation=1))
        return seen[0], reply.stats.cached_tokens

    def storing(state, path, logits, own):
        seen.append(logits[-1].copy())
        store(state, path, logits, own)

    seen, store = [], EagleState.store
    monkeypatch.setattr(EagleState, "store", storing)
    target, head = heads.random_pair(tmp_path, kind)
    used, fresh = (load(target, head or "built-in") for _ in range(2))
    first_draft_logits(used, noise(30) + "a" + noise(95, 1))
    logits, cached = first_draft_logits(used, noise(30) + "bc")
    # The MTP head's target is a hybrid, whose checkpoint is at the end of the shared tokens.
    assert cached == (29 if kind == "eagle3" else 0)
    assert logits == pytest.approx(first_draft_logits(fresh, noise(30) + "bc")[0], abs=2e-3)
