"""Each log probability says which part of the reply its token is in."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec import Step, Text
from localspec.options import request_options
from localspec.text.input.messages import messages_of
from localspec.text.input.processor import InputProcessor
from localspec.text.output.detokenizer import IncrementalDetokenizer
from localspec.text.output.encoded import EncodedPrompt
from localspec.text.output.reasoning import ReasoningTags
from tests.support import templates, tiny
from tests.support.texts import finished

TAGS = {"<think>": 4, "</think>": 4, "<|user|>": 3}
TOOLS = [{"name": "now", "description": "Tells.", "parameters": {"type": "object"}}]
PIECES = [b"aa", b"ab", b"\n\n", b"\na", b"a</", b"think>a", b"\xa9a\xc3", b"\xf0\x9f"]


@pytest.fixture
def saying(load, tmp_path):
    def saying(*pieces):
        path = tiny.scripted_model(tmp_path / "m.gguf", pieces, special=TAGS)
        return load(path, path)

    return saying


def parts(reply):
    return [(entry.part, entry.piece) for entry in finished(reply).logprobs]


@pytest.mark.parametrize("speculation", ["off", 3])
def test_only_the_answers_tokens_are_text(saying, speculation):
    model = saying(
        "<think>", "Hmm", "</think>", "\n\nYes", "<|user|>", b"\xc3", b"\xa9", ". E", "ND"
    )
    reply = model.chat("Hi", logprobs=1, stop=" END", speculation=speculation)
    assert parts(reply) == [
        ("markup", b"<think>"),
        ("reasoning", b"Hmm"),
        ("markup", b"</think>"),
        ("text", b"Yes"),
        ("markup", b"<|user|>"),
        ("text", b"\xc3"),
        ("text", b"\xa9"),
        ("text", b"."),
        ("markup", b"ND"),
    ]
    assert reply.text() == "Yesé."
    assert [entry.token for entry in reply.logprobs] == reply.tokens
    assert [entry.top[0].token for entry in reply.logprobs] == reply.tokens


def test_an_entry_comes_in_the_step_that_gives_its_text(saying):
    reply = saying("one", " E", "N", "x", " EN").chat("Hi", logprobs=0, stop=" END", speculation=0)
    steps = [event for event in reply.events() if type(event) is Step]
    texts = [[entry.text for entry in step.logprobs] for step in steps]
    assert texts == [["one"], [], [], [" E", "N", "x"], [], [" EN"]]


def test_a_cancelled_reply_has_the_entries_of_its_held_text(saying):
    reply = saying("one", " E", "N", "x").chat("Hi", logprobs=0, stop=" END", speculation="off")
    for _ in reply.events():
        if len(reply.tokens) == 2:
            reply.cancel()
    assert (reply.partial_text, parts(reply)) == ("one E", [("text", b"one"), ("text", b" E")])


def read(tokenizer, prompt, tokens, stops=(), skip=True):
    """The answer, and the part and the bytes of each token that was fed."""
    stream, events, settled = (
        IncrementalDetokenizer(tokenizer, prompt, stops, skip, track_parts=True),
        [],
        [],
    )
    fed = 0
    while fed < len(tokens) and not stream.stopped:
        events += stream.feed(tokens[fed], "target")
        settled += stream.parts.take(ended=False)
        fed += 1
    events += stream.flush(True)
    settled += stream.parts.take(ended=True)
    assert len(settled) == fed
    return "".join(event.text for event in events if type(event) is Text), settled


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    tokens = tiny.vocabulary([*TAGS.items(), *((tiny.spelled(piece), 1) for piece in PIECES)])
    path = tiny.write(tmp_path_factory.mktemp("vocabulary") / "v.gguf", "llama", {}, {}, tokens)
    with templates.tokenizer(path) as tokenizer:
        yield tokenizer


FIRST = len(tiny.vocabulary())
BYTES = [tiny.byte_token(character) for character in "ab\n<\xc3\xa9\xed\xa0\x80"]


@settings(max_examples=600)
@given(
    tokens=st.lists(st.sampled_from([*BYTES, *range(FIRST, FIRST + 11)]), max_size=14),
    stops=st.lists(st.sampled_from(["ab", "aab", "\n\nb", "éa", "a<|user|>b", "</think>"])),
    turn=st.sampled_from([(), ("a\n",)]),
    thinking=st.booleans(),
    skip=st.booleans(),
)
def test_the_text_entries_spell_the_answer(vocabulary, tokens, stops, turn, thinking, skip):
    prompt = EncodedPrompt([], ReasoningTags("<think>", "</think>"), thinking, turn)
    answer, settled = read(vocabulary, prompt, tokens, stops, skip)
    spelled = b"".join(piece for part, piece in settled if part == "text")
    assert spelled.decode(errors="replace") == answer
    for token, (_, piece) in zip(tokens, settled, strict=False):
        assert piece in vocabulary.piece(token)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "Qwen3.5-4B",
            [
                ("reasoning", "think t"),
                ("markup", "</think>\n\n"),
                ("text", "<<t is t"),
                ("call", "<tool_call>\n<function=now>\n</function>\n</tool_call>"),
            ],
        ),
        (
            "google-gemma-4-31B-it",
            [
                ("markup", "<|channel>thought\n"),
                ("reasoning", "thought"),
                ("markup", "<channel|>"),
                ("call", "<|tool_call>call:now{}<tool_call|>"),
            ],
        ),
        (
            "openai-gpt-oss-120b",
            [
                ("markup", "<|channel|>analysis<|message|>"),
                ("reasoning", "analysis"),
                ("markup", "<|end|><|start|>assistant<|channel|>commentary<|message|>"),
                ("text", "a comment"),
                ("markup", "<|end|><|start|>assistant<|channel|>final<|message|>"),
                ("text", "final"),
            ],
        ),
    ],
)
def test_parts_follow_llama_cpps_parser(tmp_path, name, expected):
    template = templates.collection()[name]
    with templates.tokenizer(templates.vocabulary_file(tmp_path / "v.gguf", template)) as tokenizer:
        options = request_options({"tools": TOOLS, "think": True})
        prompt = InputProcessor(tokenizer, template, 100_000).chat(
            messages_of("Hi", None), None, options
        )
        tokens = tokenizer.encode("".join(text for _, text in expected), True)
        runs = itertools.groupby(read(tokenizer, prompt, tokens)[1], lambda each: each[0])
        assert [(part, b"".join(p for _, p in run).decode()) for part, run in runs] == expected
