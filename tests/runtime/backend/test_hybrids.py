"""Whatever a hybrid model's sequences go through, their logits are those of plain decoding."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest

from localspec.backend import kernels
from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.context.params import ContextSettings
from localspec.backend.context.rollback import Rollback
from localspec.backend.ffi import native
from localspec.backend.ffi.layout import Offload
from localspec.backend.interface import MAX_OUTPUTS, MAX_RECOMPUTED, SeqBatch
from localspec.backend.kv import hybrid_kernels
from localspec.backend.model.llama_model import LlamaModel
from localspec.interrupt import Interrupt
from tests.support import heads, tiny
from tests.support.hybrids import LAYOUTS, SIZE, random_hybrid
from tests.support.marks import slow_except
from tests.support.planning import as_on_a_gpu

OURS = ContextSettings(1024, 2, "f16", None, True, 3, rollback_tokens=15)
GGML = replace(OURS, threads=1, kv_type="f32", flash_attention=False)


@pytest.fixture
def context_of():
    with contextlib.ExitStack() as stack:

        def made(path, settings):
            ours = None if settings.flash_attention is False else kernels.start()
            weights = LlamaModel(path, Offload(), ours, 1, Interrupt())
            stack.callback(weights.close)
            return stack.enter_context(contextlib.closing(LlamaContext(weights, settings)))

        yield made


class Walk:
    """Takes a context's sequences through random steps, and keeps the logits of each text."""

    def __init__(self, context, seed):
        self.context, self.random, self.rows = context, np.random.default_rng(seed), {}

    def tokens(self, count):
        return self.random.integers(6, 260, count).tolist()

    def tree(self, sequence, size):
        parents = [-1, *range(size - 1)]
        for node in range(1, size if self.context.branches else 0):
            if self.random.random() < 0.4:
                parents[node] = int(self.random.integers(node))
        return SeqBatch(sequence, self.tokens(size), size, parents)

    def step(self):
        context, random = self.context, self.random
        some = list(random.permutation(context.sequences)[: random.integers(1, 4)])
        decoding = [each for each in some if each.tokens and random.random() < 0.85]
        most = min(context.max_tree_size, MAX_OUTPUTS // 3 if len(some) > 1 else MAX_OUTPUTS)
        if context.recomputes and decoding:
            drafts = len(decoding) == 1 and decoding[0].num_to_recompute < MAX_RECOMPUTED
            most = most if drafts else 1
        size = int(random.integers(1, most + 1))
        parts = [
            self.tree(each, size)
            if each in decoding
            else SeqBatch(each, self.tokens(random.choice([1, 2, 9, 60])), 1)
            for each in some
        ]
        outputs = [np.array(rows, np.float32) for rows in context.run(parts)]
        for part, rows in zip(parts, outputs, strict=True):
            self.accept(part, rows)
        self.disturb(some[0])

    def accept(self, part, rows):
        sequence = part.sequence
        if not part.parents:
            self.rows[tuple(sequence.tokens)] = rows[0]
            return
        path = [min(int(self.random.integers(len(part) + 2)), len(part) - 1)]
        while path[0]:
            path.insert(0, part.parents[path[0]])
        for depth, node in enumerate(path, 1):
            self.rows[(*sequence.tokens, *(part.tokens[i] for i in path[:depth]))] = rows[node]
        if self.random.random() < 0.9:
            sequence.keep(path)
        else:
            sequence.truncate(len(sequence.tokens))

    def disturb(self, sequence):
        chance = self.random.random()
        if chance < 0.2:
            sequence.checkpoint(lasting=True)
        elif chance < 0.3 or len(sequence.tokens) > 150:
            sequence.truncate(int(self.random.integers(len(sequence.tokens) + 1)))
        elif chance < 0.4:
            saved, other = sequence.save(), self.random.choice(self.context.sequences)
            other.truncate(0)
            other.restore(saved)
            assert other.tokens == saved.tokens


def plain_rows(context, texts):
    """The logits after each text, from a sequence that has only ever been appended to."""
    rows, sequence = {}, context.sequences[0]
    for text in sorted(texts, key=len, reverse=True):
        if text not in rows:
            sequence.truncate(0)
            for start in range(0, len(text), MAX_OUTPUTS):
                part = list(text[start : start + MAX_OUTPUTS])
                for end, row in enumerate(np.array(sequence.feed(part, len(part))), start + 1):
                    rows[text[:end]] = row
    return np.array([rows[text] for text in texts])


def walked(context, seed, steps=50):
    walk = Walk(context, seed)
    for _ in range(steps):
        walk.step()
    assert len(walk.rows) > 1.5 * steps
    return list(walk.rows), np.array(list(walk.rows.values()))


SEEDS = slow_except(range(5), 0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "kv_type"), [("qwen35", "f16"), ("qwen35moe", "q8_0"), ("qwen3next", "f16")]
)
def test_on_our_kernels_trees_have_the_bits_of_plain_decoding(
    context_of, tmp_path, kind, kv_type, seed
):
    path, settings = random_hybrid(tmp_path / "m.gguf", kind), replace(OURS, kv_type=kv_type)
    context = context_of(path, settings)
    assert (context.rollback, context.max_tree_size) == (Rollback.REPLAY, MAX_OUTPUTS)
    texts, rows = walked(context, seed)
    assert np.array_equal(rows, plain_rows(context_of(path, replace(settings, threads=1)), texts))


