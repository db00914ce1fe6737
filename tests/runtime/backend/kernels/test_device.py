"""Whole models on the kernels, through llama.cpp."""

import contextlib
import functools
import re

import numpy as np
import pytest

import localspec
from localspec.api.model import engine_of
from localspec.backend.ffi import native
from localspec.backend.interface import SeqBatch
from localspec.backend.model.quantise import quantise
from localspec.doctor.models import empty_sequence
from localspec.interrupt import Interrupt, Interrupted
from localspec.loading import hardware
from localspec_registry.progress import ignore
from tests.support import tiny
from tests.support.planning import eager
from tests.support.sequences import target_sequence
from tests.support.systems import wine_lacks

TEXT = np.random.default_rng(0).integers(6, 260, 150).tolist()


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")

    @functools.cache
    def made(kind="llama", quant="q4_k_m", head=64, noise=0.0):
        path = folder / f"{kind}-{quant}-{head}-{noise}.gguf"
        shape = {"width": 256, "head": head, "layers": 6 if kind == "gemma3" else 2}
        source = tiny.random_model(folder / "source.gguf", kind, noise=noise, **shape)
        quantise(source, path, quant, "", ignore)
        return path

    return made


@pytest.fixture
def load():
    with contextlib.ExitStack() as stack:
        yield lambda model, draft=None, **options: eager(
            stack.enter_context(localspec.load(model, draft, **{"threads": 2} | options))
        )


def context_of(model):
    return engine_of(model).target


def logits(model, chunk=30, text=TEXT):
    """Of the last 30 tokens, with all that is before them read in chunks."""
    sequence = target_sequence(model)
    for start in range(0, len(text) - 30, chunk):
        sequence.feed(text[start : min(start + chunk, len(text) - 30)], 0)
    parts = (text[-30:][start : start + chunk] for start in range(0, 30, chunk))
    return np.vstack([sequence.feed(part, len(part)).copy() for part in parts])


def distance(ours, theirs):
    """The median, as a rounding now and then sends a token to another expert."""
    return np.median(np.abs(ours - theirs).max(1)) / theirs.std()


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3moe", "qwen35", "mamba"])
@pytest.mark.parametrize(("quant", "tolerance"), [("f16", 0.01), ("q4_k_m", 0.2)])
def test_every_kind_of_model_gives_ggmls_logits_up_to_rounding(load, make, kind, quant, tolerance):
    ours, theirs = load(make(kind, quant)), load(make(kind, quant), kernels="off")
    assert (engine_of(ours).kernel_share > 0.9, engine_of(theirs).kernel_share) == (True, 0)
    assert 0 < distance(logits(ours), logits(theirs)) < tolerance


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"head": 32}, {}),
        ({}, {"kv_type": "bf16"}),
        ({}, {"flash_attention": False}),
        ({"quant": "q8_0"}, {"kv_type": "q4_0"}),
    ],
    ids=str,
)
def test_what_the_kernels_lack_is_left_to_ggml(load, make, model, options):
    ours, theirs = (load(make(**model), kernels=mode, **options) for mode in ("auto", "off"))
    assert engine_of(ours).kernel_share == 1
    assert distance(logits(ours), logits(theirs)) < 0.3


def test_floats_of_an_odd_width_are_left_to_ggml_and_lower_the_share(load, tmp_path):
    path = tiny.random_model(tmp_path / "m.gguf", width=36, head=18)
    ours, theirs = load(path), load(path, kernels="off")
    assert 0 < engine_of(ours).kernel_share < 0.5
    assert distance(logits(ours), logits(theirs)) < 0.01


@pytest.mark.parametrize("quant", ["q3_k_m", "q2_k", "q5_1", "q2_0"])
def test_small_formats_are_all_on_the_kernels_and_keep_their_bits(load, make, quant):
    ours, theirs = (load(make("qwen3moe", quant), kernels=mode) for mode in ("auto", "off"))
    assert engine_of(ours).kernel_share == 1
    together = logits(ours)
    assert np.array_equal(logits(ours, chunk=1), together)
    assert 0 < distance(together, logits(theirs)) < 0.3


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3moe", "qwen35"])
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_logits_depend_on_neither_chunks_nor_threads(load, make, kind, kv_type):
    model = load(make(kind), kv_type=kv_type)
    alone = logits(model, chunk=1)
    assert np.array_equal(logits(model, chunk=7), alone)
    assert np.array_equal(logits(model, chunk=120), alone)
    for threads, chunk in [(1, 30), (3, 30), (16, 120)]:
        other = load(make(kind), kv_type=kv_type, threads=threads)
        assert np.array_equal(logits(other, chunk), alone)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3moe"])
