"""Who is served, and how many at once, on every route."""

import contextlib
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx2
import pytest

import localspec
from localspec.api.model import Model
from localspec.server.app import ROUTES, listen, make_server
from localspec.server.security import origin_of
from tests.support import tiny
from tests.support.processes import wait_until
from tests.support.serving import HI, Gate, in_hand

EVERY = [route.replace("{name:path}", "x").split() for route in ROUTES]
CHAT = "/v1/chat/completions"


def assert_refused(response, status):
    """In the shape of the route's protocol."""
    path, body = response.url.path, response.json()
    assert response.status_code == status, (path, body)
    if path.startswith("/api/"):
        assert isinstance(body["error"], str)
    elif path.startswith("/v1/messages"):
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    elif path.startswith(("/v1/", "/chat/")):
        assert set(body["error"]) == {"message", "type", "param", "code"}
    else:
        assert body["error"]["message"]


@contextlib.contextmanager
def leaving(http, body):
    with contextlib.closing(HTTPConnection(http.base_url.host, http.base_url.port)) as leaver:
        leaver.request("POST", CHAT, json.dumps(body))
        yield


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "pages.example"},
        {"Origin": "http://pages.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_a_web_page_cannot_drive_it(letters, headers):
    for method, path in EVERY:
        assert_refused(letters.request(method, path, headers=headers), 403)


def test_every_route_but_health_needs_the_key(load, serve, files):
    http = serve(load(files["target"]), key="secret")
    for method, path in EVERY[1:]:
        for wrong in {}, {"x-api-key": "secre"}, {"Authorization": "Basic secret"}:
            assert_refused(http.request(method, path, headers=wrong), 401)
    for right in {"x-api-key": "secret"}, {"Authorization": "bearer secret", "x-api-key": "no"}:
        assert http.get("/api/tags", headers=right).status_code == 200
    assert in_hand(http) == 0
    with pytest.raises(localspec.OptionError, match="needs a key"):
        listen("0.0.0.0", 0, None)


def test_an_allowed_origin_and_no_other(load, serve, files):
    origins = [origin_of(each) for each in ("HTTP://localhost:5173/", "app://obsidian.md")]
    http = serve(load(files["target"]), key="secret", origins=origins)
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
    key, body = {"x-api-key": "secret"}, {"messages": HI, "max_tokens": 1}
    for origin in "http://localhost:5173", "app://obsidian.md":
        page = {"Origin": origin}
        preflight = http.options(CHAT, headers=page | asking)
        post, keyless = (http.post(CHAT, json=body, headers=page | k) for k in (key, {}))
        for response, status in (preflight, 200), (post, 200), (keyless, 401):
            assert response.status_code == status
            assert response.headers["access-control-allow-origin"] == origin
        assert preflight.headers["access-control-allow-headers"] == "x-a"
        assert "x-localspec-dropped-messages" in post.headers["access-control-expose-headers"]
    for origin in "http://localhost:5174", "https://localhost:5173", "http://localhost:51730":
        for method in "OPTIONS", "POST":
            response = http.request(method, CHAT, headers={"Origin": origin} | key | asking)
            assert_refused(response, 403)
            assert "access-control-allow-origin" not in response.headers


def test_an_origin_is_one_scheme_and_host():
    assert origin_of("https://pages.example:443") == "https://pages.example"
    for text in "*", "null", "localhost:5173", "http://*.example", "http://a.example/page":
        with pytest.raises(localspec.OptionError, match="not one origin"):
            origin_of(text)


@pytest.mark.parametrize(
    ("path", "limit"),
    [
        (CHAT, {"max_tokens": 1}),
        ("/v1/responses", {"max_output_tokens": 1}),
        ("/v1/messages", {"max_tokens": 1}),
        ("/api/chat", {"options": {"num_predict": 1}, "stream": False}),
        ("/completion", {"n_predict": 1}),
    ],
)
def test_a_client_finds_only_prompts_of_its_own_salt(load, serve, files, caplog, path, limit):
    caplog.set_level("INFO", "localspec.server")
    model, secret = load(files["target"]), "My code is zanzibar. " * 5
    http, messages = serve(model), [{"role": "user", "content": secret}]
    model.chat(messages, max_tokens=1).text()
    model.complete(secret, max_tokens=1).text()
    prompt = {"/v1/responses": {"input": messages}, "/completion": {"prompt": secret}}
    for salt in None, "a", "b", "a", "":
        body = prompt.get(path, {"messages": messages}) | limit | {"cache_salt": salt}
        assert http.post(path, json=body).is_success
    cached = [int(count) for count in re.findall(r" cached=(\d+)", caplog.text)]
    assert cached[:3] == [0, 0, 0]
    assert min(cached[3:]) > 100


def test_a_body_may_be_too_large_for_any_route(letters):
    for method, path in EVERY:
        if method == "POST":
            assert_refused(letters.post(path, content=b" " * 4_000_001), 413)


def test_a_full_queue_answers_429(load, serve, files):
    gate = Gate()
    http = serve(load(files["target"], drafters=[gate], parallel=2), queue=1)
    with ThreadPoolExecutor(3) as pool:
        body = {"messages": HI, "max_tokens": 3}
        queued = [pool.submit(http.post, CHAT, json=body) for _ in range(3)]
        wait_until(lambda: in_hand(http) == 3)
        for method, path in EVERY:
            if method == "POST" or path == "/props":
                assert_refused(http.request(method, path, json=body), 429)
        assert http.get("/api/ps").status_code == 200
        gate.permits.release(100)
        assert [future.result().status_code for future in queued] == [200] * 3


def test_a_place_is_free_before_its_client_can_ask_again(load, serve, files):
    http = serve(load(files["target"], parallel=1), queue=0)
    for turn in range(20):
        body = {"messages": HI, "max_tokens": 1, "stream": bool(turn % 2)}
        assert http.post(CHAT, json=body).status_code == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_reply(load, serve, files, stream):
    gate = Gate()
    http = serve(load(files["target"], drafters=[gate]))
    with leaving(http, {"messages": HI, "stream": stream}):
        wait_until(lambda: gate.steps)
    wait_until(lambda: in_hand(http) == 0)
    gate.permits.release(1000)
    assert http.post(CHAT, json={"messages": HI, "max_tokens": 1}).status_code == 200
    assert gate.steps == 1


def test_clients_that_leave_keep_a_place_while_their_work_runs(load, serve, files, monkeypatch):
    http = serve(load(files["target"], parallel=3), queue=0)
    begun, go, chat = [], threading.Event(), Model.chat

    def slow(*given, **options):
        begun.append(1)
        assert go.wait(60)
        return chat(*given, **options)

    monkeypatch.setattr(Model, "chat", slow)
    with contextlib.ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(leaving(http, {"messages": HI}))
        wait_until(lambda: begun and in_hand(http) == 3)
    wait_until(lambda: in_hand(http) == 1)
    assert [in_hand(http) for _ in range(5)] == [1] * 5
    go.set()
    wait_until(lambda: in_hand(http) == 0)
    assert begun == [1]


def connected(http):
    client = socket.socket()
    client.settimeout(60)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect((http.base_url.host, http.base_url.port))
    return client


def head(size):
    return f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n".encode()


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (head(9)[:30], b""),
        (head(9), b"408"),
        (head(3 << 20) + b" " * (2 << 20), b"408"),
    ],
    ids=["nothing", "half a head", "no body", "half a body"],
)
def test_a_client_that_falls_silent_is_dropped(load, serve, files, monkeypatch, sent, answer):
    monkeypatch.setattr("localspec.server.bodies.TIMEOUT_SECONDS", 1)
    http = serve(load(files["target"], parallel=1), queue=0)
    with connected(http) as client, client.makefile("rb") as received:
        client.sendall(sent)
        assert received.read()[9:12] == answer
    monkeypatch.setattr("localspec.server.bodies.TIMEOUT_SECONDS", 60)
    assert http.post(CHAT, json={"messages": HI, "max_tokens": 1}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_is_dropped(load, tmp_path, monkeypatch, stream):
    monkeypatch.setattr("localspec.server.bodies.TIMEOUT_SECONDS", 1)
    model = load(tiny.scripted_model(tmp_path / "long.gguf", ["a" * 200, "b" * 200], loop=True))
    server = make_server(model, "127.0.0.1", None, 0)
    body = json.dumps({"messages": HI, "stream": stream, "top_logprobs": 2}).encode()
    with listen("127.0.0.1", 0, None) as listener, ThreadPoolExecutor() as threads:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        threads.submit(server.run, [listener])
        state, url = server.server_state, f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx2.Client(base_url=url) as http, connected(http) as client:
                client.sendall(head(len(body)) + body)
                assert client.recv(12) == b"HTTP/1.1 200"
                wait_until(lambda: not (state.connections or state.tasks))
        finally:
            server.should_exit = server.force_exit = True


@pytest.mark.parametrize("stream", [False, True])
def test_a_server_that_stops_tells_its_clients(load, files, monkeypatch, stream):
    monkeypatch.setattr("localspec.server.app.GRACE_SECONDS", 0)
    gate, body = Gate(), {"messages": HI, "stream": stream}
    server = make_server(load(files["target"], drafters=[gate]), "127.0.0.1", None, 0)
    server.config.timeout_graceful_shutdown = 60
    with listen("127.0.0.1", 0, None) as listener, ThreadPoolExecutor() as threads:
        threads.submit(server.run, [listener])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{CHAT}"
        asked = threads.submit(httpx2.post, url, json=body, timeout=120, trust_env=False)
        try:
            wait_until(lambda: gate.steps)
        finally:
            server.should_exit = True
        assert "The server was stopped." in asked.result().text
    gate.permits.release(1000)
