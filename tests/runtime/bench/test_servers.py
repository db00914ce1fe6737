import contextlib
import json
import os

import httpx2
import pytest

import localspec
from localspec.bench import servers
from localspec.server.pool import ModelPool
from tests.support import heads
from tests.support.serving import serving


@pytest.fixture
def draft_flags(monkeypatch):
    """Returns what llama-server is told about drafting, for a model and the user's flags."""
    monkeypatch.setattr(servers, "serving", lambda command: contextlib.nullcontext((command, 0)))

    def run(model, flags=""):
        with servers.llama_server("llama-server", model, {}, flags.split()) as server:
            words = list(map(str, server.client))
        return " ".join(words[words.index("--cache-ram") + 2 :])

    return run


@pytest.mark.parametrize(
    ("kind", "name"),
    [("mtp", "mtp"), ("assistant", "mtp"), ("dspark", "dspark"), ("eagle3-d2t", "eagle3")],
)
def test_llama_server_gets_our_head_with_its_spec_type(load, tmp_path, draft_flags, kind, name):
    target, head = heads.random_pair(tmp_path, kind)
    model, file = load(target, head or "auto"), f" -md {head}" if head else ""
    assert draft_flags(model, "-fa on") == f"--spec-type draft-{name}{file} -fa on"
    both = f"--spec-type ngram-mod,draft-{name}"
    assert draft_flags(model, both) == f"{file} {both}".strip()
    assert draft_flags(model, "--spec-type none") == "--spec-type none"


def test_llama_server_gets_the_draft_model_where_there_is_no_head(load, files, draft_flags):
    model = load(files["target"], files["good"])
    assert draft_flags(model) == f"--spec-type draft-simple -md {files['good']}"
    assert draft_flags(model, "-md other.gguf") == "--spec-type draft-simple -md other.gguf"
    assert draft_flags(load(files["target"])) == ""


def test_our_server_reports_its_reply_and_its_draft_tokens(load, files):
    model = load(files["target"], files["good"])
    expected = model.chat("Hi", temperature=0, max_tokens=20, speculation="off").text()
    with serving(ModelPool.of(model)) as client:
        server = servers.ServerContender("ours", client, os.getpid(), {"temperature": 0})
        timing = server.run("Hi", 20)
    assert server.replies == {"Hi": expected}
    assert timing.tokens == timing.steps + timing.accepted == 20
    assert 0 < timing.accepted < timing.drafted


def streaming(*chunks):
    """Returns a contender whose server sends these chunks, and a list of what it is asked."""
    requests = []

    def answer(request):
        requests.append((request.url.path, json.loads(request.content)["prompt"]))
        lines = [*map(json.dumps, chunks), "[DONE]"]
        return httpx2.Response(200, text="".join(f"data: {line}\n\n" for line in lines))

    client = httpx2.Client(base_url="http://127.0.0.1", transport=httpx2.MockTransport(answer))
    return servers.ServerContender("peer", client, os.getpid(), {}, lambda *_: [7, 8]), requests


def test_llama_server_gets_token_ids_and_reports_its_draft_tokens():
    last = {"usage": {"completion_tokens": 9}, "timings": {"draft_n": 6, "draft_n_accepted": 4}}
    server, requests = streaming({"choices": [{"text": "a"}]}, last)
    timing = server.run("Hi", 9)
    assert requests == [("/v1/completions", [7, 8])]
    assert (timing.tokens, timing.steps, timing.drafted, timing.accepted) == (9, 5, 6, 4)


def test_an_empty_reply_has_no_decoding_speed():
    server, _ = streaming({"choices": [{"text": ""}], "usage": {"completion_tokens": 1}})
    assert server.run("Hi", 9).tokens_per_second == 0


def test_a_stream_that_breaks_off_is_an_error():
    server, _ = streaming({"choices": [{"text": "a"}]}, {"error": "no memory"})
    with pytest.raises(localspec.LoadError, match="peer failed"):
        server.run("Hi", 9)
