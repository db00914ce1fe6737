"""Reranking, in each shape that clients send."""

import contextlib
import math
import shutil
from pathlib import Path

import pytest

from localspec.backend.model.quantise import quantise
from localspec.server.names import ModelNames
from localspec.server.pool import ModelPool
from localspec_registry import convert
from localspec_registry.library import index
from localspec_registry.progress import ignore
from tests.support import encoders
from tests.support.serving import HI, serving

QUERY, TEXTS = "The cat, 42", ["The cat is sleeping.", "Crème brûlée", "", "42"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    checkpoint = encoders.write_bert(folder / "bert", classes=1)
    [path] = convert.build(checkpoint, folder / "bert.gguf", "f16", "bert", ignore, quantise)
    return checkpoint, path


@pytest.fixture
def http(bert, files):
    index.add("bert:f16", bert[1], "imported")
    index.add("writer:f32", files["target"], "imported")
    pool = ModelPool(ModelNames(), {"threads": 1}, math.inf)
    with contextlib.closing(pool), serving(pool) as client:
        yield client


def test_documents_come_back_from_the_best_to_the_worst(http, bert):
    ids, logits = zip(*(encoders.reference_logit(bert[0], QUERY, t) for t in TEXTS), strict=True)
    order = sorted(range(len(TEXTS)), key=lambda at: -logits[at])
    scores = [pytest.approx(1 / (1 + math.exp(-logit)), abs=0.002) for logit in logits]
    assert order != sorted(order)

    reply = http.post("/v1/rerank", json={"query": QUERY, "documents": TEXTS}).json()
    assert reply["results"] == [{"index": at, "relevance_score": scores[at]} for at in order]
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("bert:f16", sum(map(len, ids)))

    documents = [{"text": text, "page": at} for at, text in enumerate(TEXTS)]
    body = {"model": "bert:f16", "query": {"text": QUERY}, "documents": documents, "top_n": 2}
    results = http.post("/v2/rerank", json=body | {"return_documents": True}).json()["results"]
    assert [each["document"] for each in results] == [documents[at] for at in order[:2]]

    reply = http.post("/rerank", json={"query": QUERY, "texts": TEXTS, "return_text": True}).json()
    assert reply == [{"index": at, "score": scores[at], "text": TEXTS[at]} for at in order]
    assert http.post("/rerank", json={"query": QUERY, "texts": TEXTS, "top_n": 0}).json()[3:]
    assert http.post("/rerank", json={"query": QUERY, "documents": []}).json()["results"] == []
    assert http.post("/api/show", json={"model": "bert:f16"}).json()["capabilities"] == ["rerank"]


def test_a_long_document_is_cut_only_on_request(http):
    def post(text, path="/v1/rerank", **fields):
        return http.post(path, json={"query": "b", "documents": ["a", text]} | fields).json()

    long, fitting = "a " * 100, post("a " * 60)["results"]
    for refused in post(long), post(long, "/v2/rerank", truncate=False):
        assert refused["error"]["code"] == "context_length_exceeded"
        assert "at index 1" in refused["error"]["message"]
    assert post(long, truncate=True)["results"] == post(long, "/v2/rerank")["results"] == fitting
    assert post(long, max_tokens_per_doc=4000)["results"] == fitting
    assert post(long, max_tokens_per_doc=3)["results"] == post("a a a")["results"] != fitting


def test_what_cannot_be_ranked_is_named(http):
    refusals = {
        "`documents`": {"documents": None},
        "2048 texts": {"documents": ["a"] * 2049},
        "`image`": {"documents": [{"text": "a", "image": "AAAA"}]},
        "`rank_fields`": {"rank_fields": ["title"]},
        "`top_n`": {"top_n": -1},
        "some text": {"query": ""},
        "query leaves no room": {"query": "a " * 100, "truncate": True},
    }
    for told, fields in refusals.items():
        response = http.post("/v1/rerank", json={"query": "a", "documents": ["b"]} | fields)
        assert (response.status_code, told in response.text) == (400, True), response.text
    for path, body in ("/v1/embeddings", {"input": "a"}), ("/api/chat", {"messages": HI}):
        assert "is a reranker" in http.post(path, json=body | {"model": "bert:f16"}).text


def test_a_request_without_one_reranker_loads_no_model(http, bert, tmp_path, letters):
    def refusal(server=http, **fields):
        response = server.post("/v1/rerank", json={"query": "a", "documents": ["b"]} | fields)
        return response.json()["error"]["message"]

    assert refusal(model="writer:f32").endswith("not a reranker. Set `model` to bert:f16.")
    index.add("copy:f16", Path(shutil.copy(bert[1], tmp_path)), "imported")
    assert refusal().endswith("Set `model` to bert:f16 or copy:f16.")
    assert http.get("/api/ps").json()["models"] == []
    assert "`localspec serve` with a reranker" in refusal(letters)


def test_a_server_without_a_reranker_says_how_to_get_one(serve):
    http = serve(ModelPool(ModelNames(), {}, math.inf))
    assert "localspec pull" in http.post("/rerank", json={"query": "a", "documents": []}).text
