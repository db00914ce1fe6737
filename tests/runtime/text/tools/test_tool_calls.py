import json
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import localspec
from localspec import InvalidToolCall, ToolCallPiece
from localspec.api.model import engine_of
from localspec.options import request_options
from localspec.text.input.default_templates import CHATML
from localspec.text.input.messages import messages_of
from localspec.text.tools.tool_set import tool_set_of
from tests.support import templates, tiny
from tests.support.calling import calling_model

QWEN = templates.collection()["Qwen-Qwen3-0.6B"]
MARKS = dict.fromkeys(("<think>", "</think>", "<tool_call>", "</tool_call>"), 4)


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def paint(colour: Literal["red", "blue"], coats: int, dry: bool):
    return "Done"


def random_model(load, folder, name):
    template = templates.collection()[name]
    options = {"template": template, "tokens": templates.vocabulary(template), "context": 8192}
    return load(tiny.random_model(folder / "m.gguf", **options))


@pytest.fixture
def caller(load, tmp_path):
    path = calling_model(tmp_path / "m.gguf")
    return load(path, path)


def test_a_call_streams_with_speculation_on(caller):
    reply = caller.chat("Add", tools=[add], speculation=3)
    [call] = reply.tool_calls
    assert (call.name, call.arguments, reply.text()) == ("add", {"a": 2, "b": 3}, "")
    pieces = [event for event in reply.events() if type(event) is ToolCallPiece]
    assert len(pieces) > 1
    assert {(piece.index, piece.id, piece.name) for piece in pieces} == {(0, call.id, "add")}
    assert reply.finish_reason == "tool_calls"
    assert reply.stats.from_draft == reply.stats.accepted >= 3


def test_a_call_that_is_cut_short_is_no_call(caller):
    reply = caller.chat("Add", tools=[add], max_tokens=3)
    assert (reply.tool_calls, reply.finish_reason, reply.text()) == ([], "length", "")
    [cut] = reply.invalid_tool_calls
    assert (cut.name, cut.arguments.strip()) == ("add", '{"a": 2,')
    assert reply.message == {"role": "assistant", "content": f"add({cut.arguments})"}


@pytest.mark.parametrize(
    ("schema", "value", "told"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 1], "unique"),
        ({"type": "integer", "multipleOf": 7}, 15, "at $.a, 15 is not a multiple of 7"),
        ({"type": "number", "maximum": 0.5}, 0.75, "maximum"),
        ({"type": "integer", "multipleOf": 7}, 14, None),
    ],
)
def test_what_the_grammar_lets_pass_is_checked_afterwards(load, tmp_path, schema, value, told):
    model = load(calling_model(tmp_path / "m.gguf", arguments={"a": value}))
    reply = model.chat("Add", tools=[{"name": "add", "parameters": {"properties": {"a": schema}}}])
    assert [call.arguments for call in reply.tool_calls] == ([] if told else [{"a": value}])
    assert [told in call.reason for call in reply.invalid_tool_calls] == [True] * bool(told)
    assert reply.finish_reason == ("stop" if told else "tool_calls")


def test_an_invalid_call_is_marked_before_the_next_one_begins(load, tmp_path):
    first, second = (
        f'<tool_call>\n{{"name": "f", "arguments": {{"a": [1, {n}]}}}}\n</tool_call>'
        for n in (1, 2)
    )
    model = load(tiny.scripted_model(tmp_path / "m.gguf", [first, f"\n{second}"], context=2000))
    tool = {"name": "f", "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    reply = model.chat("Go", tools=[tool])
    kinds = ToolCallPiece, InvalidToolCall
    order = [(type(event), event.index) for event in reply.events() if type(event) in kinds]
    assert list(dict.fromkeys(order)) == [(kinds[0], 0), (kinds[1], 0), (kinds[0], 1)]
    assert order == sorted(order, key=lambda each: (each[1], kinds.index(each[0])))
    assert [call.arguments for call in reply.tool_calls] == [{"a": [1, 2]}]
    assert reply.message["content"] == 'f({"a": [1, 1]})'
    assert len(reply.message["tool_calls"]) == 1


def test_a_native_call_comes_after_reasoning_and_text(load, tmp_path):
    pieces = ["<think>", "Hmm", "</think>", "\n\nSure.\n", "<tool_call>"]
    pieces += ['\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n', "</tool_call>"]
    path = tiny.scripted_model(
        tmp_path / "m.gguf", pieces, special=MARKS, template=QWEN, context=2000
    )
    model = load(path, path)
    reply = model.chat("Add", tools=[add], speculation=4)
    assert [call.arguments for call in reply.tool_calls] == [{"a": 1, "b": 2}]
    assert (reply.reasoning, reply.text().strip()) == ("Hmm", "Sure.")
    assert model.capabilities == {"tools", "thinking"}


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_calls_may_be_parallel(load, tmp_path, parallel, count):
    first, second = (
        f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}, "b": 0}}}}\n</tool_call>'
        for a in (1, 2)
    )
    model = load(tiny.scripted_model(tmp_path / "m.gguf", [first, f"\n{second}"], context=2000))
    calls = model.chat("Add", tools=[add], parallel_tool_calls=parallel).tool_calls
    assert [call.arguments["a"] for call in calls] == [1, 2][:count]
    assert len({call.id for call in calls}) == count


