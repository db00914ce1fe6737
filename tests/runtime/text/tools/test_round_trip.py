"""In every template, a call passes the grammar and is read back exactly if it fits its tool.

The calls are those that the template itself renders.
"""

import re

import jsonschema
import numpy as np
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from localspec.text.input import generic_tools
from localspec.text.input.default_templates import CHATML
from localspec.text.input.messages import messages_of
from localspec.text.input.processor import InputProcessor
from localspec.text.tools.call_parser import frame
from localspec_registry.library import catalog
from localspec_registry.metadata.traits import template_capabilities
from tests.support import replies, templates
from tests.support.replies import ASK

# llama.cpp's tree has no template of SmolLM2 or Gemma 3. Like these two, they know no tools.
# Qwen3.5's successors and fine-tunes, Nemotron 3.5 and Mellum have their nearest relative's.
FAMILIES = {
    **dict.fromkeys(("qwen3.8", "qwen3.6", "ornith1.5", "ornith1.0"), "Qwen3.5-4B"),
    "lfm2.5": "LFM2.5-8B-A1B",
    "nemotron3.5": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "mellum2.1": "Qwen-Qwen3-0.6B",
    "muse-glimmer": "muse-glimmer",
    "qwen3-coder": "Qwen3-Coder",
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
NOT_FOR_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts", "Qwen3-ASR", "Zyphra-ZONOS3-Mini-tts",
    "google-translategemma-4b-it", "hexgrad-Kokoro-82M-tts", "n4ze3m-tiny-voca-tts",
}  # fmt: skip
# These show no tools or no calls, or write calls in a way that cannot be enforced.
GENERIC = {
    "CohereForAI-c4ai-command-r-plus-tool_use", "GigaChat3-10B-A1.8B", "HuggingFaceTB-SmolLM3-3B",
    "Kimi-K3", "LFM2-8B-A1B", "LFM2.5-Instruct", "MiniMax-M3", "chatml",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1", "fireworks-ai-llama-3-firefunction-v2", "google-gemma-2-2b-it",
    "ibm-granite-granite-3.3-2B-Instruct", "llama-cpp-rwkv-world",
    "meetkai-functionary-medium-v3.2", "microsoft-Phi-3.5-mini-instruct",
    "openbmb-MiniCPM5-1B", "thinkingmachines-Inkling",
    "thinkingmachines-Inkling-2-Small", "upstage-Solar-Open-100B",
}  # fmt: skip
PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "start": {"type": "integer"},
        "count": {"type": "integer"},
        "mode": {"type": "string", "enum": ["read", "write"]},
        "dry": {"type": "boolean"},
        "key": {"type": "integer, string"},
        "lines": {"type": "array", "items": {"type": "integer"}},
        "headers": {"type": "object", "properties": {}},
        "span": {
            "type": "object",
            "properties": {"from": {"type": "integer"}, "to": {"type": "integer"}},
            "required": ["from", "to"],
        },
    },
    "required": ["path", "start"],
}
TOOLS = [
    {"name": name, "description": "Edits.", "parameters": PARAMETERS}
    for name in ("edit", "edit_all")
]
LEAST = {"path": "a", "start": 1}
GOOD = [
    {"count": 2, "start": 1, "mode": "write", "path": "é.py", "dry": False},
    {"path": "a", "start": 1290384756102938476, "lines": [-(2**63), 2**63 - 1]},
    LEAST | {"headers": {"Lang": "fi", "n": [1.5]}, "span": {"to": 2, "from": 1, "by": 3}},
    {"path": "a", "start": 2**64 - 1, "headers": {"north": 60.123456789012, "none": None}},
    LEAST | {"key": 7},
    LEAST | {"key": "007"},
    *({"start": 1, "path": text} for text in ("", "  a\n b\n", "123", "true", "[1]", "{}", "null")),
]
BAD = [
    {"path": "a"},
    {"start": 1, "count": 2},
    {"path": "a", "start": "one"},
    {"path": "a", "start": 1.5},
    LEAST | {"mode": "erase"},
    LEAST | {"dry": 1},
    LEAST | {"lines": ["x"]},
    LEAST | {"span": {"from": 1}},
]
STRICT = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}\\d$"},
        "day": {"type": "string", "format": "date"},
        "note": {"type": ["string", "null"], "minLength": 2, "maxLength": 5},
        "id": {"type": "integer", "minimum": 2**62, "maximum": 2**62 + 9},
        "share": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["code", "day", "note", "id", "share", "pets"],
    "additionalProperties": False,
    "$defs": {
        "pet": {
            "type": "object",
            "properties": {"kind": {"enum": ["cat", 3, None]}, "name": {"type": "string"}},
            "required": ["kind"],
            "additionalProperties": False,
        }
    },
}
QUICK = {"chatml", *(FAMILIES[family] for family in ("qwen3", "qwen3.5", "gemma4", "gpt-oss"))}
NAMES = sorted({*templates.collection(), "chatml"} - NOT_FOR_CHAT)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES],
)
def model(request, tmp_path_factory):
    with replies.speaker(request.param, tmp_path_factory.mktemp("template")) as speaker:
        speaker.name = request.param
        yield speaker


