"""Downloads resume, retry and are verified, with the real client against a hub on loopback."""

import shutil
import subprocess
import sys

import pytest

import localspec
from localspec.backend import children
from tests.support.processes import wait_until
from tests.support.repos import TARGET, installed

pytestmark = pytest.mark.usefixtures("published")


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
def test_transient_faults_are_retried(hub, big, faults):
    hub.faults[TARGET.file] = list(faults)
    assert localspec.pull("qwen3").target.path.read_bytes() == big.read_bytes()
    assert len(hub.gets(TARGET.file)) == len(faults) + 1


@pytest.mark.parametrize(("fault", "told"), [("corrupt", "SHA-256"), (503, "answered 503")])
def test_lasting_faults_leave_nothing_listed(hub, home, fault, told):
    hub.faults[TARGET.file] = [fault] * 20
    with pytest.raises(localspec.DownloadError, match=told):
        localspec.pull("qwen3")
    assert (installed(), list(home.rglob("*.gguf"))) == ([], [])


def test_too_little_disk_is_refused_before_the_download(hub, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(localspec.DownloadError, match=r"needs \d+ MB.* 1 MB free"):
        localspec.pull("qwen3")
    assert hub.gets(TARGET.file) == []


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
