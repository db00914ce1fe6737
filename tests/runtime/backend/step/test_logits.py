"""The native scans of logits, against plain NumPy and Python."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.backend.interface import TopKLogits
from localspec.backend.step.logits import best_logits, top
from localspec.options import request_options
from localspec.sampling.sampler import Sampler


def on_a_gpu(rows):
    """Each row's best 64 logits, in no order."""
    ids = np.sort(np.argsort(-rows, kind="stable")[:, :64])
    best = np.stack([np.take_along_axis(rows, ids, 1), ids], axis=1).astype(np.float32)
    return [TopKLogits(each, lambda row=row: row) for each, row in zip(best, rows, strict=True)]


@given(st.integers(0, 1000), st.integers(1, 3000), st.integers(1, 300), st.booleans())
def test_top_agrees_with_a_stable_sort(seed, size, count, from_gpu):
    logits = np.random.default_rng(seed).integers(-50, 50, size).astype(np.float32)
    expected = np.argsort(-logits, kind="stable")[:count]
    ids, values = top(on_a_gpu(logits[None])[0] if from_gpu else logits, count)
    assert (ids.tolist(), values.tolist()) == (expected.tolist(), logits[expected].tolist())


def test_logits_that_are_not_finite_or_not_shared_are_left_out():
    row = np.array([1, np.nan, np.inf, 3, -np.inf, 2], np.float32)
    assert top(row, 6)[0].tolist() == [3, 5, 0]
    best = best_logits(row, 12, id_limit=5)
    assert best.ids[: best.count] == [3, 0]


def test_a_draft_that_equals_the_target_foresees_its_samples():
    options = {"seed": 5, "temperature": 1.0, "top_k": 12, "top_p": 1, "min_p": 0}
    sampler = Sampler(request_options(options), 200)
    rows = np.random.default_rng(0).normal(0, 1, (20, 200)).astype(np.float32)
    drafts = [sampler.draft_probs(best_logits(row, 12), n)[0] for n, row in enumerate(rows)]
    for row, probs in zip(rows, drafts, strict=True):
        sampler.accept(token := sampler.draw(row))
        assert next(iter(probs)) == token
    assert [next(iter(probs)) for probs in drafts] != rows.argmax(axis=1).tolist()


def test_draft_probs_are_the_softmax_with_its_entropy():
    row = np.log(np.array([0.1, 0.6, 0.299, 0.001], np.float32))
    sampler = Sampler(request_options({"temperature": 0}), 4)
    probs, entropy = sampler.draft_probs(best_logits(row, 12), 0)
    assert list(probs) == [1, 2, 0]
    assert list(probs.values()) == pytest.approx([0.6, 0.299, 0.1])
    assert entropy == pytest.approx(-(np.exp(row) * row).sum())


@given(
    seed=st.integers(0, 2**32),
    temperature=st.sampled_from([0, 0.8, 3]),
    top_k=st.sampled_from([1, 3, 40]),
    suppressed=st.sampled_from([(), (0, 1)]),
    from_gpu=st.booleans(),
)
def test_the_native_walk_equals_one_draw_at_a_time(seed, temperature, top_k, suppressed, from_gpu):
    random = np.random.default_rng(seed)
    rows = random.normal(0, 1, (30, 300)).astype(np.float32)
    rows[:, :4] += 6
    edges = {(-1, -1): 0}
    while len(edges) < len(rows):
        edges.setdefault((int(random.integers(len(edges))), int(random.integers(4))), len(edges))
    options = request_options({"seed": seed, "temperature": temperature, "top_k": top_k})
    native, plain = (Sampler(options, 300, suppressed=suppressed) for _ in range(2))
    parents, tokens = zip(*edges, strict=True)
    for _ in range(2):
        path, sampled, node = [], [], 0
        while node is not None:
            path.append(node)
            sampled.append(plain.draw(rows[node]))
            plain.accept(sampled[-1])
            node = edges.get((node, sampled[-1]))
        walked = native.walk_tree(on_a_gpu(rows) if from_gpu else rows, tokens, parents)
        assert walked == (path, sampled)