def calling(*arguments, name="edit_all", **message):
    calls = [
        {"id": f"call_{n}", "function": {"name": name, "arguments": each}}
        for n, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in calls]
    return [*ASK, {"role": "assistant", "tool_calls": calls, **message}, *results]


def written(model, *arguments, name="edit_all", **options):
    """What the template renders for these calls, after any reasoning that the prompt asks for."""
    options = {"tools": TOOLS, "think": False} | options
    prompt = model.prompt(**options)
    format = prompt.parser_params.tools.format
    text = model.rendered(calling(*arguments, name=name), **options).rpartition("Fix it.")[2]
    heads = frame(*format.heads).whole.finditer(text)
    text = text[next(found.start() for found in heads if name in found[0]) :].partition("Done.")[0]
    if '"id"' not in format.closing:  # Apriel's template adds one once the call has a result.
        text = re.sub(r', "id": "\w+"', "", text)
    ends = [model.spelled([token]) for token in model.tokenizer.end_tokens]
    text = re.split("|".join(map(re.escape, [*ends, *prompt.stops])), text)[0]
    if closings := list(frame(format.closing or "}").whole.finditer(text)):
        text = text[: closings[-1].end()]
    tags = model.prompts._caps.tags
    closed = tags and model.spelled(prompt.tokens).endswith(tags.closing)
    if prompt.thinking or (options["think"] and prompt.tags and model.reasons):
        text = f"{'' if prompt.thinking else tags.opening}Hmm{tags.closing}{format.anchor}{text}"
    elif closed:
        text = format.anchor + text
    return text


