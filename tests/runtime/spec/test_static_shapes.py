"""Steps as a GPU gets them, in static shapes and with top-k in the graph, run on the CPU."""

import concurrent.futures
import itertools
import sys
import threading

import gguf
import pytest

from localspec import Step
from localspec.api.model import engine_of
from localspec.backend.context.top_k import BackendTopK
from localspec.errors import DecodeError
from localspec.spec.cost_curve import CostCurve
from tests.support import tiny
from tests.support.planning import FixedCurve, as_on_a_gpu
from tests.support.systems import wine_lacks
from tests.support.texts import finished, noise

PROMPT = "A prompt that is longer than the sliding window of thirty-two tokens."
FROM_TOP_K = [{"temperature": 0}, {"seed": 7}, {"seed": 7, "top_k": 64, "min_p": 0}]
FROM_WHOLE_ROWS = [
    {"seed": 8, "temperature": 1.3, "top_k": 0, "top_p": 1, "min_p": 0},
    {"seed": 8, "top_k": 65},
    {"seed": 9, "repeat_penalty": 1.3, "frequency_penalty": -0.1},
    {"seed": 9, "grammar": "root ::= [a-m ]+"},
]


def tokens(model, prompt=PROMPT, **options):
    reply = model.complete(prompt, **{"max_tokens": 60} | options)
    reply.text()
    return reply.tokens


@pytest.fixture
def static_shapes(load):
    def loading(*models, **options):
        with as_on_a_gpu():
            return load(*models, **options)

    return loading


@pytest.mark.parametrize("sampling", FROM_TOP_K + FROM_WHOLE_ROWS)
def test_whole_rows_are_fetched_only_where_sampling_needs_them(
    load, static_shapes, files, monkeypatch, sampling
):
    fetched, whole = [], BackendTopK._whole
    monkeypatch.setattr(
        BackendTopK, "_whole", lambda top, row: fetched.append(row) or whole(top, row)
    )
    model, plain = static_shapes(files["target"], files["fair"]), load(files["target"])
    assert tokens(model, **sampling) == tokens(plain, speculation="off", **sampling)
    assert bool(fetched) == (sampling in FROM_WHOLE_ROWS)
    assert len(fetched) <= 60


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3moe", "qwen35"])
def test_the_text_is_that_of_plain_decoding(load, static_shapes, tmp_path, kind):
    shape = {"layers": 6 if kind == "gemma3" else 2}
    target = tiny.random_model(tmp_path / "target.gguf", kind, **shape)
    model = static_shapes(
        target, tiny.random_model(tmp_path / "draft.gguf", kind, noise=0.5, **shape)
    )
    plain = load(target)
    for prompt, speculation in [
        (PROMPT, "auto"),
        (PROMPT[:50], "auto"),
        ("Other", 3),
        (PROMPT, "lookup"),
    ]:
        expected = tokens(plain, prompt, seed=3, speculation="off")
        assert tokens(model, prompt, seed=3, speculation=speculation) == expected


@wine_lacks("llama.cpp with Microsoft's hash sets, for which sequence ids are ordered")
def test_most_passes_reuse_their_graph(static_shapes, files):
    model = static_shapes(files["target"], files["good"])
    spec_controller = engine_of(model).spec_controller
    spec_controller.curve, spec_controller.proposers[-1].curve = (
        FixedCurve(20, 0.05),
        FixedCurve(2, 0.05),
    )
    reply = model.complete(PROMPT, max_tokens=400, seed=7)
    reply.text()
    assert reply.stats.accepted > 200
    engine = engine_of(model)
    for context in (engine.target, engine.drafts[0].context):
        passes, reused = context.passes()
        assert reused / passes >= 0.8


