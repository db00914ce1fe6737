"""The real huggingface_hub client against a hub on loopback."""

import contextlib
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import localspec
from localspec.backend import children
from localspec_registry import library
from localspec_registry.install import removal
from localspec_registry.library import catalog, index
from tests.support import tiny
from tests.support.hub import Hub
from tests.support.processes import localspec_command, wait_until

TARGET, DRAFT = catalog.find("qwen3:8b")[0], catalog.find("qwen3:0.6b-q4_0")[0]


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    return tiny.random_model(tmp_path_factory.mktemp("big") / "big.gguf", width=256, layers=4)


@pytest.fixture(autouse=True)
def published(hub, big, files):
    hub.put(TARGET.repo, TARGET.file, big)
    hub.put(DRAFT.repo, DRAFT.file, files["good"])


def installed():
    return [model.name for model in library.scan().models]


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


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_killed_download_resumes_or_restarts(hub, big, home, ignores_ranges):
    hub.faults[TARGET.file], hub.ignores_ranges = ["stall"], ignores_ranges
    size = big.stat().st_size
    program = (
        "import localspec; from localspec_registry.library import catalog;"
        f"vars(catalog.find('qwen3')[0])['sha256'] = {TARGET.sha256!r}; localspec.pull('qwen3')"
    )
    with subprocess.Popen([sys.executable, "-c", program], **children.options()) as pulling:
        try:
            wait_until(lambda: any(p.stat().st_size > size / 2 for p in home.rglob("*.part")))
        finally:
            pulling.kill()
    assert installed() == []
    assert localspec.pull("qwen3").target.path.read_bytes() == big.read_bytes()
    assert int(hub.gets(TARGET.file)[-1]["Range"][6:-1]) > size / 2
    assert (hub.sent[TARGET.file] > 1.5 * size) == ignores_ranges
    assert not list(home.rglob("*.part"))


@pytest.mark.parametrize("faults", [[429, 503], ["corrupt"], ["drop"] * 8])
def test_passing_faults_are_retried(hub, big, faults):
    hub.faults[TARGET.file] = list(faults)
    assert localspec.pull("qwen3").target.path.read_bytes() == big.read_bytes()
    assert len(hub.gets(TARGET.file)) == len(faults) + 1


@pytest.mark.parametrize(("fault", "told"), [("corrupt", "SHA-256"), (503, "answered 503")])
def test_lasting_faults_leave_nothing_listed(hub, home, fault, told):
    hub.faults[TARGET.file] = [fault] * 20
    with pytest.raises(localspec.DownloadError, match=told):
        localspec.pull("qwen3")
    assert (installed(), list(home.rglob("*.gguf"))) == ([], [])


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


def test_too_little_disk_is_refused_before_the_download(hub, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(localspec.DownloadError, match=r"needs \d+ MB.* 1 MB free"):
        localspec.pull("qwen3")
    assert hub.gets(TARGET.file) == []


def test_a_gated_repo_says_how_to_get_access(hub):
    hub.gated.add(TARGET.repo)
    with pytest.raises(localspec.DownloadError, match=f"huggingface.co/{TARGET.repo}.*HF_TOKEN"):
        localspec.pull("qwen3")


def test_offline_mode_makes_no_request(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(localspec.DownloadError, match="HF_HUB_OFFLINE"):
        localspec.pull("qwen3")
    assert hub.requests == []


def test_the_token_never_follows_a_redirect(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with contextlib.closing(Hub()) as storage:
        storage.repos, hub.redirect_to = hub.repos, storage.url.replace("127.0.0.1", "localhost")
        localspec.pull("qwen3")
    assert {headers["Authorization"] for *_, headers in hub.requests} == {"Bearer hf_secret"}
    assert {headers["Authorization"] for *_, headers in storage.requests} == {None}


def test_a_file_name_cannot_escape(hub, files, home):
    hub.put("some/repo", "..\\..\\..\\evil-Q4_0.gguf", files["target"])
    path = localspec.pull("some/repo", draft=False).target.path
    assert path.resolve().parent.parent == (home / "models").resolve()
    assert "\\" not in path.name


def test_a_repo_file_that_is_no_model_is_not_kept(hub, home):
    hub.put("some/repo", "m-Q4_0.gguf", b"<html>")
    with pytest.raises(localspec.LocalspecError, match="HTML"):
        localspec.pull("some/repo")
    assert list(home.rglob("*.gguf")) == []


def test_an_outside_model_finds_its_draft_by_header(hub, big, tmp_path):
    stranger = catalog.find("gemma3:270m-q4_0")[0]
    unlike = tiny.vocabulary()[::-1]
    hub.put(
        stranger.repo,
        stranger.file,
        tiny.random_model(tmp_path / "s.gguf", width=512, tokens=unlike),
    )
    del hub.repos[DRAFT.repo]
    match = catalog.find("gemma4:e2b-q4_0")[0]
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


def test_rm_keeps_a_draft_that_another_model_needs(hub, big, home):
    other = catalog.find("qwen3:14b")[0]
    hub.put(other.repo, other.file, big)
    localspec.pull("qwen3:8b")
    localspec.pull("qwen3:14b")
    assert localspec_command("rm", "qwen3:8b", stdin=b"n\n").returncode == 1
    assert len(installed()) == 3
    assert f"stays, for {other.name}" in localspec_command("rm", "qwen3:8b", stdin=b"y\n").stderr
    assert installed() == [DRAFT.name, other.name]
    removal.remove(removal.plan_removal("qwen3:14b"))
    assert (installed(), list(home.rglob("*.gguf"))) == ([], [])