def test_the_format_is_the_templates_own_where_that_can_be_enforced(model):
    """docs/tools.md gives the counts."""
    awkward = {"a": {"type": "array"}, "b": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
    for tools in TOOLS, [{"name": "f"}], [{"name": "f", "parameters": {"properties": awkward}}]:
        format = model.prompt(tools=tools).parser_params.tools.format
        assert (format == generic_tools.FORMAT) == (model.name in GENERIC)


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("choice", ["auto", "required", "edit_all"])
def test_a_call_round_trips_under_each_tool_choice(model, choice, think):
    options = {"tools": TOOLS, "tool_choice": choice, "think": think}
    prompt = model.prompt(**options)
    assert think or not prompt.thinking
    closed = prompt.tags and model.spelled(prompt.tokens).rstrip().endswith(prompt.tags.closing)
    spellings = [special.spelling for special in model.tokenizer.specials]
    model.reasons = prompt.tags and not closed and prompt.tags.opening.startswith(tuple(spellings))
    reply = written(model, GOOD[0], **options)
    read = model.read(reply, **options)
    assert (read.calls, read.text.strip(), read.notices) == ([("edit_all", GOOD[0])], "", [])
    assert read.reasoning.strip() == "Hmm" * ("Hmm" in reply)
    if choice != "auto" and not prompt.thinking:
        others = np.array([model.tokenizer.eos, *model.tokenizer.encode("W")])
        assert not model.constraint(**options).allows(others).any()


def test_arguments_arrive_exactly(model):
    for arguments in GOOD:
        read = model.read(written(model, arguments), tools=TOOLS, think=False)
        [(name, found)] = read.calls
        assert (name, found, read.text) == ("edit_all", arguments, "")
        assert {key: type(value) for key, value in found.items()} == {
            key: type(value) for key, value in arguments.items()
        }


def test_a_call_that_does_not_fit_cannot_be_written(model):
    for reply in written(model, LEAST, name="erase"), *(written(model, each) for each in BAD):
        assert not model.allows(reply, tools=TOOLS, think=False), reply
        read = model.read(reply, tools=TOOLS, think=False, constrained=False)
        assert not read.calls
        assert read.invalid or "erase" in read.text
    assert not model.allows(written(model, LEAST | {"other": 1}), tools=TOOLS, think=False)


def test_several_calls_only_where_they_are_allowed(model):
    reply = written(model, LEAST, GOOD[0])
    several = "write" in reply
    read = model.read(reply, tools=TOOLS, think=False)
    assert [arguments for _, arguments in read.calls] == [LEAST, GOOD[0]][: 1 + several]
    assert model.allows(reply, tools=TOOLS, think=False, parallel_tool_calls=False) != several


@pytest.mark.parametrize("seed", range(2))
def test_whatever_a_strict_grammar_allows_is_valid(model, seed):
    tool = {"name": "adopt", "parameters": STRICT, "strict": True}
    options = {"tools": [tool], "tool_choice": "adopt", "think": False}
    read = model.read(model.wander(seed, **options), **options)
    assert (read.invalid, read.text.strip()) == ([], "")
    [(_, arguments)] = read.calls
    jsonschema.validate(arguments, STRICT, format_checker=jsonschema.FormatChecker(["date"]))


def test_a_call_that_is_cut_anywhere_is_invalid_or_whole(model):
    tokens = model.tokenizer.encode(reply := written(model, LEAST), True)
    named = len(model.tokenizer.encode(reply[: reply.rindex("path")], True))
    for count in range(named, len(tokens), 3):
        read = model.read(tokens[:count], tools=TOOLS, think=False, ends=False, constrained=False)
        assert read.calls == [("edit_all", LEAST)] * (1 - len(read.invalid))
        assert not read.text


@pytest.mark.parametrize("think", [False, True])
def test_a_reply_calls_or_follows_its_schema(model, think):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    options = {"tools": TOOLS, "json_schema": schema, "think": think}
    model.reasons = False
    reply = written(model, LEAST, **options)
    assert model.read(reply, **options).calls == [("edit_all", LEAST)]
    prompt = model.prompt(**options)
    start = f"Hmm{prompt.tags.closing}" if prompt.thinking else ""
    start = model.tokenizer.encode(start, True) + list(prompt.answer_opening)
    answer = '{"name": "<tool_call>\\n{\\"name\\": \\"edit\\", \\"arguments\\": {}}"}'
    read = model.read(start + model.prompts.tokenize(answer), **options)
    assert (read.text.strip(), read.calls, read.invalid) == (answer, [], [])
    for other in "Four", '{"name": 4}':
        assert not model.allows(start + model.tokenizer.encode(other), **options)


@pytest.mark.parametrize("reasoning", ["", "Hmm"])
@pytest.mark.parametrize("count", [1, 2])
def test_text_beside_a_call_reaches_the_model(model, reasoning, count):
    chat = calling(*[LEAST] * count, content="Let me look.", reasoning_content=reasoning)
    later = [{"role": "assistant", "content": "Fixed."}, {"role": "user", "content": "Why?"}]
    for messages in chat, chat + later:
        text = model.rendered(messages, tools=TOOLS)
        assert (text.count("Let me look."), text.count("Done.")) == (1, count)


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_reply_goes_on_from_its_reasoning_or_its_answer(model, tools):
    caps, options = model.prompts._caps, {"tools": tools}
    in_reasoning = [*ASK, {"role": "assistant", "content": "", "reasoning_content": "Hmmm"}]
    in_answer = [*ASK, in_reasoning[-1] | {"content": "It"}]
    assert model.rendered(in_answer, **options).endswith("It")
    assert model.read(" is.", in_answer, **options).text == " is."
    assert "Hmmm" not in model.rendered(in_answer, think=False, **options)
    reasons = caps.tags or model.name.startswith("muse")
    if not reasons or (tools and caps.answer_opening and model.name in GENERIC):
        assert model.rendered(in_reasoning, **options) == model.rendered(**options)
        return
    cut, whole = (model.rendered(chat, **options) for chat in (in_reasoning, in_answer))
    assert cut.endswith("Hmmm")
    assert whole.startswith(cut)
    read = model.read(f"\nNext{whole.removeprefix(cut)} is.", in_reasoning, **options)
    assert (read.reasoning.rstrip(), read.text.lstrip(), read.notices) == ("\nNext", "It is.", [])


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("qwen3", "assistant\n<think>\nHmmm\n</think>\n\nIt"),
        ("qwen3.5", "assistant\n<think>\nHmmm\n</think>\n\nIt"),
        ("gemma4", "model\n<|channel>thought\nHmmm<channel|>It"),
        (
            "gpt-oss",
            "<|start|>assistant<|channel|>analysis<|message|>Hmmm<|end|>"
            "<|start|>assistant<|channel|>final<|message|>It",
        ),
    ],
)
def test_a_begun_reply_is_written_as_llama_cpp_writes_it(family, ending, tmp_path):
    begun = {"role": "assistant", "content": "It", "reasoning_content": "Hmmm"}
    with replies.speaker(FAMILIES[family], tmp_path) as model:
        assert model.rendered([*ASK, begun]).endswith(ending)


