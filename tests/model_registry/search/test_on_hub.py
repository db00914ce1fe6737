"""Searches of the catalog, and of the hub on loopback."""

import pytest

import localspec
from localspec_registry import library
from localspec_registry.progress import ignore
from localspec_registry.search import on_hub, summary
from tests.support.repos import TARGET, pulled

OWL = {
    "downloads": 12345,
    "tags": ["gguf", "base_model:quantized:acme/Owl", "license:mit"],
    "gguf": {"total": 30_500_000_000, "architecture": "qwen3moe", "chat_template": "{{ tools }}"},
}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(on_hub, "WAIT_SECONDS", 60)


def found(*words, report=ignore):
    return on_hub.search(words, 8, library.scan(), report)


@pytest.mark.parametrize(
    ("words", "models"),
    [
        ("QWEN 4b", ["qwen3.5:4b", "qwen3:4b", "qwen3:4b-instruct"]),
        ("gemma3 vision", ["gemma3:4b", "gemma3:12b"]),
        ("deepseek-r1:14b", ["r1-distill-qwen:14b"]),
        ("llama3.2:latest", ["llama3.2:3b"]),
        ("jetbrains code", ["mellum2.1:12b-a2.5b"]),
        ("english embedder", ["all-minilm:22m", "nomic-embed-text:137m"]),
        ("rerank", ["qwen3-reranker:0.6b", "ms-marco-minilm:22m"]),
        ("(", []),
    ],
)
def test_the_catalog_is_searched_by_name_use_and_capability(words, models):
    results = summary.in_catalog(words.split(), library.scan())
    assert [formats[0].name.rpartition("-")[0] for formats in results] == models


def test_a_repo_is_described_without_reading_any_file(hub):
    sizes = {"Owl-Q8_0": 80, "Owl-Q4_K_M-00001-of-00002": 30, "Owl-Q4_K_M-00002-of-00002": 10}
    for name, size in (sizes | {"mmproj-F16": 5, "mtp-Owl-Q4_0": 3}).items():
        hub.put("acme/Owl-30B-A3B-GGUF", f"{name}.gguf", bytes(size))
    hub.facts["acme/Owl-30B-A3B-GGUF"] = OWL
    assert found("owl", "30b") == [
        summary.ModelSummary(
            name="acme/Owl-30B-A3B-GGUF:q4_k_m",
            description="30.5B parameters, qwen3moe, from acme/Owl, 12,345 downloads",
            kind="text",
            capabilities=("tools", "vision"),
            size=40,
            pair_size=43,
            active_share=pytest.approx(0.12),
            drafts=("probably a head in its repo",),
            licence="mit",
            installed=False,
        )
    ]
    assert [path for _, path, _ in hub.requests if not path.startswith("/api/")] == []
    assert (len(found("owl", "vision")), found("owl", "thinking")) == (1, [])
    assert [query["search"] for query in hub.searches] == [["owl 30b"], ["owl"], ["owl"]]
    assert (hub.searches[0]["filter"], hub.searches[0]["sort"]) == (["gguf"], ["downloads"])


def test_a_results_name_pulls_the_file_that_was_described(hub, publish):
    publish("m-Q8_0.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf")
    [result] = found("a/b")
    assert pulled(result.name).source.file == "m-Q4_K_M.gguf"
    assert (result.installed, found("a/b")[0].installed) == (False, True)


@pytest.mark.usefixtures("published")
def test_a_file_of_the_catalog_has_the_catalogs_name():
    assert [model.name for model in found(TARGET.repo)] == [TARGET.name]


def test_only_language_and_embedding_models_are_listed(hub):
    hub.facts = {
        "a/painter": {"pipeline_tag": "text-to-image"},
        "a/head": {"gguf": {"architecture": "dflash"}},
        "a/ranker": {"pipeline_tag": "text-ranking"},
        "a/encoder": {"gguf": {"architecture": "bert"}},
    }
    for repo in hub.facts:
        hub.put(repo, "m-F16.gguf", b"x")
    hub.put("a/empty", "README.md", b"x")
    kinds = {model.name: model.kind for model in found("a/")}
    assert kinds == {"a/ranker:f16": "reranking", "a/encoder:f16": "embedding"}


@pytest.mark.parametrize("odd", ["\x1b[2J$(x)\u202e", None, -1, 1e999, 10**400, [None], {"a": 1}])
def test_odd_metadata_is_left_out(hub, odd):
    hub.put("a/b", "\x1b[2J; $(x).gguf", b"x")
    header = dict.fromkeys(("total", "architecture", "chat_template"), odd)
    for facts in ({"gguf": odd, "tags": odd}, {"gguf": header, "tags": [f"license:{odd}\n", odd]}):
        hub.facts["a/b"] = facts | dict.fromkeys(("downloads", "siblings", "pipeline_tag"), odd)
        [model] = found("a/b")
        assert (model.name, model.description, model.licence) == ("a/b", "", "")


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (503, "answered 503"),
        (429, "rate limit"),
        (403, r"does not allow a search \(403\)"),
        (b"<html>", "no list of models"),
        (b'{"error": 1}', "no list of models"),
        ("stall", "did not answer"),
    ],
)
def test_a_failing_search_is_not_repeated(hub, monkeypatch, fault, told):
    hub.faults["search"] = [fault] * 9
    if fault == "stall":
        monkeypatch.setattr(on_hub, "WAIT_SECONDS", 0.1)
    with pytest.raises(localspec.DownloadError, match=told):
        found("owl")
    assert len(hub.searches) <= 1


def test_a_repo_that_cannot_be_listed_is_named(hub):
    for repo in ("a/closed", "a/open"):
        hub.put(repo, "m-F16.gguf", b"x")
    hub.gated.add("a/closed")
    notes = []
    assert [model.name for model in found("a/", report=notes.append)] == ["a/open:f16"]
    assert [note.message.split()[0] for note in notes] == ["a/closed"]
