import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec import Reasoning, Step, Text
from localspec.options import request_options
from localspec.text.input.default_templates import CHATML
from localspec.text.input.messages import messages_of
from localspec.text.input.processor import InputProcessor
from localspec.text.output.detokenizer import IncrementalDetokenizer
from localspec.text.output.reasoning import ReasoningSplitter, ReasoningTags
from localspec.text.output.stops import StopMatcher
from tests.support import templates, tiny

OPENS_THINKING = CHATML.replace("assistant\n", "assistant\n<think>\n")


@pytest.mark.parametrize("speculation", ["off", 1, 2, 4])
def test_characters_survive_a_step_that_ends_inside_them(load, tmp_path, speculation):
    text = "😀한é"
    path = tiny.scripted_model(tmp_path / "m.gguf", [bytes([byte]) for byte in text.encode()])
    reply = load(path, path).chat("Hi", speculation=speculation)
    assert list(reply) == list(text)
    assert any(len(event.tokens) < 3 for event in reply.events() if type(event) is Step)


@pytest.mark.parametrize("speculation", ["off", 5])
@pytest.mark.parametrize(
    ("pieces", "stop", "text", "tokens"),
    [
        (["one ", "EN", "D O", "F it", "more"], "END OF", "one ", 4),
        (["Why", "?\n", "next"], "\n", "Why?", 2),
        (["one ", "EN", "D O"], "END OF", "one END O", 3),
    ],
)
def test_a_stop_string_ends_the_text_before_it(
    load, tmp_path, pieces, stop, text, tokens, speculation
):
    path = tiny.scripted_model(tmp_path / "m.gguf", pieces)
    reply = load(path, path).chat("Hi", stop=[stop], speculation=speculation)
    assert (reply.text(), reply.finish_reason, reply.stats.tokens) == (text, "stop", tokens)
    assert reply.stats.accepted < tokens


@given(st.lists(st.text("ab", max_size=4)), st.text("ab", min_size=1, max_size=4))
def test_a_stop_is_found_however_the_text_is_cut(pieces, stop):
    matcher, shown = StopMatcher([stop]), ""
    for piece in pieces:
        text, rest = matcher.feed(piece)
        shown += text
        if rest is not None:
            break
    assert shown + matcher.flush() == "".join(pieces).partition(stop)[0]


@pytest.mark.parametrize(
    ("template", "pieces", "special"),
    [
        (OPENS_THINKING, ["Hmm.", "</", "thi", "nk>", "\n\n", "Yes."], {}),
        (CHATML, ["<think>", "Hmm.", "</think>", "\n\nYes."], {"<think>": 3, "</think>": 3}),
    ],
)
def test_reasoning_is_kept_apart(load, tmp_path, template, pieces, special):
    path = tiny.scripted_model(tmp_path / "m.gguf", pieces, template=template, special=special)
    reply = load(path, path).chat("Hi", speculation=3, stop="Hmm")
    assert (reply.text(), reply.reasoning) == ("Yes.", "Hmm.")
    assert Reasoning("Hmm.") in reply.events()


@pytest.mark.parametrize("text", ["Use <think> like </think> this", "<thin", " <b>"])
def test_an_answer_may_mention_the_tags(text):
    splitter = ReasoningSplitter(ReasoningTags("<think>", "</think>"), thinking=False)
    parts = [*map(splitter.feed, text), splitter.flush()]
    assert ["".join(side) for side in zip(*parts, strict=True)] == ["", text]


def test_channels_are_told_apart(tmp_path):
    template = templates.collection()["openai-gpt-oss-120b"]
    marks = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|return|>", "<|call|>"]
    path = tiny.write(tmp_path / "v.gguf", "llama", {}, {}, tiny.vocabulary((m, 3) for m in marks))
    reply = (
        "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant<|channel|>final<|message|>Four"
    )
    with templates.tokenizer(path) as tokenizer:
        prompts = InputProcessor(tokenizer, template, 4096)

        def prompt(**options):
            return prompts.chat(messages_of("2+2?", None), None, request_options(options))

        stream = IncrementalDetokenizer(tokenizer, prompt(), ())
        events = [
            e for token in tokenizer.encode(reply, True) for e in stream.feed(token, "target")
        ]
        assert events + stream.flush(True) == [*map(Reasoning, "Hmm"), *map(Text, "Four")]
        for options, wanted in [
            ({"think": "low"}, b"Reasoning: low"),
            ({"think": False}, b"assistant<|channel|>final<|message|>"),
            ({"json_schema": {}}, b"assistant<|channel|>final<|message|>"),
        ]:
            assert wanted in b"".join(map(tokenizer.piece, prompt(**options).tokens))