def test_a_speakers_name_reaches_the_model(model):
    roles = "system", "user", "user", "assistant", "user"
    names = "Host", "Aino", "Bashir", "Critic", "Aino"
    chat = [{"role": r, "name": n, "content": "Hi"} for r, n in zip(roles, names, strict=True)]
    assert sorted(re.findall(r"(Host|Aino|Bashir|Critic): Hi", model.rendered(chat))) == sorted(
        names
    )


def test_every_family_of_the_catalog_is_tried():
    assert {e.family for e in catalog.entries() if e.kind == "text"} <= FAMILIES.keys()
    assert set(FAMILIES.values()) <= set(NAMES)


def test_the_catalog_has_the_capabilities_that_the_templates_show():
    known = templates.collection() | {"chatml": CHATML}
    # SmolLM2 1.7B was trained to read its tools in the system prompt.
    for family in FAMILIES.keys() - {"smollm2"}:
        shown = template_capabilities(known[FAMILIES[family]])
        assert list(catalog.find(family)[0].capabilities) == shown, family


@pytest.mark.parametrize("name", sorted(set(FAMILIES.values())))
def test_a_plain_chat_is_what_the_template_writes_when_given_only_messages(name, tmp_path):
    template = (templates.collection() | {"chatml": CHATML})[name]
    template = template.replace("strftime_now(", "(")  # The date is then its own format.
    chat = [*ASK, {"role": "assistant", "content": "Four"}, {"role": "user", "content": "Why?"}]
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    # Only transformers knows the tag that marks the text to train on.
    plain = re.sub(r"(\{%-? )generation", r"\1if true", template).replace("endgeneration", "endif")
    with templates.tokenizer(templates.vocabulary_file(tmp_path / "v.gguf", template)) as tokenizer:
        tokens = (
            InputProcessor(tokenizer, template, 100_000).chat(messages_of(chat, None), None).tokens
        )
        assert b"".join(map(tokenizer.piece, tokens)).decode() == jinja.from_string(plain).render(
            messages=chat,
            add_generation_prompt=True,
            bos_token="<s>",
            eos_token=tokenizer.piece(tokenizer.eos).decode(),
            strftime_now=True,
        )
