"""How a hybrid target speculates, with each way of undoing draft tokens."""

import contextlib

import pytest

from localspec.api.model import engine_of
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.context.rollback import Rollback
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.interface import MAX_RECOMPUTED
from localspec.errors import DecodeError
from tests.support import heads
from tests.support.hybrids import SIZE, random_hybrid
from tests.support.marks import slow_except
from tests.support.planning import as_on_a_gpu
from tests.support.texts import finished, noise

OUR_KERNELS = {"kv_type": "f16", "flash_attention": None}


@pytest.fixture
def pair(tmp_path):
    return lambda kind: [random_hybrid(tmp_path / f"{n}.gguf", kind, noise=n) for n in (0, 0.5)]


def tokens(model, prompt="Once upon a time", **options):
    return finished(model.complete(prompt, **{"seed": 1, "max_tokens": 80} | options)).tokens


def has_branches(part):
    return len(set(part.parents)) < len(part.parents)


@pytest.mark.parametrize("ours", [True, False])
def test_all_kinds_of_reply_share_a_pass(load, together, pair, ours):
    options, (target, draft) = OUR_KERNELS if ours else {}, pair("qwen35")
    with contextlib.nullcontext() if ours else as_on_a_gpu():
        model = load(target, draft, **options)
    modes = ["auto", "auto", 2, "off"]
    asked = [(noise(20 + 9 * seed, seed), seed, mode) for seed, mode in enumerate(modes)]
    replies = [model.complete(p, seed=s, speculation=mode, max_tokens=50) for p, s, mode in asked]
    passes = together(model, replies)
    plain = load(target, **options)
    for reply, (prompt, seed, mode) in zip(replies, asked, strict=True):
        assert reply.tokens == tokens(plain, prompt, seed=seed, speculation="off", max_tokens=50)
        assert (0 < reply.stats.accepted < reply.stats.drafted) == (mode != "off")
    trees = [[part for part in parts if part.parents] for parts in passes]
    assert all(len(set(map(len, step))) <= 1 for step in trees)
    assert any(len(step) == 4 and len(step[0]) > 2 for step in trees)
    assert any(has_branches(part) for step in trees for part in step) == ours


@pytest.mark.parametrize("speculation", ["auto", 6])
@pytest.mark.parametrize(
    "kind", slow_except(["qwen3next", "granitehybrid", "falcon-h1"], "falcon-h1")
)
def test_recomputing_takes_one_pass_a_step_and_stays_bounded(
    load, pair, monkeypatch, kind, speculation
):
    def recording(context, parts):
        if context is target and parts[0].parents:
            behind.append(parts[0].sequence.num_to_recompute)
        return run(context, parts)

    model, behind, run = load(*pair(kind)), [], LlamaContext.run
    plain, target = tokens(model, speculation="off"), engine_of(model).target
    monkeypatch.setattr(LlamaContext, "run", recording)
    before = target.passes()[0]
    reply = finished(
        model.complete("Once upon a time", seed=1, max_tokens=80, speculation=speculation)
    )
    assert (target.rollback, reply.tokens) == (Rollback.RECOMPUTE, plain)
    assert 0 < reply.stats.accepted < reply.stats.drafted
    assert 0 < max(behind) < 2 * MAX_RECOMPUTED
    # The prompt takes up to two passes, and gives the first step's token.
    assert target.passes()[0] - before <= reply.stats.steps + 1


@pytest.mark.parametrize("kind", slow_except(["mtp", "dflash", "eagle3"], "mtp"))
def test_a_head_drafts_for_a_hybrid_on_our_kernels(load, tmp_path, kind):
    target, head = heads.random_pair(tmp_path, kind, "qwen35", SIZE)
    model = load(target, head or "built-in", **OUR_KERNELS)
    assert engine_of(model).target.rollback is Rollback.REPLAY
    plain = tokens(load(target, **OUR_KERNELS), speculation="off")
    for speculation in ("auto", 5):
        reply = model.complete("Once upon a time", seed=1, max_tokens=80, speculation=speculation)
        assert (finished(reply).tokens, reply.stats.drafted > 0) == (plain, True)


def test_a_failed_pass_of_several_sequences_leaves_no_state_in_use(
    load, together, pair, monkeypatch
):
    def failing(context, batch):
        if len({batch.seq_id[row][0] for row in range(batch.n_tokens)}) > 1 and not failed:
            failed.append(engine_of(model).target)
            return -2
        return decode(context, batch)

    model, failed, decode = load(pair("qwen35")[0], **OUR_KERNELS), [], llama_cpp.llama_decode
    expected = tokens(model)
    monkeypatch.setattr(llama_cpp, "llama_decode", failing)
    replies = [model.complete(noise(20, seed), max_tokens=20) for seed in range(2)]
    together(model, replies)
    with pytest.raises(DecodeError, match="status -2"):
        replies[0].text()
    assert tokens(model) == expected
    assert engine_of(model).target is not failed[0]
