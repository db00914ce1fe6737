"""`pull` installs a target and its draft, with the real client against a hub on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import localspec
from localspec_registry import library
from localspec_registry.library import catalog, index
from tests.support import tiny
from tests.support.processes import localspec_command
from tests.support.repos import DRAFT, TARGET, installed

pytestmark = pytest.mark.usefixtures("published")


def test_a_pair_is_pulled_from_main_if_its_commit_is_gone_and_then_needs_no_network(hub, big):
    reports = []
    pair = localspec.pull("Qwen3", reports.append)
    assert (pair.target.name, pair.draft.name) == (TARGET.name, DRAFT.name)
    assert pair.target.path.read_bytes() == big.read_bytes()
    assert localspec.Progress("download", TARGET.file, *[big.stat().st_size] * 2) in reports
    hub.requests.clear()
    with localspec.load("qwen3", threads=1) as model:
        assert model.drafts == [DRAFT.name]
    localspec.pull("qwen3")
    for command in (["list"], ["run", "qwen3", "Hi", "--max-tokens", 2], ["pair", "qwen3"]):
        assert localspec_command(*command).returncode == 0
    assert hub.requests == []


@pytest.mark.parametrize("commit_is_gone", [True, False])
@pytest.mark.parametrize("name", ["qwen3:8b", "smollm2:360m-q8_0"])
def test_a_replaced_catalog_file_is_taken_only_by_its_link(hub, files, home, name, commit_is_gone):
    entry, new = catalog.find(name)[0], files["fair"].read_bytes()
    hub.put(entry.repo, entry.file, files["target"])
    hub.repos[entry.repo][entry.file] = new
    hub.revisions |= set() if commit_is_gone else {entry.revision}
    with pytest.raises(localspec.DownloadError, match="replaced it") as raised:
        localspec.pull(name)
    assert {(method, entry.repo in path) for method, path, _ in hub.requests} == {("HEAD", True)}
    assert (installed(), list(home.rglob("*.gguf*"))) == ([], [])
    localspec.pull(str(raised.value).rpartition("localspec pull ")[2], draft=False)
    assert library.resolve(name).path.read_bytes() == new


def test_a_replaced_draft_is_not_taken_either(hub, files):
    hub.repos[DRAFT.repo][DRAFT.file] = files["fair"].read_bytes()
    with pytest.raises(localspec.DownloadError, match=f"installed and usable.*main/{DRAFT.file}"):
        localspec.pull("qwen3")
    assert installed() == [TARGET.name]


def test_the_catalogs_hash_holds_where_the_hub_gives_none(hub, big, monkeypatch):
    data, hub.etag = big.read_bytes(), lambda data: "opaque"
    monkeypatch.setitem(vars(TARGET), "size", len(data))
    for other, told in [(data + b"x", "replaced it"), (data[:-1] + b"x", "SHA-256")]:
        hub.repos[TARGET.repo][TARGET.file] = other
        with pytest.raises(localspec.DownloadError, match=told):
            localspec.pull("qwen3", draft=False)
    hub.repos[TARGET.repo][TARGET.file] = data
    assert localspec.pull("qwen3", draft=False).target.name == TARGET.name


def test_pulling_again_keeps_a_draft_that_the_catalog_no_longer_prefers(hub, files):
    localspec.pull("qwen3", draft=False)
    index.add("qwen3:0.6b-q8_0", files["fair"], "imported")
    index.change(TARGET.name, draft="qwen3:0.6b-q8_0")
    assert localspec.pull("qwen3").draft.name == "qwen3:0.6b-q8_0"
    assert not hub.gets(DRAFT.file)


@pytest.mark.parametrize("repo_exists", [True, False])
def test_an_entry_that_the_hub_lacks_says_what_to_do(hub, big, repo_exists):
    entry = catalog.find("qwen3.8")[0]
    if repo_exists:
        hub.put(entry.repo, "renamed-Q4_K_M.gguf", big)
    with pytest.raises(localspec.DownloadError, match=r"not been checked.*search=Qwen3") as raised:
        localspec.pull("qwen3.8")
    assert entry.file in str(raised.value)
    assert "Check the name" not in str(raised.value)
    if repo_exists:
        advised = str(raised.value).split("`")[1].removeprefix("localspec pull ")
        assert localspec.pull(advised, draft=False).target.path.name == "renamed-Q4_K_M.gguf"


def test_a_gated_entry_is_not_called_missing(hub):
    hub.gated.add(TARGET.repo)
    with pytest.raises(localspec.DownloadError, match="is gated"):
        localspec.pull("qwen3")


def test_a_file_that_was_pulled_before_the_catalog_had_it_gets_both_names(hub, big, monkeypatch):
    entry = catalog.find("qwen3.8")[0]
    hub.put(entry.repo, entry.file, big)
    with monkeypatch.context() as patch:
        patch.setattr(catalog, "published_as", lambda repo, file: None)
        old = localspec.pull(entry.repo, draft=False).target
    assert old.name == f"{entry.repo.lower()}:q4_k_m"
    hub.requests.clear()
    assert localspec.pull("qwen3.8", draft=False).target == old
    assert library.resolve("qwen3.8") == library.resolve(old.name) == old
    assert hub.requests == []


def test_a_failed_draft_leaves_the_target_usable(hub, load):
    del hub.repos[DRAFT.repo]
    with pytest.raises(localspec.DownloadError, match="installed and usable"):
        localspec.pull("qwen3")
    assert load("qwen3").chat("Hi", max_tokens=2).text()


def test_a_second_pull_waits_for_the_first(hub):
    hub.faults[TARGET.file] = ["stall"]
    waiting = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(localspec.pull, "qwen3")
        hub.stalled.wait()
        second = pool.submit(
            localspec.pull, "qwen3", lambda p: "Waiting" in p.message and waiting.set()
        )
        assert waiting.wait(60)
        hub.released.set()
        assert first.result() == second.result()
    assert len(hub.gets(TARGET.file)) == 2


def test_an_outside_model_finds_its_draft_by_header(hub, big, tmp_path):
    stranger = catalog.find("gemma4:e2b-q4_0")[0]
    unlike = tiny.vocabulary()[::-1]
    hub.put(
        stranger.repo,
        stranger.file,
        tiny.random_model(tmp_path / "s.gguf", width=512, tokens=unlike),
    )
    del hub.repos[DRAFT.repo]
    match = catalog.find("gemma3:270m-q4_0")[0]
    hub.put(match.repo, match.file, tiny.random_model(tmp_path / "m.gguf"))
    for name in ("mmproj-Q4_K_M.gguf", "tuned-Q8_0.gguf", "tuned-Q4_K_M.gguf"):
        hub.put("some/tuned", name, big)
    pair = localspec.pull("https://huggingface.co/some/tuned")
    assert (pair.target.path.name, pair.draft.name) == ("tuned-Q4_K_M.gguf", match.name)
    assert 0 < hub.sent[stranger.file] < len(hub.repos[stranger.repo][stranger.file]) / 10
    hub.requests.clear()
    assert localspec.pull("some/tuned:Q8_0").draft.name == match.name
    assert all("some/tuned" in path for _, path, _ in hub.requests)
    with pytest.raises(localspec.ModelNotFoundError, match="Choose from: q8_0, q4_k_m"):
        localspec.pull("some/tuned:q2_k")


def test_a_split_model_is_pulled_whole(hub, load, tmp_path):
    tiny.random_model(tmp_path / "m-Q8_0.gguf", split_max_tensors=8)
    for part in tmp_path.glob("*.gguf"):
        hub.put("some/split", f"Q8_0/{part.name}", part)
    localspec.pull("some/split:q8_0", draft=False)
    assert load("some/split").chat("Hi", max_tokens=2).text()