@pytest.mark.parametrize(
    "name",
    [
        "google-gemma-2-2b-it",
        "Qwen-Qwen3-0.6B",
        "Qwen3.5-4B",
        "google-gemma-4-31B-it",
        "openai-gpt-oss-120b",
    ],
)
@pytest.mark.slow
def test_a_forced_call_of_a_random_model_is_valid(load, tmp_path, name):
    model = random_model(load, tmp_path, name)
    choice = {"type": "function", "function": {"name": "paint"}}
    options = {"tools": [add, paint], "tool_choice": choice, "think": False}
    [schema] = tool_set_of(request_options(options)).allowed
    # A random model would not end of itself, where the grammar lets it go on.
    ends = {special.token: 100 for special in engine_of(model).tokenizer.specials}
    reply = model.chat("Hi", seed=1, max_tokens=500, logit_bias=ends, **options)
    [call] = reply.tool_calls
    jsonschema.validate(call.arguments, schema["function"]["parameters"])
    assert (call.name, reply.text(), reply.finish_reason) == ("paint", "", "tool_calls")


@pytest.mark.parametrize("schema", [True, {"items": True}, {"anyOf": [{"$ref": "#"}, {}]}])
def test_schemas_are_accepted_as_their_generators_write_them(caller, schema):
    tool = {"name": "add", "parameters": {"properties": {"a": {}, "b": {}, "c": schema}}}
    assert caller.chat("Add", tools=[tool]).tool_calls


def test_a_conversation_runs_functions_and_prefills_only_what_is_new(caller):
    talk = caller.conversation(tools=[add])
    reply = talk.run("Add")
    assert (reply.text(), reply.finish_reason) == ("It is five.", "stop")
    _, called, result, answer = talk.messages
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"a": 2, "b": 3}
    assert result == {"role": "tool", "content": "5", "tool_call_id": called["tool_calls"][0]["id"]}
    assert answer == {"role": "assistant", "content": "It is five."}
    assert reply.stats.cached_tokens > 0.7 * reply.stats.prompt_tokens


def test_a_pydantic_class_is_run_like_a_function(caller):
    talk = caller.conversation(tools=[pydantic.create_model("add", a=(int, ...), b=(float, ...))])
    talk.run("Add")
    assert talk.messages[2]["content"] == '{"a":2,"b":3.0}'


def test_rounds_are_bounded(load, tmp_path):
    model, sums = load(calling_model(tmp_path / "m.gguf", template=CHATML)), []

    def add(a: int, b: int):
        sums.append(a + b)

    assert model.conversation(tools=[add]).run("Add", rounds=2).finish_reason == "tool_calls"
    assert sums == [5, 5]


def test_the_model_is_told_of_bad_arguments_and_the_caller_of_a_failure(caller):
    def add(a: Annotated[int, pydantic.Field(multiple_of=7)], b: int): ...

    talk = caller.conversation(tools=[add])
    talk.run("Add")
    assert "2 is not a multiple of 7" in talk.messages[2]["content"]
    assert talk.messages[3]["content"] == "It is five."

    def add(a: int, b: int):
        return a / 0

    with pytest.raises(ZeroDivisionError):
        talk.run("Add", tools=[add])


