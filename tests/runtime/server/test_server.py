"""The official client, over real HTTP."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx2
import openai
import pytest

import localspec
from localspec.server.app import listen, make_server
from tests.support import tiny
from tests.support.processes import wait_until

HI = [{"role": "user", "content": "hi"}]
TEXT = "QWERTYUIOPASDFGHJKLZXCVBNM"


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(model, key=None, queue=32):
            listener = stack.enter_context(listen("127.0.0.1", 0, key))
            server = make_server(model, "127.0.0.1", key, queue)
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            return stack.enter_context(openai.OpenAI(base_url=url, api_key="k", max_retries=0))

        yield start


@pytest.fixture
def client(load, serve, tmp_path):
    return serve(load(tiny.scripted_model(tmp_path / "letters.gguf", list(TEXT))))


def post(client, **request):
    return httpx2.post(f"{client.base_url}chat/completions", **request)


def waiting(client):
    return httpx2.get(client.base_url.join("/health")).json()["requests"]


class Gate:
    """Lets one step through for each permit."""

    def __init__(self):
        self.permits, self.steps = threading.Semaphore(0), 0

    def propose(self, tokens, limit):
        self.steps += 1
        assert self.permits.acquire(timeout=60)
        return []


def test_chat_whole_and_streamed(client):
    assert [model.id for model in client.models.list()] == ["letters"]
    parts = [{"role": "user", "content": [{"type": "text", "text": c} for c in "hi"]}]
    whole = client.chat.completions.create(model="any", messages=parts, n=1, user="me")
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (TEXT, "stop")
    *chunks, last = client.chat.completions.create(
        model="any", messages=HI, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TEXT
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert last.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 26


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_with_stops_and_limits(client):
    whole = client.completions.create(model="any", prompt="x", stop=["TY"])
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("QWER", "stop")
    chunks = list(client.completions.create(model="any", prompt=["x"], max_tokens=3, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "QWE"
    assert chunks[-1].choices[0].finish_reason == "length"


def test_a_prediction_is_counted_in_the_usage(client):
    prediction = {"type": "content", "content": TEXT.replace("F", "-")}
    reply = client.chat.completions.create(model="any", messages=HI, prediction=prediction)
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == TEXT
    assert details.accepted_prediction_tokens > 15
    assert details.rejected_prediction_tokens > 0


def test_response_format(client):
    schema = {"name": "answer", "schema": {"type": "integer", "minimum": 10, "maximum": 20}}
    reply = client.chat.completions.create(
        model="any", messages=HI, response_format={"type": "json_schema", "json_schema": schema}
    )
    assert 10 <= json.loads(reply.choices[0].message.content) <= 20


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "`n`"),
        ({"tools": [{"type": "function"}]}, "`tools`"),
        ({"logprobs": True}, "`logprobs`"),
        ({"audio": {}}, "`audio`"),
        ({"temperature": "hot"}, "temperature"),
        ({"stream": "yes"}, "stream"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content.0.type"),
        ({"messages": [{"role": "user", "content": "x" * 600}], "stream": True}, "context holds"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "not",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(client, fields, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="any", messages=HI, extra_body=fields)
    assert named in refusal.value.body["message"]
    assert refusal.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff\xfe\xfd", 400),
        (b'{"\\ud800": 1, "messages": [{"role": "user", "content": "x"}]}', 400),
        (b'{"metadata":' + b"[" * 100 + b"]" * 100 + b"}", 400),
        (b"[" * 100_000, 400),
        (b" " * 4_000_001, 413),
    ],
    ids=range(7),
)
def test_bad_bodies(client, body, status):
    response = post(client, content=body)
    assert (response.status_code, set(response.json())) == (status, {"error"})


@pytest.mark.parametrize("headers", [{"Host": "pages.example"}, {"Origin": "http://pages.example"}])
def test_a_web_page_cannot_drive_it(client, headers):
    assert post(client, json={"messages": HI}, headers=headers).status_code == 403


def test_the_key(load, serve, files):
    client = serve(load(files["target"]), key="secret")
    with pytest.raises(openai.AuthenticationError):
        client.models.list()
    assert client.with_options(api_key="secret").models.list().data
    with pytest.raises(localspec.OptionError, match="needs a key"):
        listen("0.0.0.0", 0, None)


def test_a_full_queue_answers_429(load, serve, files):
    gate = Gate()
    client = serve(load(files["target"], drafters=[gate], parallel=2), queue=1)
    with ThreadPoolExecutor(3) as pool:
        body = {"messages": HI, "max_tokens": 3}
        queued = [pool.submit(post, client, json=body, timeout=60) for _ in range(3)]
        wait_until(lambda: waiting(client) == 3)
        assert post(client, json=body).status_code == 429
        gate.permits.release(100)
        assert [future.result().status_code for future in queued] == [200] * 3


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_reply(load, serve, files, stream):
    gate = Gate()
    client = serve(load(files["target"], drafters=[gate]))
    with contextlib.closing(HTTPConnection(client.base_url.host, client.base_url.port)) as leaver:
        leaver.request(
            "POST", "/v1/chat/completions", json.dumps({"messages": HI, "stream": stream})
        )
        wait_until(lambda: gate.steps)
    wait_until(lambda: waiting(client) == 0)
    gate.permits.release(1000)
    assert post(client, json={"messages": HI, "max_tokens": 1}).status_code == 200
    assert gate.steps == 1


def test_twenty_clients_of_which_some_hang_up(load, serve, files):
    model = load(files["target"], files["good"])
    client = serve(model)

    def ask(seed):
        options = {"seed": seed, "max_tokens": 40, "stream": True}
        with client.chat.completions.create(model="any", messages=HI, **options) as stream:
            if seed % 3 == 0:
                return next(stream) and None
            return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    with ThreadPoolExecutor(20) as pool:
        texts = list(pool.map(ask, range(20)))
    expected = [model.chat(HI, seed=s, max_tokens=40).text() if s % 3 else None for s in range(20)]
    assert texts == expected
    wait_until(lambda: waiting(client) == 0)
