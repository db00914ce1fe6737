"""A chat that does not fit, in every protocol."""

import pytest

TURNS = [{"role": r, "content": "x" * 50} for r in ("user", "assistant") * 6][:-1]
CHATS = {
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": 1},
    "/v1/responses": {"input": TURNS, "max_output_tokens": 1},
    "/v1/messages": {"messages": TURNS, "max_tokens": 1},
    "/api/chat": {"messages": TURNS, "options": {"num_predict": 1}, "stream": False},
}
LONG = "x" * 3000
DROPPED = "x-localspec-dropped-messages"
# LiteLLM knows an overflow by this.
WORDS = "This model's maximum context length is"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", CHATS)
def test_turns_are_dropped_only_if_the_request_asks(letters, path, stream):
    body = CHATS[path] | {"stream": stream}
    refused = letters.post(path, json=body)
    assert f"{WORDS} 512 tokens. However, your prompt has 674 tokens" in refused.text
    assert refused.status_code == (200 if stream and path == "/v1/responses" else 400)
    assert int(letters.post(path, json=body | {"truncate": True}).headers[DROPPED]) > 0


def test_a_schema_s_description_never_outlasts_the_question(letters):
    schema = {"description": "A word.", "schema": {"type": "string"}}
    body = {"messages": [{"role": "user", "content": "x" * 600}], "truncate": True}
    body["response_format"] = {"type": "json_schema", "json_schema": schema}
    assert WORDS in letters.post("/v1/chat/completions", json=body).text


@pytest.mark.parametrize("flag", [None, True, False])
def test_the_server_s_flag_is_a_default_or_a_ban(load, serve, files, flag):
    http = serve(load(files["target"]), truncate=flag)
    for path, body in CHATS.items():
        asks = [{}, {"truncate": True}, {"truncate": False}]
        drops = [flag is True, flag is not False, False]
        if path in ("/v1/chat/completions", "/v1/responses"):
            asks, drops = (
                [*asks, {"truncation": "auto"}, {"truncation": "disabled"}],
                drops + drops[1:],
            )
        responses = [http.post(path, json=body | fields) for fields in asks]
        assert [DROPPED in response.headers for response in responses] == drops
        assert [response.is_success for response in responses] == drops


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": LONG}),
        ("/v1/completions", {"prompt": LONG, "suffix": "y"}),
        ("/v1/embeddings", {"input": LONG}),
        ("/api/generate", {"prompt": LONG}),
        ("/api/generate", {"prompt": LONG, "suffix": "y"}),
        ("/completion", {"prompt": LONG}),
    ],
)
def test_a_long_text_is_refused_in_the_same_words(coder, path, body):
    response = coder.post(path, json=body)
    assert (response.status_code, f"{WORDS} 2048 tokens" in response.text) == (400, True)


def test_llama_cpp_s_routes_have_its_words_and_sizes_too(coder):
    error = coder.post("/completion", json={"prompt": [7] * 3000}).json()["error"]
    assert "exceeds the available context size" in error["message"]
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (3000, 2048)
