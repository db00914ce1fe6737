"""With random weights, every input of a head bears on its drafts."""

import pytest

from tests.support import heads, rules
from tests.support.architectures import HEADS, KINDS, TARGETS, TINY

# Longer than a sliding window, and than a head's batch.
PROMPT = "Sphinx of black quartz, judge my vow; then pack my box with five dozen liquor jugs."
CHAIN, GREEDY = 4, {"max_tokens": 48, "temperature": 0}


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_are_those_of_plain_decoding(load, tmp_path, kind):
    target, head = heads.random_pair(tmp_path, kind)
    plain = load(target).complete(PROMPT, speculation="off", **GREEDY)
    model = load(target, head or "built-in")
    for speculation in (CHAIN, "auto"):
        reply = model.complete(PROMPT, speculation=speculation, **GREEDY)
        assert (reply.text(), reply.tokens) == (plain.text(), plain.tokens)
        assert reply.stats.drafted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        *((kind, {}) for kind in KINDS),
        ("dflash", {"attention.causal": True}),
        ("dspark", {"sample_from_anchor": False}),
    ],
    ids=str,
)
def test_draft_tokens_are_those_of_llama_cpp(compare, tmp_path, kind, keys):
    # Attention that is spread evenly would add next to nothing to a row.
    sharper = {
        name: 3 * heads.random_tensor(name, shape)
        for name, shape in (TARGETS | HEADS)[kind](TINY).shapes.items()
        if "attn_q" in name or "attn_output" in name
    }
    pair = heads.random_pair(tmp_path, kind, keys=keys, tensors=sharper)
    for prompt in ("Ahoy", PROMPT):
        assert compare(kind, *pair, prompt).drafted


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_draft_tokens_are_those_of_llama_cpp_after_some_were_accepted(compare, tmp_path, kind):
    noise = 0.8 if kind in ("dflash", "dflash2", "dspark") else 0.45
    stats = compare(kind, *rules.pair(tmp_path, kind, noise=noise), rules.prompt())
    assert 0 < stats.accepted < stats.drafted
