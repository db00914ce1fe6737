"""Requests to the hub: listings, limits, refusals, settings and the user's token."""

import contextlib
import os
import time

import huggingface_hub
import pytest

import localspec
from tests.support.hub import Hub
from tests.support.processes import localspec_command, wait_until
from tests.support.repos import TARGET, holds, pulled


@pytest.mark.usefixtures("published")
def test_a_gated_repo_says_how_to_get_access(hub):
    hub.gated.add(TARGET.repo)
    with pytest.raises(localspec.DownloadError, match=f"huggingface.co/{TARGET.repo}.*HF_TOKEN"):
        localspec.pull("qwen3")


@pytest.mark.usefixtures("published")
def test_offline_mode_makes_no_request(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(localspec.DownloadError, match="HF_HUB_OFFLINE"):
        localspec.pull("qwen3")
    assert hub.requests == []


@pytest.mark.usefixtures("published")
def test_the_token_never_follows_a_redirect(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with contextlib.closing(Hub()) as storage:
        storage.repos, hub.redirect_to = hub.repos, storage.url.replace("127.0.0.1", "localhost")
        localspec.pull("qwen3")
    assert {headers["Authorization"] for *_, headers in hub.requests} == {"Bearer hf_secret"}
    assert {headers["Authorization"] for *_, headers in storage.requests} == {None}


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"resolvers";r=0;t=30'}, 30),
        ({"RateLimit": '"api";r=0;t=300'}, 300),
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "nan", "RateLimit": "soon"}, 0),
    ],
)
def test_a_rate_limit_is_waited_out(hub, publish, monkeypatch, headers, seconds):
    publish("tiny-Q8_0.gguf")
    hub.faults["tiny-Q8_0.gguf"], hub.refusal_headers = [429], headers
    slept, notes = [], []
    monkeypatch.setattr(time, "sleep", slept.append)
    localspec.pull("a/b", lambda progress: notes.append(progress.message), draft=False)
    assert (sum(slept), max(slept) <= 1) == (seconds, True)
    assert f"rate limit is reached; trying again in {seconds} s" in notes[0]


def test_a_listing_is_read_to_its_last_page_from_the_one_host(hub, publish):
    hub.page_size = 2
    publish("a-F16.gguf", "b-Q8_0.gguf", "c-Q2_K.gguf", "d-Q6_K.gguf", "e-Q4_K_M.gguf")
    assert holds(pulled("a/b"), hub, "e-Q4_K_M.gguf")
    assert {f"http://{headers['Host']}" for *_, headers in hub.requests} == {hub.url}


@pytest.mark.parametrize(
    ("fault", "told", "requests"),
    [
        (429, "rate limit", 4),
        (503, "answered 503", 4),
        ("stall", "connection failed", 4),
        (b"<html>", "no list of files", 1),
        (b'{"error": 1}', "no list of files", 1),
        (b'[{"type": "file", "path": "m.gguf", "size": 1e999}]', "no list of files", 1),
    ],
)
def test_a_failing_listing_is_given_up(hub, publish, monkeypatch, fault, told, requests):
    publish("tiny-Q8_0.gguf")
    hub.faults["tree"] = [fault] * 50
    if fault == "stall":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    with pytest.raises(localspec.DownloadError, match=told):
        pulled("a/b")
    assert wait_until(lambda: len(hub.requests) >= requests)
    assert len(hub.requests) == requests


@pytest.mark.parametrize("name", ["a/b", "smollm2:360m-q8_0"])
@pytest.mark.parametrize(
    ("status", "said", "told"),
    [
        (402, "You used 9 of 9 TB.", "allowance.*9 of 9 TB"),
        (401, "Invalid credentials in Authorization header", "your token.*credentials.*HF_TOKEN"),
    ],
)
def test_a_refusal_of_the_account_ends_the_pull(hub, monkeypatch, name, status, said, told):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.refusal = status, {"X-Error-Message": said}
    with pytest.raises(localspec.DownloadError, match=told) as raised:
        pulled(name)
    assert len(hub.requests) == 1
    assert "Check the name" not in str(raised.value)


def test_the_hubs_reason_for_a_403_is_quoted(hub):
    hub.refusal = 403, {"X-Error-Message": "Access to this resource is disabled."}
    with pytest.raises(localspec.DownloadError, match=r"403: Access to .* is disabled\)\.$"):
        pulled("a/b")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ALL_PROXY", "socks://me:secret@{host}"),
        ("https_proxy", "ftp://{host}"),
        ("HTTP_PROXY", "http://{host}x"),
        ("SSL_CERT_FILE", "missing.pem"),
        ("HF_TOKEN", "hf_secret…"),
    ],
)
def test_a_setting_that_the_client_cannot_use_is_named(hub, publish, monkeypatch, variable, value):
    publish("tiny-Q8_0.gguf")
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(variable, value.format(host=hub.url.removeprefix("http://")))
    huggingface_hub.close_session()
    try:
        with pytest.raises(localspec.DownloadError, match=f"(?i){variable}") as raised:
            pulled("a/b")
    finally:
        huggingface_hub.close_session()
    assert "secret" not in str(raised.value)


@pytest.mark.slow
def test_a_pull_asks_for_nothing_but_its_repo(hub, publish):
    publish("tiny-Q8_0.gguf")
    assert localspec_command("pull", "a/b", "--no-draft").returncode == 0
    assert [path for _, path, _ in hub.requests if "/a/b/" not in path] == []
