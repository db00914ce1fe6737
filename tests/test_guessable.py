"""The benchmarks' figures mean little unless their models guess as often as they say."""

import dataclasses

import pytest

from benchmarks import guessable
from benchmarks.heads import SHAPES

SMALL = SHAPES["small"]
DENSE = dataclasses.replace(SMALL, architecture="qwen3", layers=1)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "right"), [("head", 0.75), ("draft", 0.75), ("head", 0.0)])
def test_the_share_of_right_guesses(load, tmp_path, kind, right):
    target = guessable.target(tmp_path / "t.gguf", SMALL if kind == "head" else DENSE, right)
    draft = "built-in" if kind == "head" else guessable.draft(tmp_path / "d.gguf", DENSE, right)
    model = load(target, draft, context=512)
    reply = model.chat(guessable.prompts(1)[0].text, max_tokens=200, temperature=0, speculation=1)
    assert len(set(reply.text().split())) == 200
    assert reply.stats.drafted >= 100
    assert reply.stats.acceptance_rate == pytest.approx(right, abs=0.1)
