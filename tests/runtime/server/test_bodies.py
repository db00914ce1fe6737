"""No body, however wrong, gets more than a refusal."""

import copy
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.server import bodies
from localspec.server.api_error import APIError
from localspec.server.app import ROUTES
from localspec.server.protocols import openai
from tests.support import tiny
from tests.support.serving import HI, WEATHER

PARTS = [{"type": "text", "text": "a"}]
SCHEMA = WEATHER["parameters"]
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TURNS = [*HI, {"role": "assistant", "tool_calls": [CALL], "content": ""}]
TURNS += [{"role": "tool", "tool_call_id": "1", "content": "Sun"}]
OWN = {"max_tokens": 2, "seed": 1, "top_k": 2, "temperature": 0.5, "stop": ["x"], "think": True}
OPENAI = OWN | {"n": 2, "logit_bias": {"7": 1}, "keep_alive": "1m", "stream": False}
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
ANTHROPIC = OWN | {
    "system": PARTS,
    "messages": [
        {"role": "user", "content": PARTS},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, USE]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": PARTS}],
        },
    ],
    "tools": [{"name": "weather", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled"},
}
INFILL = OWN | {"n_predict": 2, "n_indent": 1, "n_probs": 1, "t_max_predict_ms": 5, "prompt": "a"}
GOOD = {
    "/v1/chat/completions": OPENAI
    | {"messages": [{"role": "system", "content": PARTS}, *TURNS], "tools": TOOLS}
    | {"tool_choice": "auto", "top_logprobs": 1, "reasoning_effort": "low"},
    "/v1/completions": OPENAI
    | {"prompt": [[7, 8]], "logprobs": 1, "prediction": {"type": "content", "content": PARTS}}
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": PARTS},
            {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "Sun"},
        ],
        "tools": [{"type": "namespace", "name": "sky", "tools": [{"type": "function", **WEATHER}]}],
        "instructions": "a",
        "max_output_tokens": 2,
        "stream": True,
    },
    "/v1/embeddings": {"input": ["a"], "dimensions": 2, "encoding_format": "base64"},
    "/v1/rerank": {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "truncate": True}
    | {"max_tokens_per_doc": 5, "return_documents": True},
    "/v1/messages": ANTHROPIC,
    "/v1/messages/count_tokens": ANTHROPIC,
    "/api/chat": {"messages": TURNS, "tools": TOOLS, "options": OWN, "think": "low"},
    "/api/generate": {"prompt": "a", "system": "b", "format": SCHEMA, "options": OWN, "raw": False},
    "/api/embed": {"input": ["a"], "truncate": True, "keep_alive": 5},
    "/api/embeddings": {"prompt": "a"},
    "/api/show": {"model": "a", "name": "b"},
    "/completion": INFILL | {"grammar": 'root ::= "a"', "logit_bias": [[7, 1]]},
    "/infill": INFILL | {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}]},
    "/tokenize": {"content": "a", "add_special": True, "with_pieces": True},
    "/detokenize": {"tokens": [7, 8]},
}
WORDS = ["<|im_end|>", "{{ x }}", "#", "auto", "text", "image_url", "function", "tool", "object"]
NUMBERS = [0, -1, 2**31, 2**64, 10**400, 1e308, 0.5]
ODD = st.sampled_from([None, True, False, "", "\0", "\ud800", "\ufdd1", *NUMBERS, *WORDS])
KEYS = st.sampled_from(["type", "name", "text", "role", "content", "$ref", "function", "\udc00"])
VALUES = st.recursive(
    ODD, lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYS, v), max_leaves=3
)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.fixture(scope="module")
def post(coder, shared):
    """Posts a body to a server whose model can answer that route."""
    head = {"cls.output.weight": np.eye(1, 64, dtype=np.float32)}
    options = {"metadata": {"qwen3.pooling_type": 4}, "more_tensors": head}
    options["metadata"]["tokenizer.chat_template.rerank"] = "{query} {document}"
    ranker = shared(lambda folder: tiny.random_model(folder / "ranker.gguf", "qwen3", **options))
    return lambda path, body: (ranker if "rerank" in path else coder).post(
        path, content=json.dumps(body)
    )


@pytest.mark.parametrize("path", GOOD)
def test_a_good_body_is_served(post, path):
    assert post(path, GOOD[path]).status_code == 200


def test_every_route_is_fuzzed():
    posted = {handler for route, handler in ROUTES.items() if route.startswith("POST")}
    assert {ROUTES[f"POST {path}"] for path in GOOD} == posted


@pytest.mark.parametrize("examples", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_spoiled_body_is_served_or_refused(post, examples):
    @settings(max_examples=examples)
    @given(st.sampled_from(list(GOOD)), st.randoms(), VALUES, st.booleans())
    def check(path, random, value, removes):
        body = copy.deepcopy(GOOD[path])
        node, key = random.choice(list(places(body)))
        node[key] = value
        if removes and value is None:
            del node[key]
        response = post(path, body)
        assert response.status_code in (200, 400), (body, response.text)
        assert "localspec failed" not in response.text

    check()


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"{", "not JSON"),
        (b"[]", "JSON object"),
        (b"\xff\xfe\xfd", "not JSON"),
        (b'{"temperature": NaN}', "not a number"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not JSON"),
        (b'{"metadata":' + b"[" * 100 + b"]" * 100 + b"}", "nests"),
        (b"[" * 100_000, "nests"),
        (b'{"messages": [' + b"{}," * 1_300_000 + b"{}]}", "lists and objects"),
    ],
    ids=range(8),
)
def test_a_malformed_body_gets_a_400(letters, body, said):
    response = letters.post("/v1/chat/completions", content=body)
    assert response.status_code == 400
    assert said in response.json()["error"]["message"]


def lists_in(schema):
    if isinstance(schema, dict) and schema.get("type") == "list":
        yield schema
    if isinstance(schema, dict | list | tuple):
        for child in schema.values() if isinstance(schema, dict) else schema:
            yield from lists_in(child)


def kinds_of(base):
    for kind in base.__subclasses__():
        yield from (kind, *kinds_of(kind))


def test_checking_stops_at_the_first_error_of_every_list():
    for kind in kinds_of(bodies.Body):
        kind.model_rebuild()
        assert all(found.get("fail_fast") for found in lists_in(kind.__pydantic_core_schema__)), (
            kind
        )
    many = json.dumps({"messages": [{"role": "user", "content": [0] * 100_000}]}).encode()
    tracemalloc.start()
    with pytest.raises(APIError, match=r"messages\.0\.content\.0"):
        openai._ChatBody.parse(many)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * len(many)


def test_only_images_may_make_a_body_larger(letters):
    def post(size):
        body = {"messages": HI, "unknown": "data:image/png;base64," + "A" * size}
        return letters.post("/v1/chat/completions", json=body).status_code

    assert (post(5_000_000), post(32_000_000)) == (200, 413)
