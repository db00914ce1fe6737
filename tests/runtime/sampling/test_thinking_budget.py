"""A model that would reason for ever is made to answer, in each style of reasoning."""

import json

import numpy as np
import pytest

from localspec import Reasoning, Text, ToolCallPiece
from localspec.options import request_options
from localspec.sampling.constraint import constraint_for
from localspec.sampling.thinking_budget import with_thinking_budget
from localspec.text.input.default_templates import CHATML
from localspec.text.input.messages import messages_of
from localspec.text.input.processor import InputProcessor
from localspec.text.output.detokenizer import IncrementalDetokenizer
from tests.support import templates, tiny
from tests.support.texts import finished

OPENS_THINKING = CHATML.replace("assistant\n", "assistant\n<think>\n")
TOOLS = [{"name": "now", "description": "Tells.", "parameters": {"type": "object"}}]
JSON_CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=now>\n</function>\n</tool_call>"
# A template; how its model opens the reasoning, answers, and calls.
STYLES = {
    "Qwen-Qwen3-0.6B": ("<think>", "", JSON_CALL),
    "Qwen3.5-4B": ("<think>", "", XML_CALL),
    "google-gemma-4-31B-it": ("<|channel>thought", "", "<|tool_call>call:now{}<tool_call|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[THINK]", "", "[TOOL_CALLS]now[ARGS]{}"),
    "openai-gpt-oss-120b": (
        "<|channel|>analysis<|message|>",
        "<|start|>assistant<|channel|>final<|message|>",
        "<|start|>assistant<|channel|>commentary to=functions.now<|message|>{}",
    ),
}  # fmt: skip


class Writer:
    """Writes what it is given, token by token, for as long as the constraint allows."""

    def __init__(self, tokenizer, template, **options):
        options = request_options({"think": True} | options)
        prompts = InputProcessor(tokenizer, template, 100_000)
        self.prompt = prompt = prompts.chat(messages_of("Hi", None), None, options)
        inner = constraint_for(options, tokenizer, prompt)
        self._constraint = with_thinking_budget(
            inner, options["thinking_budget"], tokenizer, prompt
        )
        self._tokenizer, self._stream = tokenizer, IncrementalDetokenizer(tokenizer, prompt, ())
        self._events = []

    def write(self, text):
        """Gives what was refused."""
        tokens = self._tokenizer.encode(text, True)
        while tokens and (
            self._constraint.free or self._constraint.allows(np.array(tokens[:1]))[0]
        ):
            self._accept(tokens.pop(0))
        return self._spelled(tokens)

    def forced(self):
        """Writes the tokens that are the only ones allowed."""
        tokens = []
        while not self._constraint.free and (mask := self._constraint.allows(None)).sum() == 1:
            tokens.append(int(mask.argmax()))
            self._accept(tokens[-1])
        return self._spelled(tokens)

    def reply(self):
        events = self._events + self._stream.flush(True)
        texts = ["".join(e.text for e in events if type(e) is kind) for kind in (Reasoning, Text)]
        return *texts, {event.name for event in events if type(event) is ToolCallPiece}

    def _accept(self, token):
        self._constraint.accept(token)
        self._events += self._stream.feed(token, "target")

    def _spelled(self, tokens):
        return b"".join(map(self._tokenizer.piece, tokens)).decode()


@pytest.fixture(params=STYLES)
def style(request, tmp_path):
    template = templates.collection()[request.param]
    opening, answer, call = STYLES[request.param]
    with templates.tokenizer(templates.vocabulary_file(tmp_path / "v.gguf", template)) as tokenizer:

        def writer(**options):
            made = Writer(tokenizer, template, **options)
            assert made.prompt.thinking or not made.write(opening)
            return made

        writer.opening, writer.answer, writer.call = opening, answer, call
        yield writer


@pytest.mark.parametrize("budget", [0, 5])
def test_the_answer_follows_the_budget(style, budget):
    writer = style(thinking_budget=budget)
    assert writer.write("abcdefgh") == "abcdefgh"[budget:]
    assert writer.forced() == writer.prompt.tags.closing + style.answer
    assert not writer.write("Four, not <think> five")
    assert writer.reply() == ("abcdefgh"[:budget], "Four, not <think> five", set())


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_follows_the_budget(style, choice):
    writer = style(thinking_budget=5, tools=TOOLS, tool_choice=choice)
    assert writer.write("abcdefgh") == "fgh"
    assert not writer.write(writer.prompt.tags.closing + style.call)
    assert writer.reply() == ("abcde", "", {"now"})


def test_reasoning_within_the_budget_is_left_alone(style):
    writer = style(thinking_budget=5)
    assert not writer.write(f"abcd{writer.prompt.tags.closing}{style.answer}Four, or five.")
    assert writer.reply() == ("abcd", "Four, or five.", set())


def test_a_character_is_finished_first(style):
    writer = style(thinking_budget=2)
    assert writer.write("a😀b") == "b"
    writer.forced()
    assert writer.reply()[0] == "a😀"


@pytest.mark.parametrize("style", ["google-gemma-4-31B-it", "openai-gpt-oss-120b"], indirect=True)
def test_channels_share_the_budget_and_none_opens_after_it(style):
    writer = style(thinking_budget=5, tools=TOOLS)
    again = writer.prompt.tags.closing + style.answer.partition("<|channel|>")[0] + style.opening
    assert writer.write(f"abc{again}defg") == "fg"
    assert writer.write(again) in ("<|channel>thought", "analysis<|message|>")
    assert not writer.write(style.answer.partition("<|channel|>")[2] + "Four")
    assert writer.reply() == ("abcde", "Four", set())


@pytest.mark.parametrize("style", ["Qwen3.5-4B", "google-gemma-4-31B-it"], indirect=True)
def test_a_call_that_ends_the_reasoning_is_not_cut(style):
    writer = style(thinking_budget=5, tools=TOOLS)
    assert not writer.write("abc" + style.call)
    assert writer.reply() == ("abc", "", {"now"})


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("schema", [None, {"type": "array", "maxItems": 0}])
def test_the_budget_is_kept_under_speculation(load, tmp_path, special, schema):
    """The tag is one token, or one for each of its letters."""
    tokens = tiny.vocabulary([("<think>", 4), ("</think>", 4)] * special)
    target, draft = (
        tiny.random_model(tmp_path / name, tokens=tokens, template=OPENS_THINKING, noise=noise)
        for name, noise in (("target.gguf", 0), ("draft.gguf", 0.25))
    )
    model = load(target, draft)
    beyond_ascii = dict.fromkeys(range(tiny.byte_token("\x7f"), len(tokens)), -100)
    options = {"seed": 1, "max_tokens": 80, "json_schema": schema, "logit_bias": beyond_ascii}
    plain, *others = (
        finished(model.chat("Hi", thinking_budget=20, speculation=mode, **options))
        for mode in ("off", 4, "auto")
    )
    assert all(other.tokens == plain.tokens and other.stats.accepted for other in others)
    assert plain.reasoning == model.detokenize(plain.tokens[:20])
    assert model.detokenize(plain.tokens[20:]).startswith("</think>")
    assert json.loads(plain.text()) == [] if schema else len(plain.text()) > 40
    unlimited = finished(model.chat("Hi", **options))
    assert (unlimited.tokens[:20], unlimited.text()) == (plain.tokens[:20], "")