def test_logits_are_the_same_after_trees_have_shuffled_the_cache(load, make, kind):
    context, random = context_of(load(make(kind))), np.random.default_rng(1)
    sequence, rows = empty_sequence(context), []
    while len(sequence.tokens) < 120:
        parents = [-1, *(int(random.integers(row)) for row in range(1, 10))]
        [tree] = context.run(
            [SeqBatch(sequence, random.integers(6, 260, 10).tolist(), 10, parents)]
        )
        path = [9]
        while path[0]:
            path.insert(0, parents[path[0]])
        rows += list(tree[path])
        sequence.keep(path)
    assert np.array_equal(logits(load(make(kind)), text=sequence.tokens), rows[-30:])


@pytest.mark.parametrize("kind", ["llama", "qwen3moe", "qwen35"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 4}])
def test_a_quantised_model_writes_the_text_of_plain_decoding(load, make, kind, sampling):
    options = {"prompt": "Once upon a time", "max_tokens": 120} | sampling
    plain = load(make(kind)).complete(speculation="off", **options)
    drafted = load(make(kind), make(kind, "q8_0", noise=0.3)).complete(**options)
    assert (drafted.text(), drafted.tokens) == (plain.text(), plain.tokens)
    assert 0 < drafted.stats.accepted < drafted.stats.drafted


def test_turning_them_off_holds_for_one_model_and_for_its_attention_too(load, make):
    ours = load(make(), flash_attention=True)
    before = logits(ours)
    theirs = load(make(), flash_attention=True, kernels="off")
    assert not np.array_equal(logits(theirs), before)
    assert np.array_equal(logits(ours), before)
    assert not context_of(load(make(), kernels="off")).flash_attention


@wine_lacks("llama.cpp that shares Python's C runtime, and so sees a variable that is set later")
@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3moe", "qwen35", "qwen35moe"])
def test_no_part_of_a_pass_is_handed_to_ggmls_back_end(make, kind, monkeypatch):
    """Each handover wakes all threads, and waits for all of them."""
    monkeypatch.setenv("GGML_SCHED_DEBUG", "1")
    with localspec.load(make(kind), None) as model, native.logged() as log:
        target_sequence(model).feed(TEXT[:5], 5)
    assert re.findall(r"SPLIT #\d+: (\w+)", "".join(log)) == ["localspec"]


def test_a_pass_is_interrupted_between_operations(load, make, monkeypatch):
    model, interrupt = load(make()), Interrupt()
    expected, context = logits(model), context_of(model)
    sequence = empty_sequence(context)
    context.watch(interrupt)
    interrupt.set()
    # Only native code sees the flag now.
    monkeypatch.setattr(interrupt, "is_set", lambda: False)
    with pytest.raises(Interrupted):
        sequence.feed(TEXT[:100])
    assert np.array_equal(logits(model), expected)


def test_a_model_that_would_have_to_be_swapped_is_left_to_mmap(load, make, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 1000)
    engine = engine_of(load(make()))
    assert engine.kernel_share == 0
    assert any("Too little memory" in notice for notice in engine.notices)


def test_stored_curves_are_keyed_by_the_kernels(make, home):
    for count, mode in [(1, "auto"), (1, "auto"), (2, "off")]:
        localspec.load(make(), None, kernels=mode).close()
        assert (home / "cache/curves.v1.json").read_text().count("[") == count


def test_a_draft_computes_the_common_tokens_and_those_in_the_sequence(load, tmp_path):
    path = tiny.random_model(tmp_path / "m.gguf", tokens=tiny.large_vocabulary(60_000))
    model = load(path, path)
    reply = model.complete("Once", temperature=0, max_tokens=12, speculation=2)
    assert (
        reply.text() == model.complete("Once", temperature=0, max_tokens=12, speculation=0).text()
    )
    draft, target = empty_sequence(engine_of(model).drafts[0].context), target_sequence(model)
    narrow, whole = draft.feed([7, 8], 2), target.feed([7, 8], 2)
    computed = np.isfinite(narrow[0])
    assert np.isfinite(whole).all()
    assert np.array_equal(narrow, np.where(computed, whole, -np.inf))
    assert max(reply.tokens) > 15_000
    assert computed[:14_900].all()
    assert computed[reply.tokens].all()
    assert computed.mean() < 0.4
