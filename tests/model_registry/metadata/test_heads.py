"""A head's header tells its kind, and whether it fits a target."""

import numpy as np
import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry import library, pairing
from localspec_registry.install.import_files import import_path
from localspec_registry.metadata import graphs, model_arch
from localspec_registry.progress import ignore
from scripts import head_targets, source
from tests.support import tiny
from tests.support.architectures import KINDS
from tests.support.head_files import WORDS, d2t, keyed, sized
from tests.support.heads import random_file, random_pair


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_told_by_its_header_and_chosen(tmp_path, kind):
    target, head = random_pair(tmp_path, kind)
    import_path(tmp_path, "q8_0", ignore, quantise)
    installed = library.scan()
    assert [model.path for model in installed.models] == [target]
    [chosen] = pairing.choose(installed.models[0], installed)
    assert chosen.path == (head or target)
    assert model_arch.describe(chosen.path).kind == kind.partition("-")[0]


@pytest.mark.parametrize(
    ("kind", "changes", "target", "told"),
    [
        ("mtp-file", sized(width=96), "qwen35", "width 96, and this one has 64"),
        ("dflash", sized(width=96), "qwen3", "width 96, and this one has 64"),
        ("eagle3", sized(width=96) | keyed(target_hidden_size=64), "llama", "own width is 96"),
        ("eagle3", keyed(target_hidden_size=96), "llama", "width 96, and this one has 64"),
        ("assistant", sized(width=128), "gemma4", "width 128, and this one has 64"),
        ("dspark", keyed(embedding_length_out=128), "qwen3", "embedding_length_out is 128"),
        ("mtp-file", keyed(embedding_length_out=32), "qwen35", "embedding_length_out is 32"),
        ("dflash", keyed(target_layers=[0, 1, 4]), "qwen35", "layer 4, .* 0 to 3"),
        ("dflash", keyed(target_layers=[0, 1, 4]), "mtp", "layer 4, .* 0 to 3"),
        ("dspark", keyed(target_layers=[0, -1, 2]), "qwen3", "layer -1"),
        ("eagle3", keyed(target_layers=[0, 1, 4]), "llama", "layer 4"),
        ("eagle3", keyed(target_layers=[0, 1, 5]), "gemma4", "layer 5"),
        ("eagle3", keyed(target_layers=[0, 1]), "llama", "2 target_layers"),
        ("dflash", keyed(target_layers=None), "qwen3", "no target_layers"),
        ("dflash", {}, "llama as qwen2", "inputs of the layers of qwen2"),
        ("eagle3", {}, "llama as gemma3", "inputs of the layers of gemma3"),
        ("mtp-file", {}, "gemma4", "for qwen35, and the target is gemma4"),
        ("mtp-file", {"architecture": "qwen3"}, "qwen3", "cannot run the MTP head of qwen3"),
        ("mtp-file", {"tensors": {"blk.4.nextn.hnorm.weight": None}}, "qwen35", "lacks .*hnorm"),
        ("mtp-file", {"tensors": {"blk.4.nextn.eh_proj.weight": None}}, "qwen35", "unknown kind"),
        ("mtp-file", keyed(block_count=6, nextn_predict_layers=2), "qwen35", "2 MTP blocks"),
        ("assistant", {}, "qwen35", "the target is qwen35"),
        ("assistant", sized(kv_heads=1), "gemma4", "1 KV heads .* has 2 KV heads"),
        ("assistant", keyed(attention__key_length=32), "gemma4", "keys of 32"),
        ("assistant", keyed(attention__key_length_swa=32), "gemma4", "keys of 32"),
        ("assistant", keyed(nextn_predict_layers=1), "gemma4", "miss some of its blocks"),
        ("dflash", sized(vocabulary=300), "qwen3", f"300 tokens, .* {WORDS}"),
        ("dflash", {"tokens": tiny.vocabulary()[::-1]}, "qwen3", "vocabularies differ"),
        ("eagle3-d2t", d2t(np.int32), "llama", "64-bit"),
        ("eagle3-d2t", d2t(last=WORDS), "llama", f"id {WORDS},"),
        ("eagle3-d2t", d2t(last=-1), "llama", "id -1,"),
        ("eagle3-d2t", {"tensors": {"output.weight": None}}, "llama", "no output matrix"),
        (
            "eagle3",
            {"tensors": {"token_embd.weight": np.ones((9, 64), "f4")}},
            "llama",
            "a row for",
        ),
        ("eagle3", keyed(block_count=2), "llama", "2 blocks"),
        ("dspark", keyed(block_size=None), "qwen3", "no block_size"),
        ("dflash2", keyed(block_size=0), "qwen3", "no block_size"),
        ("dflash", {"metadata": {"tokenizer.ggml.mask_token_id": None}}, "qwen3", "no mask"),
        ("dspark", {"metadata": {"tokenizer.ggml.mask_token_id": WORDS}}, "qwen3", "no mask"),
        ("lilicorr", keyed(block_size=None), "qwen3", "no block_size"),
    ],
)
def test_an_incompatible_head_is_refused_before_llama_cpp_sees_it(
    tmp_path, monkeypatch, kind, changes, target, told
):
    monkeypatch.delattr("localspec.backend.model.llama_model.LlamaModel.__init__")
    plan, _, other = target.partition(" as ")
    path = random_file(tmp_path / "target.gguf", plan, **({"architecture": other} if other else {}))
    head = random_file(tmp_path / "head.gguf", kind, **changes)
    with pytest.raises(localspec.LocalspecError, match=f"head cannot draft for target: .*{told}"):
        localspec.load(path, head)
    import_path(head, "q8_0", ignore, quantise)
    assert head not in [m.path for m in pairing.choose(library.resolve(path), library.scan())]


