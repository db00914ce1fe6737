"""Control tokens in a reply: as stop strings, and in its text."""

import pytest

from localspec import InvalidToolCall
from localspec.options import request_options
from localspec.text.input.default_templates import CHATML
from localspec.text.input.messages import messages_of
from localspec.text.input.processor import InputProcessor
from localspec.text.output.detokenizer import IncrementalDetokenizer
from tests.support import templates, tiny

TAGS = {"<think>": 4, "</think>": 4, "<|user|>": 3}


@pytest.fixture
def saying(load, tmp_path):
    def saying(*pieces):
        path = tiny.scripted_model(tmp_path / "m.gguf", pieces, template=CHATML, special=TAGS)
        return load(path, path)

    return saying


@pytest.mark.parametrize("speculation", ["off", 5])
@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("<|user|>", "one two\n", 3),
        ("\n<|user|>", "one two", 3),
        ("<|user|>thr", "one two\n", 4),
        ("e two\n<|user|>t", "on", 4),
    ],
)
def test_a_stop_may_spell_a_control_token(saying, stop, text, tokens, skip, speculation):
    model = saying("one ", "two\n", "<|user|>", "three", "four")
    reply = model.chat("Hi", stop=stop, skip_special_tokens=skip, speculation=speculation)
    assert (reply.text(), reply.finish_reason, reply.stats.tokens) == (text, "stop", tokens)
    assert list(reply.events())[-1].stop == stop


@pytest.mark.parametrize("stop", ["user", "|>", "<|user|>four", "three<|user|>"])
def test_other_stops_do_not_see_a_token_that_is_left_out(saying, stop):
    reply = saying("one ", "<|user|>", "three").complete("Hi", stop=stop)
    assert (reply.text(), list(reply.events())[-1].stop) == ("one three", None)


@pytest.mark.parametrize(("stop", "reasoning"), [("<|user|>", "Hmm"), ("</think>", "Hmm, so")])
def test_a_stop_with_a_control_token_ends_the_reasoning_too(saying, stop, reasoning):
    model = saying("<think>", "Hmm", "<|user|>", ", so", "</think>", "Yes")
    reply = model.chat("Hi", stop=stop)
    assert (reply.text(), reply.reasoning, reply.finish_reason) == ("", reasoning, "stop")


def test_the_earlier_stop_wins(saying):
    reply = saying("one.\n", "<|user|>", "two").chat("Hi", stop=["\n<|user|>", "."])
    assert (reply.text(), list(reply.events())[-1].stop) == ("one", ".")


@pytest.mark.parametrize("tools", [None, [{"name": "now", "parameters": {"type": "object"}}]])
def test_control_tokens_are_in_the_text_on_request(saying, tools):
    model = saying("<think>", "Hmm", "</think>", "one ", "<|user|>", "two")
    assert model.chat("Hi", tools=tools).text() == "one two"
    reply = model.chat("Hi", tools=tools, skip_special_tokens=False)
    assert (reply.text(), reply.reasoning, reply.notices) == ("one <|user|>two", "Hmm", [])


def test_a_stop_does_not_hide_that_an_earlier_call_is_invalid(tmp_path):
    template = templates.collection()["Qwen-Qwen2.5-7B-Instruct"]
    with templates.tokenizer(templates.vocabulary_file(tmp_path / "v.gguf", template)) as tokenizer:
        schema = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 5}}}
        options = request_options({"tools": [{"name": "add", "parameters": schema}]})
        prompt = InputProcessor(tokenizer, template, 4096).chat(
            messages_of("Hi", None), None, options
        )
        stream = IncrementalDetokenizer(tokenizer, prompt, ["END"])
        reply = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>' + "END" * 9
        events = []
        for token in tokenizer.encode(reply, True):
            events += [] if stream.stopped else stream.feed(token, "target")
        events += stream.flush(True)
        assert stream.stop == "END"
        assert InvalidToolCall in map(type, events)
