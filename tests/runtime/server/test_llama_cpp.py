"""llama.cpp's own routes, with the requests of llama.vscode and Zed."""

import json

import pytest

from tests.support import tiny

EDITOR = {
    "input_prefix": "def f():\n",
    "prompt": "    ",
    "input_suffix": "\n",
    "input_extra": [{"filename": "a.py", "text": "A"}, {"filename": "a.py", "text": "B"}],
    "n_predict": 128,
    "top_k": 40,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "ending"),
    [
        ({}, "x = 1\n    y\nz", "eos"),
        ({"n_indent": 4}, "x = 1\n    y\n", "limit"),
        ({"n_indent": 5}, "x = 1\n", "limit"),
        ({"t_max_predict_ms": 1e-9, "speculation": "off"}, "x = 1\n", "limit"),
        ({"stop": ["y"]}, "x = 1\n    ", "word"),
        ({"n_predict": 0}, "", "limit"),
    ],
)
def test_an_infill_ends(coder, asked, stream, fields, text, ending):
    response = coder.post("/infill", json=EDITOR | fields | {"stream": stream})
    frames = [json.loads(line.removeprefix("data:")) for line in response.text.split("\n") if line]
    assert ("".join(frame["content"] for frame in frames), frames[-1]["stop_type"]) == (
        text,
        ending,
    )
    timings = frames[-1]["timings"]
    assert timings["prompt_n"] + timings["cache_n"] == frames[-1]["tokens_evaluated"]
    assert (asked[0]["prompt"], asked[0]["files"]) == ("def f():\n    ", {"a.py": "A\nB"})


def test_an_infill_takes_what_fits_and_says_so(coder):
    long = EDITOR | {"input_extra": [{"text": "x" * 3000}]}
    cut = [coder.post("/infill", json=body).json()["truncated"] for body in (EDITOR, long)]
    assert cut == [False, True]
    error = coder.post("/infill", json=long | {"truncate": False}).json()["error"]
    assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", 2048)


def test_response_fields(coder):
    body = EDITOR | {"response_fields": ["content", "timings/predicted_n", "content/x", "absent"]}
    chosen = coder.post("/infill", json=body | {"n_predict": 1}).json()
    assert chosen == {"content": "x = 1", "timings/predicted_n": 1}


def test_samplers_that_are_not_named_are_off(letters, asked):
    body = {"prompt": "x", "n_predict": 1, "top_k": 3, "top_p": 0.5, "temperature": 0.1}
    assert letters.post(
        "/completion", json=body | {"samplers": ["top_k", "temperature"]}
    ).is_success
    given = [asked[0][name] for name in ("top_k", "top_p", "min_p", "temperature")]
    assert given == [3, 1, 0, 0.1]


def test_a_model_that_cannot_infill_says_so(letters):
    error = letters.post("/infill", json=EDITOR).json()["error"]
    assert (error["code"], error["type"]) == (400, "invalid_request_error")


def test_a_bias_by_pairs_and_the_likeliest_ids(letters):
    q, mark = tiny.byte_token("Q"), tiny.byte_token("!")
    body = {"prompt": "x", "n_predict": 1, "n_probs": 1, "logit_bias": [[q, False], [mark, 20]]}
    [entry] = letters.post("/completion", json=body).json()["completion_probabilities"]
    assert (entry["id"], entry["top_logprobs"][0]["id"]) == (mark, q)


def test_tokenize_and_back(letters):
    text = "<|im_start|>é"
    tokens = letters.post("/tokenize", json={"content": text}).json()["tokens"]
    assert tokens == [1, tiny.byte_token("\xc3"), tiny.byte_token("\xa9")]
    assert letters.post("/detokenize", json={"tokens": tokens}).json() == {"content": text}
    body = {"content": text, "with_pieces": True, "parse_special": False}
    pieces = [token["piece"] for token in letters.post("/tokenize", json=body).json()["tokens"]]
    assert pieces == [*"<|im_start|>", [0xC3], [0xA9]]
    assert letters.post("/detokenize", json={"tokens": [10**6]}).status_code == 400


def test_zed_finds_what_it_needs(letters):
    props = letters.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (512, 4)
    assert (props["modalities"]["vision"], props["chat_template_caps"]["supports_tools"]) == (
        False,
        True,
    )