def test_trees_are_right_where_ggml_computes_a_part_of_each_layer(context_of, tmp_path):
    """Older files of Qwen3-Next have one input matrix, whose results ggml regroups."""
    layout = LAYOUTS["qwen3next"](SIZE)
    values = {name: heads.random_tensor(name, shape, SIZE) for name, shape in layout.shapes.items()}
    for name in [name for name in values if "attn_gate" in name]:
        both = values.pop(name.replace("attn_gate", "attn_qkv")), values.pop(name)
        values[name.replace("attn_gate", "ssm_in")] = np.concatenate(both)
    path = heads.write(tmp_path / "m.gguf", layout, values, tiny.vocabulary())
    with native.logged() as log:
        context = context_of(path, OURS)
    assert int(re.findall(r"splits = (\d+)", "".join(log))[-1]) > 2
    assert context.rollback is Rollback.REPLAY
    texts, rows = walked(context, 0, steps=15)
    assert np.array_equal(rows, plain_rows(context_of(path, OURS), texts))
    theirs = plain_rows(context_of(path, GGML), texts)
    assert np.median(np.abs(rows - theirs).max(1)) < 0.01 * theirs.std()


@pytest.mark.parametrize("kind", hybrid_kernels.ARCHITECTURES)
@pytest.mark.parametrize("state", [16, 128])
def test_our_kernels_give_ggmls_logits_up_to_rounding(context_of, tmp_path, kind, state):
    path = random_hybrid(tmp_path / "m.gguf", kind, replace(SIZE, ssm_state=state))
    text = tuple(np.random.default_rng(0).integers(6, 260, 100).tolist())
    texts = [text[:end] for end in range(1, 101)]
    ours, theirs = (plain_rows(context_of(path, each), texts) for each in (OURS, GGML))
    assert 0 < np.median(np.abs(ours - theirs).max(1)) < 0.01 * theirs.std()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "rollback"),
    [
        ("qwen35", Rollback.SNAPSHOTS),
        ("lfm2", Rollback.SNAPSHOTS),
        ("qwen3next", Rollback.RECOMPUTE),
        ("granitehybrid", Rollback.RECOMPUTE),
        ("falcon-h1", Rollback.RECOMPUTE),
        ("mamba", Rollback.RECOMPUTE),
    ],
)
def test_on_a_gpus_path_chains_give_plain_decodings_logits(
    context_of, tmp_path, kind, rollback, seed
):
    path = (tiny.random_model if kind == "mamba" else random_hybrid)(tmp_path / "m.gguf", kind)
    with as_on_a_gpu():
        context = context_of(path, GGML)
    assert (context.rollback, context.max_tree_size) == (rollback, 16)
    texts, rows = walked(context, seed)
    assert np.abs(rows - plain_rows(context_of(path, GGML), texts)).max() < 0.01


@pytest.mark.parametrize("kind", ["qwen35", "granitehybrid"])
def test_a_wrong_draft_token_costs_no_pass_and_logits_stay_on_the_device(
    context_of, tmp_path, kind
):
    with as_on_a_gpu():
        context = context_of(random_hybrid(tmp_path / "m.gguf", kind), GGML)
    sequence = context.sequences[0]
    sequence.feed([7, 8, 9], 0)
    for _ in range(5):
        [rows] = context.run([SeqBatch(sequence, [10, 11, 12, 13], 4, [-1, 0, 1, 2])])
        assert [row.k for row in rows] == [64] * 4
        sequence.keep([0, 1])
    assert (len(sequence.tokens), context.passes()[0]) == (13, 6)


def test_saving_a_sequence_takes_no_pass_that_a_cancelled_reply_could_stop(context_of, tmp_path):
    context = context_of(random_hybrid(tmp_path / "m.gguf", "granitehybrid"), GGML)
    running, other = context.sequences[:2]
    running.feed([7, 8, 9], 0)
    context.run([SeqBatch(running, [10, 11, 12, 13], 4, [-1, 0, 1, 2])])
    running.keep([0, 1])
    context.watch(cancelled := Interrupt())
    cancelled.set()
    other.restore(running.save())
    assert (running.tokens, other.tokens) == ([7, 8, 9, 10, 11], [7, 8, 9])
    context.watch(Interrupt())
    assert np.allclose(np.array(other.feed([10, 11, 14])), running.feed([14]), atol=0.01)


@pytest.mark.parametrize(
    ("kind", "size", "rollback"),
    [
        ("qwen35", replace(SIZE, ssm_state=24), Rollback.SNAPSHOTS),
        ("granitehybrid", SIZE, Rollback.RECOMPUTE),
        ("lfm2", SIZE, Rollback.SNAPSHOTS),
    ],
)
def test_a_graph_that_is_not_the_expected_one_is_left_to_ggml(
    context_of, tmp_path, monkeypatch, kind, size, rollback
):
    monkeypatch.setattr(hybrid_kernels, "ARCHITECTURES", [kind])
    path = random_hybrid(tmp_path / "m.gguf", kind, size)
    context = context_of(path, OURS)
    assert context.rollback is rollback
    texts, rows = walked(context, 0, steps=15)
    assert np.abs(rows - plain_rows(context_of(path, GGML), texts)).max() < 0.05 * rows.std()
