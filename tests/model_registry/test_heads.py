"""Draft heads in the library: what fits, what is chosen, and what `pull` fetches."""

import dataclasses
import json

import numpy as np
import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry import library, pairing
from localspec_registry.install import removal
from localspec_registry.install.import_files import import_path
from localspec_registry.library import catalog
from localspec_registry.metadata import model_arch
from localspec_registry.progress import ignore
from tests.support import rules, tiny
from tests.support.architectures import KINDS, TINY
from tests.support.heads import random_file, random_pair
from tests.support.processes import localspec_command

WORDS = TINY.vocabulary
QWEN, DRAFT = catalog.find("qwen3:8b")[0], catalog.find("qwen3:0.6b-q4_0")[0]


def sized(**changes):
    return {"size": dataclasses.replace(TINY, **changes)}


def keyed(**keys):
    return {"keys": {key.replace("__", "."): value for key, value in keys.items()}}


def d2t(dtype=np.int64, last=0):
    return {"tensors": {"d2t": np.array([*range(WORDS * 7 // 8 - 1), last], dtype)}}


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
        ("mtp-file", {"architecture": "qwen3"}, "qwen3", "cannot drive the MTP head of qwen3"),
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
        ("dflash", keyed(lilicorr__hidden_size=64), "qwen3", "LiliCorr"),
    ],
)
def test_a_misfit_is_named_before_llama_cpp_sees_it(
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


def test_what_a_reply_measures_demotes_a_built_in_head(tmp_path):
    """Random weights stand for a head that was left in a file whose model was trained further."""
    target, _ = random_pair(tmp_path, "mtp")
    with localspec.load(target, threads=1) as model:
        assert model.drafts == ["built-in"]
        model.complete("x", speculation=1, max_tokens=200, seed=1).text()
    assert pairing.choose(library.resolve(target), library.scan()) == []


def test_a_reply_at_a_high_temperature_does_not_demote_a_good_head(tmp_path):
    target, _ = rules.pair(tmp_path, "mtp", tensors=rules.mtp_of_the_token_alone())
    with localspec.load(target, threads=1) as model:
        hot = {"temperature": 6, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1}
        model.complete(rules.prompt(), speculation=1, max_tokens=300, **hot).text()
    [candidate] = pairing.rank(library.resolve(target), library.scan())
    assert candidate.usable
    assert candidate.measured > 0.6


def test_a_head_outranks_a_draft_model_until_it_proves_to_be_for_other_weights(tmp_path):
    random_file(tmp_path / "fox2-7b.gguf", "qwen3", **sized(layers=24))
    random_file(tmp_path / "fox2-1b.gguf", "qwen3", **sized(layers=2))
    random_file(tmp_path / "dflash-fox2-7b.gguf", "dflash")
    random_file(tmp_path / "eagle3-owl1-7b.gguf", "eagle3")
    random_file(tmp_path / "wide.gguf", "dflash", **sized(width=96))
    import_path(tmp_path, "q8_0", ignore, quantise)
    target, installed = library.resolve("fox2-7b"), library.scan()
    names = [candidate.model.name for candidate in pairing.rank(target, installed)]
    assert names == ["dflash-fox2-7b", "fox2-1b", "eagle3-owl1-7b", "wide"]
    pairing.record_acceptance(target, library.resolve(names[0]), hits=10, tries=300)
    report = json.loads(localspec_command("pair", "fox2-7b", "--json").stdout)
    reasons = {each["name"]: each["reason"] for each in report["candidates"]}
    assert report["auto"] == ["fox2-1b"]
    assert "trained for other weights" in reasons["dflash-fox2-7b"]
    assert "width 96" in reasons["wide"]
    listed = localspec_command("list").stdout
    assert "a DFlash head for fox2-7b" in listed
    assert "a DFlash head for a model of width 96, and none here fits" in listed


@pytest.fixture
def qwen(hub, tmp_path):
    """The catalog's Qwen3 8B, with both of its heads and its draft model."""
    hub.put(QWEN.repo, QWEN.file, random_file(tmp_path / "t.gguf", "qwen3", **sized(layers=8)))
    hub.put(DRAFT.repo, DRAFT.file, tiny.random_model(tmp_path / "d.gguf"))
    for head in QWEN.heads:
        hub.put(head.repo, head.file, random_file(tmp_path / "h.gguf", head.quant))


def test_the_catalogs_head_comes_and_goes_with_its_target(hub, qwen, home):
    assert localspec.pull("qwen3").draft.name == "qwen3:8b-dspark"
    assert not hub.gets(DRAFT.file)
    hub.requests.clear()
    assert localspec.pull("qwen3").draft.name == "qwen3:8b-dspark"
    assert hub.requests == []
    removal.remove(removal.plan_removal("qwen3"))
    assert list(home.rglob("*.gguf")) == []


def test_a_head_that_fails_makes_way_for_the_next_and_then_for_a_draft_model(hub, qwen, tmp_path):
    (first, second), notes = QWEN.heads, []
    hub.put(first.repo, first.file, random_file(tmp_path / "w.gguf", "dspark", **sized(width=96)))
    hub.faults[second.file] = [503] * 4
    assert localspec.pull("qwen3", lambda p: notes.append(p.message)).draft.name == DRAFT.name
    assert any("width 96" in note for note in notes)
    assert library.scan().heads == []
    assert pairing.better_in_catalog(library.resolve("qwen3"), library.scan()).name == second.name
    assert localspec.pull("qwen3").draft.name == second.name


def test_a_pair_from_before_its_head_is_pulled_again_offline_and_gets_it_later(
    hub, qwen, monkeypatch
):
    localspec.pull("qwen3", draft=False, projector=False)
    localspec.pull(DRAFT.name)
    notes = []
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        assert localspec.pull("qwen3", lambda p: notes.append(p.message)).draft.name == DRAFT.name
    assert sum("Going on without" in note for note in notes) == 1
    assert localspec.pull("qwen3").draft.name == "qwen3:8b-dspark"


def test_a_head_is_fetched_from_beside_its_model(hub, tmp_path):
    target, head = random_pair(tmp_path, "assistant")
    for name in ("fox-MTP-Q4_K_M", "fox-MTP-Q8_0", "owl-MTP-Q4_0"):
        hub.put("some/repo", f"{name}.gguf", target)
    for name in ("mtp-owl-MTP-Q8_0", "MTP/fox-MTP-BF16", "MTP/fox-MTP-Q8_0"):
        hub.put("some/repo", f"{name}.gguf", head)
    import_path(random_file(tmp_path / "stranger.gguf", "dflash"), "q8_0", ignore, quantise)
    pair = localspec.pull("some/repo")
    assert pair.target.source.file == "fox-MTP-Q4_K_M.gguf"
    assert pair.draft.source.file == "MTP/fox-MTP-Q8_0.gguf"
    assert pairing.choose(pair.target, library.scan()) == [pair.draft]


def test_a_head_whose_table_proves_bad_is_not_kept(hub, tmp_path, home):
    target, head = random_pair(tmp_path, "eagle3-d2t", **d2t(last=-1))
    hub.put("some/repo", "fox-Q8_0.gguf", target)
    hub.put("some/repo", "eagle3-fox-Q8_0.gguf", head)
    assert localspec.pull("some/repo").draft is None
    assert [path.name for path in home.rglob("*.gguf")] == ["fox-Q8_0.gguf"]


@pytest.mark.parametrize("has_head", [True, False])
def test_the_file_with_a_built_in_head_is_tried_first(hub, tmp_path, has_head):
    entry, draft = catalog.find("qwen3.5:9b")[0], catalog.find("qwen3.5:0.8b-q4_0")[0]
    [plain] = entry.fallbacks
    hub.put(plain.repo, plain.file, random_file(tmp_path / "p.gguf", "qwen35"))
    hub.put(draft.repo, draft.file, tiny.random_model(tmp_path / "d.gguf"))
    if has_head:
        hub.put(entry.repo, entry.file, random_file(tmp_path / "m.gguf", "mtp"))
    pair = localspec.pull("qwen3.5")
    assert (pair.target.name, pair.draft.name) == (
        entry.name,
        "built-in" if has_head else draft.name,
    )
