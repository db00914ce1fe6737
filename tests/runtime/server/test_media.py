"""Embeddings and images, in every protocol."""

import base64
import functools
import math
import select
import socket

import numpy as np
import ollama
import openai
import pytest

from localspec.backend.model.quantise import quantise
from localspec.server.names import ModelNames
from localspec.server.pool import ModelPool
from localspec.text.input.messages import IMAGE, messages_of
from localspec_registry import convert
from localspec_registry.library import index
from localspec_registry.progress import ignore
from tests.support import encoders, vision
from tests.support.clients import openai_client
from tests.support.serving import HI

TEXTS = ["The cat.", "A dog"]
DATA = base64.b64encode(b"no picture").decode()


def bodies(url, data):
    """For each route, a question about one image."""
    text = {"type": "text", "text": "What?"}
    source = {"type": "base64", "data": data} if data else {"type": "url", "url": url}

    def user(*parts):
        return [{"role": "user", "content": list(parts)}]

    return {
        "/v1/chat/completions": {
            "messages": user({"type": "image_url", "image_url": {"url": url}}, text)
        },
        "/v1/responses": {"input": user({"type": "input_image", "image_url": url}, text)},
        "/v1/messages": {"messages": user({"type": "image", "source": source}, text)},
        "/api/chat": {"messages": [{"role": "user", "content": "What?", "images": [data or url]}]},
        "/api/generate": {"prompt": "What?", "images": [data or url]},
    }


def test_an_inline_image_is_seen_in_every_protocol(load, serve, tmp_path, asked):
    model = load(vision.write_model(tmp_path / "seer", "gemma3"))
    http, picture = serve(model), vision.picture(1)
    data = base64.b64encode(picture).decode()
    limits = {"max_tokens": 1, "options": {"num_predict": 1}}
    for path, body in bodies(f"data:image/png;base64,{data}", data).items():
        assert http.post(path, json=body | limits).status_code == 200
        [message] = messages_of(asked.pop()["prompt"], None)
        assert (message.images, message.content) == ((picture,), f"{IMAGE}What?")
    assert http.get("/props").json()["modalities"]["vision"]
    for path, body in bodies(f"data:image/png;base64,{DATA}", DATA).items():
        assert http.post(path, json=body | limits).status_code == 400


def test_an_image_from_a_tool_is_seen_or_noted(load, serve, letters, tmp_path, asked):
    picture = vision.picture(1)
    data = base64.b64encode(picture).decode()
    seer = serve(load(vision.write_model(tmp_path / "seer", "gemma3", context=2048)))
    use = {"type": "tool_use", "id": "1", "name": "look"}
    source = {"type": "base64", "data": data}
    result = {"type": "tool_result", "tool_use_id": "1"}
    result["content"] = [{"type": "image", "source": source}]
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    output = {"type": "function_call_output", "call_id": "1"}
    output["output"] = [{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}]
    items = [{"type": "function_call", "call_id": "1", "name": "look"}, output]
    for path, body in ("messages", {"messages": HI + turns}), ("responses", {"input": HI + items}):
        for http in seer, letters:
            assert http.post(f"/v1/{path}", json=body | {"max_tokens": 1}).status_code == 200
        seen, noted = (messages_of(call["prompt"], None)[-1] for call in asked[-2:])
        assert (seen.images, noted.images) == ((picture,), ())
        assert noted.content == "[The tool gave an image, which this model cannot read.]"


def test_a_tool_s_image_never_stops_an_agent(load, serve, letters, tmp_path, asked):
    """Claude Code puts it beside the tool's result. A file block may hold one too."""

    def given(http, data, kind="image"):
        source = {"type": "base64", "data": base64.b64encode(data).decode()}
        blocks = [{"type": "tool_result", "tool_use_id": "1"}, {"type": kind, "source": source}]
        body = {"messages": [*HI, {"role": "user", "content": blocks}], "max_tokens": 1}
        assert http.post("/v1/messages", json=body).status_code == 200
        return messages_of(asked[-1]["prompt"], None)[-1]

    picture = vision.picture(1)
    seer = serve(load(vision.write_model(tmp_path / "seer", "gemma3", context=2048)))
    assert given(seer, picture).images == given(seer, picture, "document").images == (picture,)
    assert given(letters, picture).content.startswith("[The tool gave an image")
    assert "is not a PNG" in given(seer, b"<svg/>").content
    assert "is damaged" in given(seer, picture[:900]).content


def test_no_image_is_fetched_or_read_from_a_file(load, serve, tmp_path):
    http = serve(load(vision.write_model(tmp_path / "seer", "gemma3")))
    (tmp_path / "a.png").write_bytes(vision.picture(1))
    with socket.create_server(("127.0.0.1", 0)) as bait:
        here = f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"
        for url in here, (tmp_path / "a.png").as_uri(), str(tmp_path / "a.png"):
            for path, body in bodies(url, None).items():
                assert http.post(path, json=body).status_code == 400
        assert select.select([bait], [], [], 0)[0] == []


def test_embeddings(serve, tmp_path, request):
    checkpoint = encoders.write_bert(tmp_path / "bert")
    path = convert.build(checkpoint, tmp_path / "bert.gguf", "f16", "bert", ignore, quantise)[0]
    index.add("bert:f16", path, "imported")
    pool = ModelPool(ModelNames(), {"threads": 1}, math.inf)
    request.addfinalizer(pool.close)
    http = serve(pool)
    ids, vectors = zip(*(encoders.reference(checkpoint, text) for text in TEXTS), strict=True)
    expected, tokens = (
        [pytest.approx(list(each), abs=0.002) for each in vectors],
        sum(map(len, ids)),
    )

    # The client asks for base64 unless told otherwise, and its own type then refuses that.
    client = openai_client(http)
    embed = functools.partial(client.embeddings.create, model="bert:f16", encoding_format="float")
    reply = embed(input=TEXTS)
    assert ([each.embedding for each in reply.data], reply.usage.total_tokens) == (expected, tokens)
    body = {"model": "bert:f16", "input": TEXTS, "encoding_format": "base64"}
    packed = [each["embedding"] for each in http.post("/v1/embeddings", json=body).json()["data"]]
    assert [list(np.frombuffer(base64.b64decode(each), "<f4")) for each in packed] == expected
    [short] = embed(input=TEXTS[0], dimensions=3).data
    assert (len(short.embedding), math.hypot(*short.embedding)) == (3, pytest.approx(1))
    long = {"model": "bert:f16", "input": "a " * 100}
    with pytest.raises(openai.BadRequestError, match="maximum context length is 64 tokens"):
        client.embeddings.create(**long)
    assert embed(**long, extra_body={"truncate": True}).usage.total_tokens == 64
    for given in ids, ids[0]:
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(model="bert:f16", input=given)
    with pytest.raises(openai.BadRequestError, match="embedding model"):
        client.chat.completions.create(model="bert:f16", messages=HI)

    client = ollama.Client(str(http.base_url), trust_env=False, verify=False)
    assert client.embed("bert:f16", TEXTS).embeddings == expected
    assert client.embeddings("bert:f16", TEXTS[0]).embedding == expected[0]
    assert client.embed("bert:f16", "a " * 100).prompt_eval_count == 64
    with pytest.raises(ollama.ResponseError, match="maximum context length is 64 tokens"):
        client.embed(**long, truncate=False)
    assert client.show("bert:f16").capabilities == ["embedding"]
    assert [model.context_length for model in client.ps().models] == [64]
    assert http.post("/tokenize", json={"model": "bert:f16", "content": TEXTS[0]}).json() == {
        "tokens": ids[0][1:-1]
    }