def test_results_can_be_given_by_hand(caller):
    talk = caller.conversation(
        tools=[{"name": "add", "parameters": {"additionalProperties": True}}]
    )
    [call] = talk.send("Add").tool_calls
    with pytest.raises(localspec.OptionError, match=call.id):
        talk.answer({"other": 5})
    assert talk.answer({call.id: {"sum": 5}}).text() == "It is five."
    assert talk.messages[2]["content"] == '{"sum":5}'


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",
        "meta-llama-Llama-3.1-8B-Instruct",
        "openai-gpt-oss-120b",
        "google-gemma-2-2b-it",
    ],
)
def test_every_string_stays_text(load, tmp_path, name):
    model, template = random_model(load, tmp_path, name), templates.collection()[name]
    tokens = templates.vocabulary(template)

    def markup(text):
        parameters = {"properties": {text: {"enum": [text], "description": text}}}
        call = {"id": text, "function": {"name": text, "arguments": {text: [text]}}}
        chat = [
            {"role": "user", "content": text},
            {"role": "assistant", "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        options = request_options(
            {"tools": [{"name": "f", "description": text, "parameters": parameters}]}
        )
        prompt = engine_of(model).prompts.chat(messages_of(chat, text), None, options)
        assert text in model.detokenize(prompt.tokens)
        assert "\ufdd0" not in prompt.grammar.text
        return [token for token in prompt.tokens if tokens[token][1] == 3]

    assert markup("".join(templates.markers(template))) == markup("harmless")


@pytest.mark.parametrize("name", ["meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b"])
@pytest.mark.parametrize("ids", [("a", "b"), ("", "")])
def test_a_template_that_takes_one_call_gets_several_in_turn(load, tmp_path, name, ids):
    model = random_model(load, tmp_path, name)
    calls = [
        {"id": id, "function": {"name": "add", "arguments": {"a": f"Call{n}"}}}
        for n, id in enumerate(ids)
    ]
    results = [
        {"role": "tool", "tool_call_id": id, "content": f"Result{n}"} for n, id in enumerate(ids)
    ]
    chat = [{"role": "user", "content": "Add"}, {"role": "assistant", "tool_calls": calls}]
    chat += reversed(results) if all(ids) else results
    text = model.detokenize(engine_of(model).prompts.chat(messages_of(chat, None), None).tokens)
    assert re.findall(r"(?:Call|Result)\d", text) == ["Call0", "Result0", "Call1", "Result1"]


def test_a_result_without_its_call_is_not_lost_in_silence(load, tmp_path):
    model = random_model(load, tmp_path, "google-gemma-4-31B-it")
    with pytest.raises(localspec.OptionError, match="must follow"):
        model.chat([{"role": "user", "content": "Add"}, {"role": "tool", "content": "5"}])


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"tools": [{"type": "web_search"}]}, "needs a function with a name"),
        ({"tools": [lambda a: a]}, "name has up to"),
        ({"tools": [add, add]}, "same name"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "object"),
        ({"tools": [{"name": "f", "parameters": {"const": float("nan")}}]}, "not JSON"),
        ({"tools": [add], "tool_choice": "sub"}, "auto, none, required, add"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"name": "f", "strict": "yes"}]}, "strict must be"),
    ],
)
def test_bad_tools_are_refused(load, files, options, told):
    with pytest.raises(localspec.OptionError, match=told):
        load(files["target"]).chat("Hi", **options)


def test_an_agents_turn_repeats_all_that_came_before(load, tmp_path):
    edit = {"path": "é.py", "text": 'print("a\\tb")\n' * 5, "lines": [1, 2], "more": {"x": None}}
    model = load(calling_model(tmp_path / "m.gguf", "edit", edit, template=CHATML, context=8192))
    talk = model.conversation(
        "Be careful.", tools=[{"name": "edit", "parameters": {"additionalProperties": True}}]
    )
    reply = talk.send("Edit")
    for _ in range(2):
        results = {call.id: "Done" for call in reply.tool_calls}
        generated = model.detokenize(reply.tokens)
        chat, before = talk.messages, reply.stats.prompt_tokens
        reply = talk.answer(results)
        reply.text()
        # The script's long tokens are not those of the tokenizer, so only the text can agree.
        prompt = engine_of(model).prompts.chat(messages_of([*chat, talk.messages[-2]], None), None)
        assert f"assistant\n{generated}<|im_end|>" in model.detokenize(prompt.tokens)
        assert reply.stats.cached_tokens >= before
