"""What a template writes for a call must pass its grammar, and be read back as that call."""

import contextlib
import itertools
import json

import numpy as np
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from localspec import LocalspecError, Notice, Reasoning, Text, ToolCallPiece
from localspec.options import request_options
from localspec.passes.context import shared_length
from localspec.sampling.constraint import constraint_for
from localspec.text.messages import messages_of
from localspec.text.prompts import Prompts
from localspec.text.stream import TextStream
from localspec.text.template import CHATML
from localspec_registry import catalog
from tests.support import templates

# llama.cpp's tree has no template of SmolLM2 or Gemma 3. Like these two, they know no tools.
FAMILIES = {
    "smollm2": "chatml",
    "qwen2.5": "Qwen-Qwen2.5-7B-Instruct",
    "qwen2.5-coder": "Qwen-Qwen2.5-7B-Instruct",
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwen3.5": "Qwen3.5-4B",
    "llama3.1": "meta-llama-Llama-3.1-8B-Instruct",
    "llama3.2": "meta-llama-Llama-3.2-3B-Instruct",
    "gemma3": "google-gemma-2-2b-it",
    "gemma4": "google-gemma-4-31B-it",
    "gpt-oss": "openai-gpt-oss-120b",
    "r1-distill-qwen": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
}
KNOWN_TO_FAIL = {
    "Apertus-8B-Instruct", "Apriel-1.6-15b-Thinker-fixed",
    "CohereForAI-c4ai-command-r-plus-tool_use", "GigaChat3-10B-A1.8B", "Kimi-K2-Instruct",
    "Kimi-K2-Thinking", "Kimi-K3", "LFM2-8B-A1B", "LFM2.5-VL", "MiniMaxAI-MiniMax-Music3-tts",
    "Qwen3-ASR", "Reka-Edge", "Zyphra-ZONOS3-Mini-tts", "google-translategemma-4b-it",
    "hexgrad-Kokoro-82M-tts", "llama-cpp-rwkv-world", "llm-jp-llm-jp-4.1-8b-thinking",
    "moonshotai-Kimi-K2", "muse-glimmer", "muse-spark", "n4ze3m-tiny-voca-tts", "tencent-Hy3",
    "thinkingmachines-Inkling", "thinkingmachines-Inkling-2-Small", "unsloth-Apriel-1.5",
    "unsloth-mistral-Devstral-Small-2507",
}  # fmt: skip
PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "lines": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["path"],
}
TOOLS = [
    {"name": name, "description": "Edits.", "parameters": PARAMETERS}
    for name in ("edit", "edit_all")
]
ARGUMENTS = {"path": 'a "é".py\nb', "lines": [1, 20]}
ASK = [{"role": "user", "content": "Fix it."}]


def written(prompts, tokenizer, prompt, options, turn):
    """The tokens that the template gives the assistant's `turn`, as a reply to `prompt`."""
    follows = {"role": "tool" if "tool_calls" in turn else "user", "content": "Done."}
    chat = messages_of(
        [*ASK, {"role": "assistant", "reasoning_content": "Hmm", **turn}, follows], None
    )
    later = prompts.chat(chat, None, options).tokens
    shared = shared_length(prompt.tokens, later)
    reply = itertools.takewhile(lambda token: token not in tokenizer.end_tokens, later[shared:])
    text = b"".join(map(tokenizer.piece, reply)).decode()
    text = "".join(text.partition("Four")[:2])
    for stop in prompt.stops:
        text = text.partition(stop)[0]
    if not (tags := prompts._style.tags):
        return tokenizer.encode(text, True)
    if tags.closing in text:
        text = text.partition(tags.closing)[2].lstrip("\n")
    elif not prompt.thinking:
        return tokenizer.encode(text, True)
    opening = "" if prompt.thinking else tags.opening
    # Apart, since a token that ends the tag and starts the answer is one that no grammar sees.
    thought = tokenizer.encode(f"{opening}Hmm{tags.closing}" * options["think"], True)
    return thought + tokenizer.encode(text, True)


