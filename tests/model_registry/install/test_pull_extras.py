"""`pull` fetches the best head for a target, and falls back on a draft model."""

import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec_registry import library, pairing
from localspec_registry.install import removal
from localspec_registry.install.import_files import import_path
from localspec_registry.library import catalog
from localspec_registry.progress import ignore
from tests.support import tiny
from tests.support.head_files import d2t, sized
from tests.support.heads import random_file, random_pair

QWEN, DRAFT = catalog.find("qwen3:8b")[0], catalog.find("qwen3:0.6b-q4_0")[0]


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


def test_a_fine_tune_gets_its_bases_head_too_and_measurement_chooses(hub, tmp_path, home):
    entry = catalog.find("ornith1.5:9b")[0]
    [head] = entry.heads
    hub.put(entry.repo, entry.file, random_file(tmp_path / "m.gguf", "mtp"))
    hub.put(head.repo, head.file, random_file(tmp_path / "h.gguf", "dflash"))
    pair = localspec.pull("ornith1.5")
    assert pair.draft.name == "qwen3.5:9b-dflash"
    [first], (one, other) = (
        pairing.choose(pair.target, library.scan()),
        pairing.usable(pair.target, library.scan()),
    )
    assert ({one.name, other.name}, first) == ({"built-in", head.name}, one)
    pairing.record_acceptance(pair.target, one, 200, 500)
    assert pairing.choose(pair.target, library.scan()) == [other]
    removal.remove(removal.plan_removal("ornith1.5"))
    assert list(home.rglob("*.gguf")) == []


@pytest.mark.parametrize("name", ["qwen3.5:4b-dflash", "qwen3.5:9b-dflash"])
def test_a_replaced_head_is_not_taken(hub, tmp_path, name):
    head, entry = catalog.find(name)[0], catalog.find(name.rpartition("-")[0])[0].fallbacks[0]
    hub.put(entry.repo, entry.file, random_file(tmp_path / "t.gguf", "qwen35"))
    hub.repos[head.repo] = {head.file: random_file(tmp_path / "h.gguf", "dflash").read_bytes()}
    notes = []
    with pytest.raises(localspec.DownloadError, match="installed and usable"):
        localspec.pull(entry.name, lambda p: notes.append(p.message))
    assert any("replaced it" in note for note in notes)
    assert library.scan().heads == []


def test_another_publishers_copy_gets_the_catalogs_head(hub, tmp_path):
    head = catalog.find("qwen3.5:9b-dflash")[0]
    hub.put(head.repo, head.file, random_file(tmp_path / "h.gguf", "dflash"))
    target = random_file(tmp_path / "t.gguf", "qwen35")
    hub.put("some/copy-GGUF", "Qwen_Qwen3.5-9B-Q4_K_M.gguf", target)
    assert localspec.pull("some/copy-GGUF").draft.name == head.name
    hub.requests.clear()
    assert localspec.pull("some/copy-GGUF").draft.name == head.name
    assert hub.requests == []


def test_a_missing_second_head_is_not_replaced_by_a_copy_of_the_built_in_one(hub, tmp_path):
    entry, [copy] = catalog.find("qwen3.8")[0], catalog.find("qwen3.8:27b-mtp")
    hub.put(entry.repo, entry.file, random_file(tmp_path / "t.gguf", "mtp"))
    hub.put(copy.repo, copy.file, random_file(tmp_path / "h.gguf", "mtp-file"))
    assert localspec.pull("qwen3.8", projector=False).draft.name == "built-in"
    assert library.scan().heads == []
