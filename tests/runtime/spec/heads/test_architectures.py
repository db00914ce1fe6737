"""Heads on the architectures beyond those that `localspec.generated` describes."""

import pytest

from localspec.api.model import engine_of
from localspec.loading.placement.states import LEAST_ROLLBACK
from localspec_registry.metadata import graphs, model_arch
from tests.support import any_architecture, heads
from tests.support.any_architecture import KNOWN, LAYERS
from tests.support.architectures import HEADS, TINY
from tests.support.marks import slow_except
from tests.support.texts import finished

PROMPT = "Sphinx of black quartz, judge my vow; then pack my box with five dozen liquor jugs."
# Without the penalty, these targets soon repeat one token.
GREEDY = {"max_tokens": 24, "temperature": 0, "repeat_penalty": 10}
WITH_LAYER_INPUTS = [name for name in KNOWN if name in graphs.LAYER_INPUTS]


def with_mtp(folder, architecture):
    layers = 4 if architecture in graphs.MTP_CHAINED else 1
    return any_architecture.model(folder / "target.gguf", architecture, layers)


def with_head(folder, architecture, kind):
    """The head reads the layer after the last too, where llama.cpp gives that."""
    one_more = graphs.FINAL_STATE if kind == "eagle3" else graphs.LAST_OUTPUT
    is_wide = kind == "eagle3" and architecture in graphs.WIDE_STATE
    last = LAYERS if architecture in one_more and not is_wide else LAYERS - 1
    # What a block's tokens attend to must outweigh their own embeddings, which are all the mask's.
    sharper = {
        name: 8 * heads.random_tensor(name, shape)
        for name, shape in HEADS[kind](TINY).shapes.items()
        if name.startswith(("blk.0.attn_q", "blk.0.attn_output"))
    }
    keys = {"target_layers": [2, 1, last]}
    head = heads.random_file(folder / "head.gguf", kind, keys=keys, tensors=sharper)
    return any_architecture.model(folder / "target.gguf", architecture), head


def chain_of(architecture):
    """Placement cannot size the states of DeepSeek-V4, and so gives it the shortest chains."""
    return {"count": LEAST_ROLLBACK} if architecture == "deepseek4" else {}


def check_replies(load, target, head):
    """Two replies at once, and then one that goes on from a cached prompt."""
    prompts = [PROMPT, PROMPT[:40] + "?", PROMPT + " Why?"]
    plain, model = load(target), load(target, head)
    for speculation in (3, "auto"):
        replies = [model.complete(text, speculation=speculation, **GREEDY) for text in prompts]
        for _ in zip(replies[0], replies[1], strict=False):
            pass
        expected = [finished(plain.complete(text, speculation="off", **GREEDY)) for text in prompts]
        assert [finished(each).tokens for each in replies] == [each.tokens for each in expected]
    assert engine_of(model).drafts[-1].tries


@pytest.mark.parametrize("architecture", slow_except(graphs.MTP, "nemotron_h_moe", "step35"))
def test_an_mtp_head_leaves_the_text_as_it_is(load, tmp_path, architecture):
    check_replies(load, with_mtp(tmp_path, architecture), "built-in")


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("lfm2", "dspark"),
        pytest.param("nemotron_h", "dflash", marks=pytest.mark.slow),
        pytest.param("lfm2moe", "eagle3", marks=pytest.mark.slow),
        ("qwen3moe", "lilicorr"),
    ],
)
def test_a_head_that_reads_layers_leaves_the_text_as_it_is(load, tmp_path, architecture, kind):
    check_replies(load, *with_head(tmp_path, architecture, kind))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", graphs.MTP)
def test_an_mtp_head_drafts_as_in_llama_cpp(compare, tmp_path, architecture):
    # This graph gives every token's state, and llama.cpp's driver takes the first for the last.
    depth = 2 if architecture == "hy_v3" else 4
    target = with_mtp(tmp_path, architecture)
    assert compare(
        "mtp", target, None, PROMPT, depth, repeat_penalty=10, **chain_of(architecture)
    ).drafted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        *((architecture, "dflash") for architecture in WITH_LAYER_INPUTS),
        ("lfm2", "dspark"),
        ("nemotron_h_moe", "eagle3"),
        ("nemotron_h", "lilicorr"),
    ],
)
def test_a_head_that_reads_layers_drafts_as_in_llama_cpp(compare, tmp_path, architecture, kind):
    pair = with_head(tmp_path, architecture, kind)
    assert compare(kind, *pair, PROMPT, repeat_penalty=10, **chain_of(architecture)).drafted


@pytest.mark.parametrize("architecture", ["step35", "qwen4exp"])
def test_the_size_of_a_built_in_head_is_that_of_its_layers(tmp_path, architecture):
    whole = with_mtp(tmp_path, architecture)
    trunk = any_architecture.model(tmp_path / "trunk.gguf", architecture)
    more = whole.stat().st_size - trunk.stat().st_size
    assert model_arch.describe(whole).head_size == pytest.approx(more, rel=0.05)