def test_the_table_of_architectures_is_that_of_the_pinned_llama_cpp():
    assert source.binding_version() == graphs.PIN, "Run: python -m scripts.head_targets"


def test_the_manual_lists_every_architecture_that_can_have_a_head():
    manual = (source.ROOT / "docs/heads.md").read_text("utf-8")
    unlisted = {name for name in graphs.MTP + graphs.LAYER_INPUTS if f"`{name}`" not in manual}
    assert unlisted == {"llama-embed", "qwen3tts"}  # These write no text.


@pytest.fixture(scope="module")
def table_from_the_source():
    """It comes before a test is given a home of its own, which would hide the cached source."""
    return head_targets.table()


@pytest.mark.slow
def test_the_table_of_architectures_follows_from_the_source(table_from_the_source):
    assert head_targets.TABLE.read_text("utf-8") == table_from_the_source


def test_an_assistant_needs_a_target_that_ends_with_both_kinds_of_layer(tmp_path):
    target = random_file(tmp_path / "t.gguf", "gemma4", **sized(layers=5))
    with pytest.raises(localspec.LocalspecError, match="does not end with a sliding"):
        localspec.load(target, random_file(tmp_path / "h.gguf", "assistant"))


@pytest.mark.parametrize(
    "changes",
    [keyed(embedding_length_out=128), {"tensors": {"blk.4.nextn.eh_proj.weight": None}}],
)
def test_a_model_runs_without_a_built_in_head_that_is_not_whole(load, tmp_path, changes):
    model = load(random_file(tmp_path / "m.gguf", "mtp", **changes), "auto")
    assert model.drafts == []
    assert model.complete("Hi", max_tokens=2).text()


def test_eagle_may_read_the_final_state_where_the_target_gives_it(tmp_path):
    pair = random_pair(tmp_path, "eagle3", "gemma4", **keyed(target_layers=[0, 1, 4]))
    assert pairing.check_match(*map(library.resolve, pair)).match == "exact"


@pytest.mark.parametrize("kind", ["mtp-file", "assistant", "dflash", "eagle3"])
def test_a_head_is_no_target(tmp_path, kind):
    with pytest.raises(localspec.LoadError, match="is a draft head"):
        localspec.load(random_file(tmp_path / "head.gguf", kind))


@pytest.mark.parametrize(
    ("kind", "keys", "drafted"),
    [
        ("dflash", {}, 7),
        ("dflash", {"block_size": None}, 15),
        ("dspark", {}, 8),
        ("dspark", {"sample_from_anchor": False}, 7),
        ("eagle3", {}, 0),
        ("mtp", {}, 0),
    ],
)
def test_the_header_says_how_many_tokens_a_pass_drafts(tmp_path, kind, keys, drafted):
    assert (
        model_arch.describe(random_file(tmp_path / "h.gguf", kind, keys=keys)).block_size == drafted
    )
