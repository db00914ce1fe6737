"""No template, message, schema or reply ends the process, or spoils the next request."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import localspec
from localspec import Text
from localspec.backend.chat import shim
from localspec.options import request_options
from localspec.sampling.constraint import constraint_for
from localspec.text.input.default_templates import CHATML
from localspec.text.input.messages import messages_of
from localspec.text.input.processor import InputProcessor
from localspec.text.output.detokenizer import IncrementalDetokenizer
from tests.support import templates

NAMES = ["Qwen3.5-4B", "google-gemma-4-31B-it", "openai-gpt-oss-120b", "google-gemma-2-2b-it"]
KEYWORDS = "type properties items required enum const anyOf allOf $ref $defs pattern maxItems a"
WORDS = st.sampled_from(
    [
        *KEYWORDS.split(),
        "object",
        "array",
        "string",
        "#",
        "#/$defs/a",
        "^(",
        "\0",
        "\ud800",
        "\ufdd1",
        "",
    ]
)
JSON = st.recursive(
    WORDS | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
)
CALLS = st.lists(
    st.fixed_dictionaries(
        {"id": WORDS, "function": st.fixed_dictionaries({"name": WORDS, "arguments": JSON})}
    ),
    max_size=2,
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "tool"]), "content": WORDS},
    optional={"tool_calls": CALLS, "reasoning_content": WORDS, "tool_call_id": WORDS},
)
TOOLS = [{"name": "f", "parameters": {"properties": {"a": {}}}}]


@pytest.fixture(scope="module", params=NAMES)
def family(request, tmp_path_factory):
    template = templates.collection()[request.param]
    path = templates.vocabulary_file(tmp_path_factory.mktemp("hostile") / "v.gguf", template)
    with templates.tokenizer(path) as tokenizer:
        yield tokenizer, InputProcessor(tokenizer, template, 100_000)


def ask(prompts, chat="Hi", **options):
    return prompts.chat(messages_of(chat, None), None, request_options(options))


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(MESSAGES, min_size=1, max_size=5), st.dictionaries(WORDS, JSON, max_size=3))
def test_any_messages_and_schema_give_a_prompt_or_our_error(family, chat, schema):
    tokenizer, prompts = family
    for parameters in schema, {"properties": {"a": schema}}:
        with contextlib.suppress(localspec.LocalspecError):
            prompt = ask(prompts, chat, tools=[{"name": "f", "parameters": parameters}])
            constraint_for(request_options({}), tokenizer, prompt)
    assert ask(prompts).tokens


@settings(max_examples=15)
@given(st.data())
def test_any_reply_is_parsed_without_an_error(family, data):
    tokenizer, prompts = family
    parts = [b"\xff", b"\0", b"{", b"[", b'"', b"\n", b"call:f{a:", b" to=functions.f", b"final"]
    parts += [b'<tool_call>\n{"name": "f", "arguments": {"a": ', b"\n<function=f>\n<parameter=a>\n"]
    runs = [[6 + byte for byte in part] for part in parts] + [[s.token] for s in tokenizer.specials]
    stream = IncrementalDetokenizer(tokenizer, ask(prompts, tools=TOOLS), ())
    tokens = [token for run in data.draw(st.lists(st.sampled_from(runs))) for token in run]
    events = [event for token in tokens for event in stream.feed(token, "target")]
    assert all(event.text for event in events + stream.flush(True) if type(event) is Text)


@pytest.mark.parametrize("family", NAMES[-1:], indirect=True)
def test_a_reply_outlives_the_shims_process(family):
    tokenizer, prompts = family
    stream, pieces = IncrementalDetokenizer(tokenizer, ask(prompts, tools=TOOLS), ()), []
    for part in '<tool_call>\n{"name": "f", "arguments": {"a"', ": 1}}\n</tool_call>":
        pieces += [piece for token in tokenizer.encode(part) for piece in stream.feed(token, "")]
        shim.process.stop()
    assert "".join(piece.arguments for piece in pieces + stream.flush(True)) == '{"a": 1}'


@pytest.mark.parametrize("family", NAMES[-1:], indirect=True)
@pytest.mark.parametrize(
    "template",
    [
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ " + "(" * 100_000 + " }}",
        "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}"
        + "{% endfor %}" * 3,
    ],
    ids=["recursion", "nesting", "loop"],
)
def test_a_template_that_never_ends_fails_only_its_request(family, template, monkeypatch):
    tokenizer, _ = family
    monkeypatch.setattr(shim, "SECONDS", 0.3)
    with pytest.raises(localspec.LocalspecError, match="chat template failed"):
        ask(InputProcessor(tokenizer, template, 1000))
    monkeypatch.undo()
    assert ask(InputProcessor(tokenizer, CHATML, 1000)).tokens
