"""Whatever is drafted, the tokens are those of plain decoding."""

import pytest

from localspec import Step
from localspec.api.model import engine_of
from localspec.backend.kv.sequence import LlamaSequence
from tests.support import tiny
from tests.support.marks import slow_except
from tests.support.sequences import longest_sequence, target_sequence

SAMPLINGS = [
    {"temperature": 0},
    {"seed": 7},
    {"seed": 8, "temperature": 1.3, "top_k": 0, "top_p": 1, "min_p": 0},
    {"seed": 17, "repeat_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.1},
]
KINDS = ["llama", "gemma3", "qwen3moe", "qwen35", "mamba"]


def run(model, prompt="Once upon a time", **options):
    reply = model.complete(prompt, **{"max_tokens": 60} | options)
    reply.text()
    return reply


@pytest.fixture
def paths(monkeypatch):
    """The rows that were kept of each verified tree, with the tree's parents."""
    seen = []
    add_to, keep = LlamaSequence.add_to, LlamaSequence.keep

    def adding(sequence, batch, part):
        seen.extend([[part.parents]] if part.parents else [])
        add_to(sequence, batch, part)

    monkeypatch.setattr(LlamaSequence, "add_to", adding)
    monkeypatch.setattr(
        LlamaSequence, "keep", lambda s, path: seen[-1].append(path) or keep(s, path)
    )
    return seen


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("draft", slow_except(["target", "good", "wrong"], "good"))
def test_fixed_chains_of_any_length(load, files, draft, sampling):
    model = load(files["target"], files[draft])
    plain = run(model, speculation="off", **sampling)
    assert (plain.stats.drafted, plain.stats.steps) == (0, 60)
    for length in range(1, 9):
        reply = run(model, speculation=length, **sampling)
        assert reply.tokens == plain.tokens
        assert reply.stats.drafted > 0
        if sampling == {"temperature": 0} and draft != "good":
            assert reply.stats.acceptance_rate == (draft == "target")


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("drafts", [["fair"], ["good", "fair"], ["wrong"], []])
def test_trees_and_cascades(load, files, drafts, sampling):
    model = load(files["target"], [files[name] for name in drafts])
    plain = run(model, speculation="off", **sampling)
    for _ in range(2):
        reply = run(model, **sampling)
        assert reply.tokens == plain.tokens
    assert reply.stats.accepted > 0


def test_a_side_branch_is_accepted(load, files, paths):
    model = load(files["target"], files["fair"])
    assert run(model, temperature=0).tokens == run(model, temperature=0, speculation="off").tokens
    # Rows are listed best first, so a kept row with an earlier sibling is a side branch.
    assert any(parents.index(parents[row]) < row for parents, path in paths for row in path)


def test_both_levels_of_a_cascade_work(load, files, monkeypatch):
    model = load(files["target"], [files["good"], files["fair"]])
    large, small = engine_of(model).drafts
    rows_checked = []
    run_large = large.run

    def counting(requests, others_wait):
        rows_checked.extend(state.batch_size(path) for state, path in requests)
        return run_large(requests, others_wait)

    monkeypatch.setattr(large, "run", counting)
    run(model, temperature=0, max_tokens=120)
    assert small.tries > 0
    assert large.hits > 0
    assert max(rows_checked) > 1, "the smaller draft never speculated for the larger"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("speculation", slow_except(["auto", 1, 4, 8], "auto", 4))
def test_every_kind_of_model_as_target_and_draft(load, tmp_path, kind, speculation):
    shape = {"layers": 6 if kind == "gemma3" else 2}
    target = tiny.random_model(tmp_path / "target.gguf", kind, **shape)
    model = load(target, tiny.random_model(tmp_path / "draft.gguf", kind, noise=0.5, **shape))
    options = {"max_tokens": 100, "seed": 3}
    prompt = "A prompt that is longer than the sliding window of thirty-two tokens."
    plain = run(load(target), prompt, speculation="off", **options)

    first = run(model, prompt, speculation=speculation, **options)
    regenerated = run(model, prompt, speculation=speculation, **options)
    assert first.tokens == regenerated.tokens == plain.tokens
    assert regenerated.stats.cached_tokens >= len(prompt) - 12
    assert 0 < first.stats.accepted < first.stats.drafted

    longer = prompt + " And then some more."
    continued = run(model, longer, speculation=speculation, **options)
    assert continued.tokens == run(load(target), longer, speculation="off", **options).tokens
    assert continued.stats.cached_tokens >= len(prompt) - 12


@pytest.mark.parametrize("kind", ["mamba", "qwen35", "gemma3"])
@pytest.mark.parametrize("speculation", ["auto", 4])
def test_a_draft_is_rolled_back_to_its_true_state(load, files, tmp_path, kind, speculation):
    draft_file = tiny.random_model(tmp_path / "draft.gguf", kind)
    model = load(files["target"], draft_file)
    reply = run(model, temperature=0, speculation=speculation)
    assert reply.tokens == run(load(files["target"]), temperature=0, speculation="off").tokens
    assert reply.stats.drafted > reply.stats.accepted

    used, fresh = (
        longest_sequence(engine_of(model).drafts[0].context),
        target_sequence(load(draft_file)),
    )
    expected = fresh.feed([*used.tokens, 40])[0]
    assert used.feed([40])[0] == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_neither_model_is_fed_an_id_that_it_lacks(load, tmp_path, padded):
    def make(role):
        tokens = tiny.vocabulary(padding=200 if role == padded else 0)
        return tiny.random_model(tmp_path / f"{role}.gguf", tokens=tokens)

    model = load(make("target"), make("draft"))
    plain = run(model, temperature=0, speculation="off")
    assert (max(plain.tokens) >= len(tiny.vocabulary())) == (padded == "target")
    for speculation in (4, "auto"):
        reply = run(model, temperature=0, speculation=speculation)
        assert reply.tokens == plain.tokens
        assert reply.stats.accepted > 0


def test_a_close_pair_decodes(load, files, tmp_path):
    tokens = tiny.vocabulary()
    tokens[4:6] = [("<one>", 3), ("<two>", 3)]
    model = load(files["target"], tiny.random_model(tmp_path / "close.gguf", tokens=tokens))
    assert run(model, temperature=0, speculation=3).stats.acceptance_rate == 1


@pytest.mark.parametrize("speculation", [8, "auto"])
def test_the_context_ends_the_reply(load, files, speculation):
    model = load(files["target"], files["target"], context=32)
    reply = run(model, "x" * 29, temperature=0, speculation=speculation)
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")
    assert reply.tokens == run(model, "x" * 29, temperature=0, speculation="off").tokens


@pytest.mark.parametrize("speculation", [8, "auto"])
def test_a_draft_with_a_shorter_context_stands_down(load, files, tmp_path, speculation):
    model = load(
        files["target"], tiny.random_model(tmp_path / "short.gguf", context=40), context=90
    )
    reply = run(model, temperature=0, speculation=speculation, max_tokens=None)
    assert reply.finish_reason == "length"
    assert reply.stats.accepted > 0
    assert reply.tokens == run(model, temperature=0, speculation="off", max_tokens=None).tokens
    if speculation == "auto":
        assert any("outgrown" in (e.asleep or "") for e in reply.events() if type(e) is Step)


def test_trees_fill_a_context_to_its_last_cell(load, files):
    model = load(files["target"], files["fair"], context=256)
    reply = run(model, seed=1, max_tokens=None)
    assert reply.stats.prompt_tokens + len(reply.tokens) == 256
    assert reply.tokens == run(model, seed=1, max_tokens=None, speculation="off").tokens


def test_max_tokens_cuts_a_long_draft(load, files):
    reply = run(load(files["target"], files["target"]), temperature=0, speculation=8, max_tokens=3)
    assert (len(reply.tokens), reply.stats.tokens, reply.finish_reason) == (3, 3, "length")


def test_nothing_past_the_end_token_survives(load, tmp_path):
    path = tiny.scripted_model(tmp_path / "short.gguf", ["Hel", "lo"])

    class PastTheEnd:
        def propose(self, tokens, limit):
            first = len(tiny.vocabulary())
            return [(token, 0.99) for token in (first + 1, tiny.EOS, first, first + 1, tiny.EOS)]

    for model, speculation in (
        (load(path, path), 5),
        (load(path, drafters=[PastTheEnd()]), "auto"),
    ):
        talk = model.conversation(speculation=speculation)
        reply = talk.send("Hi")
        assert (reply.text(), reply.finish_reason) == ("Hello", "stop")
        assert (reply.stats.tokens, reply.stats.accepted, reply.stats.steps) == (2, 1, 2)
        assert talk.send("Again").text() == "Hello"
        assert [m["content"] for m in talk.messages] == ["Hi", "Hello", "Again", "Hello"]


@pytest.mark.parametrize("ending", ["abandon", "cancel"])
def test_an_unfinished_reply_leaves_no_trace(load, files, ending):
    model = load(files["target"], files["good"])
    unfinished = model.complete("Something else entirely", seed=1, max_tokens=80)
    pieces = iter(unfinished)
    for _ in range(10):
        next(pieces)
    if ending == "cancel":
        unfinished.cancel()
    reply = run(model, seed=2)
    fresh = load(files["target"])
    assert reply.tokens == run(fresh, seed=2, speculation="off").tokens
    assert reply.stats.accepted > 0

    unfinished.text()
    whole = run(fresh, "Something else entirely", seed=1, max_tokens=80, speculation="off").tokens
    assert unfinished.finish_reason == {"abandon": "length", "cancel": "cancelled"}[ending]
    assert unfinished.tokens == (whole if ending == "abandon" else whole[: len(unfinished.tokens)])