def read(tokenizer, prompt, options, tokens):
    """The reply's reasoning, text and calls. Every token must pass the grammar, and the end."""
    constraint, stream, events = (
        constraint_for(options, tokenizer, prompt),
        TextStream(tokenizer, prompt, ()),
        [],
    )
    for at, token in enumerate([*tokens, tokenizer.eos]):
        if constraint:
            assert constraint.allows(np.array([token]))[0], b"".join(
                map(tokenizer.piece, tokens[: at + 1])
            )
            constraint.accept(token)
        events += stream.feed(token, "target") if at < len(tokens) else stream.flush(True)
    assert not any(type(event) is Notice for event in events)
    pieces = itertools.groupby(
        (e for e in events if type(e) is ToolCallPiece), lambda e: (e.id, e.name)
    )
    calls = [(name, json.loads("".join(p.arguments for p in own))) for (_, name), own in pieces]
    thought, text = (
        "".join(e.text for e in events if type(e) is kind) for kind in (Reasoning, Text)
    )
    return thought.strip(), text.strip(), calls


def passes_twice(tokenizer, prompt, options, tokens):
    with contextlib.suppress(AssertionError):
        return len(read(tokenizer, prompt, options, tokens)[2]) > 1
    return False


def round_trip(template, path):
    with templates.tokenizer(path) as tokenizer:
        prompts = Prompts(tokenizer, template, 100_000)
        call = {"id": "call_1", "function": {"name": "edit_all", "arguments": ARGUMENTS}}
        for choice, think in itertools.product(
            ("auto", "required", "edit_all", "none"), (True, False)
        ):
            options = request_options({"tools": TOOLS, "tool_choice": choice, "think": think})
            prompt = prompts.chat(messages_of(ASK, None), None, options)
            assert think or not prompt.thinking
            turn = {"content": "Four"} if choice == "none" else {"tool_calls": [call]}
            tokens = written(prompts, tokenizer, prompt, options, turn)
            thought = "Hmm" * (b"Hmm" in b"".join(map(tokenizer.piece, tokens)))
            wanted = ("Four", []) if choice == "none" else ("", [("edit_all", ARGUMENTS)])
            assert read(tokenizer, prompt, options, tokens) == (thought, *wanted), (choice, think)
            if choice == "edit_all" and not think:
                twice = {"tool_calls": [call, call | {"id": "call_2"}]}
                with contextlib.suppress(LocalspecError):  # Some templates take only one.
                    tokens = written(prompts, tokenizer, prompt, options, twice)
                assert not passes_twice(tokenizer, prompt, options, tokens)
            if choice in ("required", "edit_all") and not prompt.thinking:
                others = np.array([tokenizer.eos, *tokenizer.encode("W")])
                assert not constraint_for(options, tokenizer, prompt).allows(others).any()


def test_every_family_of_the_catalog_is_tried():
    assert {entry.family for entry in catalog.entries()} <= FAMILIES.keys()


@pytest.mark.parametrize("name", sorted(set(FAMILIES.values())))
def test_a_family_of_the_catalog(name, tmp_path):
    template = (templates.collection() | {"chatml": CHATML})[name]
    round_trip(template, templates.vocabulary_file(tmp_path / "v.gguf", template))


@pytest.mark.slow
def test_the_whole_collection(tmp_path):
    """docs/tools.md gives the count."""
    failed = set()
    for name, template in templates.collection().items():
        try:
            round_trip(template, templates.vocabulary_file(tmp_path / f"{name}.gguf", template))
        except (AssertionError, LocalspecError):
            failed.add(name)
    assert failed == KNOWN_TO_FAIL


@pytest.mark.parametrize("name", sorted(set(FAMILIES.values())))
def test_a_plain_chat_is_what_the_template_writes_when_given_only_messages(name, tmp_path):
    template = (templates.collection() | {"chatml": CHATML})[name]
    template = template.replace("strftime_now(", "(")  # The date is then its own format.
    chat = [*ASK, {"role": "assistant", "content": "Four"}, {"role": "user", "content": "Why?"}]
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    with templates.tokenizer(templates.vocabulary_file(tmp_path / "v.gguf", template)) as tokenizer:
        tokens = Prompts(tokenizer, template, 100_000).chat(messages_of(chat, None), None).tokens
        assert b"".join(map(tokenizer.piece, tokens)).decode() == jinja.from_string(
            template
        ).render(
            messages=chat,
            add_generation_prompt=True,
            bos_token="<s>",
            eos_token=tokenizer.piece(tokenizer.eos).decode(),
            strftime_now=True,
        )
