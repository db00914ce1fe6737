"""`search`, and `show` before a download."""

import json
import tempfile

import pytest
from typer.testing import CliRunner

import localspec
from localspec.loading.capacity import Capacity
from localspec_registry import library
from localspec_registry.search import on_hub
from localspec_registry.storage import Cache
from localspec_tui.cli.commands import make_app
from tests.support import tiny
from tests.support.repos import DRAFT, TARGET, projector

pytestmark = pytest.mark.usefixtures("laptop")


@pytest.fixture
def laptop(monkeypatch):
    """It has room for 14 GB, and no GPU. Its terminal has 80 columns."""
    monkeypatch.setattr(Capacity, "here", lambda: Capacity(0, 14e9))
    monkeypatch.setattr(on_hub, "WAIT_SECONDS", 60)
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return tiny.random_model(tmp_path_factory.mktemp("large") / "m.gguf", width=256, layers=4)


def command(*words):
    return CliRunner().invoke(make_app(words), words, catch_exceptions=False)


def test_the_catalog_answers_when_the_hub_does_not(hub):
    hub.faults["search"] = [503]
    done = command("search", "qwen3.5", "9b")
    assert (done.exit_code, done.stderr.split(".")[0]) == (0, "Only the catalog was searched")
    assert done.stdout.splitlines()[2:5] == [
        "qwen3.5:9b-q4_k_m  (tools, vision, thinking)",
        "  Alibaba's general model in sizes for laptops, in many languages",
        "  5.9 GB · fits in memory · about 7 tok/s · draft: built-in",
    ]


def test_a_model_is_shown_in_a_format_that_fits_and_no_hub_asks_nobody(hub):
    rows = json.loads(command("search", "27b", "--no-hub", "--json").stdout)
    assert [(row["name"], row["fit"], row["tokens_per_second"]) for row in rows] == [
        ("qwen3.8:27b-q2_k_xl", "CPU", 4.0),
        ("qwen3.6:27b-q4_k_m", "no", None),
    ]
    assert max(map(len, command("search", "a", "--no-hub").stdout.splitlines())) <= 80
    assert "No model was found. Did you mean gemma4?" in command("search", "gemmma4").stderr
    assert [query["search"] for query in hub.searches] == [["gemmma4"]]


def test_the_hubs_repos_follow_and_none_repeats_the_catalog(hub):
    hub.put(TARGET.repo, TARGET.file, b"x")
    hub.put("acme/Qwen3-8B-Poet", "Qwen3-8B-Poet-Q4_0.gguf", b"x")
    rows = json.loads(command("search", "qwen3", "8b", "--json").stdout)
    assert [(row["source"], row["name"], row["drafts"]) for row in rows] == [
        ("catalog", TARGET.name, ["qwen3:8b-dspark"]),
        ("hub", "acme/Qwen3-8B-Poet:q4_0", ["probably qwen3:8b-dspark"]),
    ]


def test_the_plan_before_a_download_is_the_plan_after_it(hub, large, tmp_path, monkeypatch):
    hub.put("a/b", "m-F32.gguf", large)
    hub.put("a/b", "m-Q2_K.gguf", b"x")
    hub.put("a/b", "mmproj-F16.gguf", projector(tmp_path / "p.gguf", 256))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    words = "show", "a/b:f32", "--context", "512", "--gpu-layers", "0", "--json"
    before = json.loads(command(*words).stdout)
    assert hub.sent["m-F32.gguf"] < large.stat().st_size / 2
    assert (library.scan().everything, list(scratch.glob("localspec-*/*/*.gguf"))) == ([], [])
    assert [each["name"] for each in before["download"]["formats"]] == ["a/b:q2_k"]
    assert before["projector"] == "mmproj-F16.gguf"
    assert before["download"]["capabilities"] == ["vision"]
    localspec.pull("a/b:f32", draft=False)
    after = json.loads(command(*words).stdout)
    for key in ("models", "projector_bytes", "tokens_per_second"):
        assert before[key] == after[key]
    assert "download" not in after
    assert not any("scratch" in path for path in Cache("headers", 1).read())


def test_a_model_of_the_catalog_is_planned_with_its_draft(hub, large, files):
    hub.put("Qwen/Qwen3-4B-GGUF", "Qwen3-4B-Q4_K_M.gguf", large)
    hub.put(DRAFT.repo, DRAFT.file, files["good"])
    text = command("show", "qwen3:4b", "--gpu-layers", "0").stdout
    assert f"draft   {DRAFT.name}" in text
    assert text.endswith("Get it with: localspec pull qwen3:4b\n")


def test_a_model_of_the_catalog_is_described_without_the_hub(hub):
    hub.refusal = 503, {}
    text = " ".join(command("show", "qwen3.8").stdout.split())
    assert "16.5 GB · too large for this machine" in text
    assert "There is no plan" in text
    assert "qwen3.8:27b-q2_k_xl 9.8 GB CPU 4" in text
    assert len(hub.requests) == 1


def test_a_model_that_llama_cpp_cannot_run_is_told_before_the_download(hub, tmp_path):
    tensors = {"x": tiny.np.zeros(4, "f4")}
    path = tiny.write(tmp_path / "m.gguf", "\x1b[2Jnew", {}, tensors, tiny.vocabulary())
    hub.put("a/b", "m-Q4_0.gguf", path)
    text = " ".join(command("show", "a/b").stdout.split())
    assert "It would not load" in text
    assert ("␛[2Jnew" in text, "\x1b" in text) == (True, False)


@pytest.mark.parametrize(
    ("name", "told"),
    [("ollama/owl", "Ollama has no model"), ("qwen3:8b-dflash", "draft head"), ("owl", "no model")],
)
def test_what_cannot_be_planned_asks_nobody(hub, name, told):
    with pytest.raises(localspec.ModelNotFoundError, match=told):
        command("show", name)
    assert hub.requests == []


def test_the_estimate_follows_where_the_weights_are():
    speeds = [Capacity(gpu, 64e9).speed(10e9, 1.0) for gpu in (0, 6.5e9, 12e9, 24e9)]
    assert speeds == pytest.approx([4.0, 6.8, 24.2, 24.2], abs=0.05)
    assert Capacity(0, 64e9).speed(10e9, 0.1) == pytest.approx(38.1, abs=0.05)
