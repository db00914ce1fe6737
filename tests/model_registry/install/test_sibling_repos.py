"""`pull` finds a head in another repo of the model's owner, even inside a copy of the model."""

import pytest
from gguf import GGUFReader

import localspec
from localspec_registry import library, pairing
from localspec_registry.install import head_files, removal
from localspec_registry.library import catalog
from tests.support.head_files import sized
from tests.support.heads import random_file
from tests.support.hub import COMMIT

FILE = "fox-Q4_K_M.gguf"


@pytest.fixture
def whole(hub, tmp_path):
    """A model without a head, and in a sibling repo the file that has one built in."""
    size = sized(layers=8)
    hub.put("some/fox-GGUF", FILE, random_file(tmp_path / "t.gguf", "qwen35", **size))
    path = random_file(tmp_path / "whole.gguf", "mtp", **size)
    for name in ("fox-Q8_0.gguf", FILE):
        hub.put("some/fox-MTP-GGUF", name, path)
    return path


def tensors(path):
    return {t.name: (t.tensor_type, [*t.shape], t.data.tobytes()) for t in GGUFReader(path).tensors}


def test_only_the_head_is_taken_from_a_whole_model(hub, whole, home, load):
    pair = localspec.pull("some/fox-GGUF")
    assert (pair.draft.name, pair.draft.path.name) == ("some/fox-mtp-gguf:mtp", f"mtp-{FILE}")
    layers = tuple(f"blk.{layer}." for layer in range(8))
    wanted = {name: t for name, t in tensors(whole).items() if not name.startswith(layers)}
    assert tensors(pair.draft.path) == wanted
    assert all("Range" in get for get in hub.gets(f"MTP-GGUF/resolve/{COMMIT}/{FILE}"))
    model = load("some/fox-GGUF", draft="auto")
    reply = model.chat("Hi", max_tokens=6, temperature=0, speculation=2)
    assert reply.text() == model.chat("Hi", max_tokens=6, temperature=0, speculation="off").text()
    assert model.drafts == [pair.draft.name]
    model.close()
    hub.requests.clear()
    assert localspec.pull("some/fox-GGUF").draft == pair.draft
    assert hub.requests == []
    removal.remove(removal.plan_removal("some/fox-GGUF"))
    assert list(home.rglob("*.gguf*")) == []


def test_taking_a_head_resumes(hub, whole):
    def cancel_halfway(progress):
        if progress.message == f"mtp-{FILE}" and 2 * progress.done > progress.total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        localspec.pull("some/fox-GGUF", cancel_halfway)
    assert library.scan().heads == []
    reports = []

    def drop_once(progress):
        if progress.stage == "download" and progress.message == f"mtp-{FILE}":
            hub.faults.setdefault(FILE, ["drop"])
            reports.append(progress)

    head = localspec.pull("some/fox-GGUF", drop_once).draft
    assert 2 * reports[0].done > reports[0].total
    assert hub.faults[FILE] == []
    assert tensors(head.path).items() <= tensors(whole).items()


def test_a_server_that_ignores_ranges_gives_no_head(hub, whole):
    hub.ignores_ranges, notes = True, []
    assert localspec.pull("some/fox-GGUF", lambda p: notes.append(p.message)).draft is None
    assert any("only the whole" in note for note in notes)


def test_a_sibling_that_does_not_fit_makes_way_for_the_next(hub, tmp_path):
    hub.put("some/fox-GGUF", FILE, random_file(tmp_path / "t.gguf", "qwen35"))
    hub.put("some/fox-MTP-GGUF", FILE, random_file(tmp_path / "w.gguf", "mtp", **sized(width=96)))
    for quant in ("F16", "Q8_0"):
        head = random_file(tmp_path / "h.gguf", "dflash")
        hub.put("some/fox-DFlash-GGUF", f"fox-DFlash-{quant}.gguf", head)
    pair = localspec.pull("some/fox-GGUF")
    assert pair.draft.source.file == "fox-DFlash-Q8_0.gguf"
    assert library.scan().heads == pairing.choose(pair.target, library.scan()) == [pair.draft]


def test_a_model_of_the_catalog_looks_in_siblings_too(hub, tmp_path):
    entry = catalog.find("ornith1.0:9b")[0]
    hub.put(entry.repo, entry.file, random_file(tmp_path / "t.gguf", "qwen35"))
    sibling = entry.repo.replace("-GGUF", "-MTP-GGUF")
    hub.put(sibling, "mtp-ornith-Q8_0.gguf", random_file(tmp_path / "h.gguf", "mtp-file"))
    assert localspec.pull("ornith1.0").draft.repo == sibling


@pytest.mark.parametrize(
    ("repo", "first"),
    [
        ("a/b-GGUF", ["a/b-MTP-GGUF"]),
        ("a/b-gguf", ["a/b-MTP-gguf"]),
        ("a/b", ["a/b-MTP"]),
        ("a/b-MTP-GGUF", ["a/b-DFlash2-GGUF"]),
        ("a/" + "b" * 96, []),
    ],
)
def test_a_siblings_name_has_the_owner_and_the_ending_of_the_repo(repo, first):
    assert head_files.sibling_repos(repo)[:1] == first