def test_several_replies_share_the_branches(load, static_shapes, files):
    model, plain = static_shapes(files["target"], files["fair"]), load(files["target"])
    prompts = [PROMPT, PROMPT + " And more.", "Something else"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        together = list(pool.map(lambda prompt: tokens(model, prompt, seed=1), prompts))
    assert together == [tokens(plain, prompt, seed=1, speculation="off") for prompt in prompts]


def test_padding_stays_within_the_context_and_is_not_reported(load, static_shapes, files):
    model = static_shapes(files["target"], files["fair"], context=128)
    reply = model.complete(PROMPT, seed=1, max_tokens=None)
    steps = [event for event in reply.events() if type(event) is Step]
    assert reply.tokens == tokens(load(files["target"], context=128), seed=1, max_tokens=None)
    # With room for one token and no draft, the pass still has the rows of the one before.
    last = model.complete(PROMPT, seed=1, max_tokens=2)
    last.text()
    assert steps[1].drafted > 3
    assert last.stats.drafted == 0


def test_whole_logits_can_be_asked_for(static_shapes, files, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_WHOLE_LOGITS", "1")
    monkeypatch.delattr(BackendTopK, "read")
    assert len(tokens(static_shapes(files["target"], files["fair"]), seed=1)) == 60


def rows_of_the_draft(model, monkeypatch):
    rows, batch = [], engine_of(model).drafts[0].context._batch
    add = batch.add
    monkeypatch.setattr(batch, "add", lambda new, *rest: rows.extend(new) or add(new, *rest))
    return rows


def test_a_hybrid_draft_does_not_prefill_its_sequence_again(static_shapes, tmp_path, monkeypatch):
    target = tiny.random_model(tmp_path / "target.gguf", "qwen35")
    model = static_shapes(target, tiny.random_model(tmp_path / "draft.gguf", "qwen35", noise=0.3))
    rows = rows_of_the_draft(model, monkeypatch)
    tokens(model, noise(300), seed=1, speculation=3)
    assert 300 < len(rows) < 500


def test_more_replies_than_the_context_has_tokens(static_shapes, files):
    model = static_shapes(files["target"], files["good"], context=8, parallel=16)
    engine, gate, started = engine_of(model), threading.Event(), threading.Semaphore(0)
    # As a curve that was measured in this context.
    engine.spec_controller.proposers[-1].curve = CostCurve([2.0] * 7 + [0, 0])
    engine.thread.submit(gate.wait)
    start = engine.start
    engine.start = lambda request: start(request) or started.release()
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda prompt: tokens(model, prompt, seed=1), "abcdefghijklmnop")
        for _ in range(16):
            started.acquire(timeout=1)
        gate.set()
    assert [len(reply) for reply in replies] == [7] * 16


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_logits_that_are_not_numbers_give_an_error(load, static_shapes, tmp_path, temperature):
    file = gguf.GGUFReader(path := tiny.random_model(tmp_path / "damaged.gguf"), "r+")
    next(t for t in file.tensors if t.name == "output.weight").data[:] = float("nan")
    file.data.flush()
    for loading in (static_shapes, load):
        with pytest.raises(DecodeError, match="no usable logits"):
            tokens(loading(path), temperature=temperature)


@pytest.mark.parametrize(("speculation", "most"), [("off", 150), ("auto", 900)])
def test_a_step_makes_few_python_calls(static_shapes, files, speculation, most):
    """On a GPU, Python's share of a step decides the speed-up. This guards it without a clock."""
    model, calls = static_shapes(files["target"], files["good"]), itertools.count()
    engine = engine_of(model)
    engine.spec_controller.curve, engine.drafts[0].curve = (
        FixedCurve(20, 0.05),
        FixedCurve(2, 0.05),
    )
    step = engine.thread._step

    def counted_step():
        sys.setprofile(lambda frame, event, _: event == "call" and next(calls))
        try:
            return step()
        finally:
            sys.setprofile(None)

    engine.thread._step = counted_step
    stats = finished(model.complete(PROMPT, max_tokens=300, seed=7, speculation=speculation)).stats
    assert stats.tokens_per_step > (2.5 if speculation == "auto" else 0)
    assert 20 < next(calls) / stats.steps < most
