"""What a tool's schema means in each syntax, and the ways in which models depart from templates."""

import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import localspec
from tests.support import replies

QUOTE = '<|"|>'


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


def tagged(arguments):
    texts = ((k, v if isinstance(v, str) else json.dumps(v)) for k, v in arguments.items())
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts)


def python(arguments):
    return ", ".join(f"{key}={json.dumps(value)}" for key, value in arguments.items())


WRITERS = {
    "chatml": lambda a: f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': a})}\n</tool_call>",
    "Qwen3.5-4B": lambda a: f"<tool_call>\n<function=f>\n{tagged(a)}</function>\n</tool_call>",
    "google-gemma-4-31B-it": lambda a: f"<|tool_call>call:f{gemma(a)}<tool_call|>",
    "LFM2.5-8B-A1B": lambda a: f"<|tool_call_start|>[f({python(a)})]<|tool_call_end|>",
}


@pytest.fixture(scope="module", params=WRITERS)
def model(request, tmp_path_factory):
    with replies.speaker(request.param, tmp_path_factory.mktemp("template")) as speaker:
        speaker.write = WRITERS.get(request.param)
        yield speaker


def only(*names):
    return pytest.mark.parametrize("model", names, indirect=True)


def offering(schema, strict=False, **root):
    parameters = {"properties": {"a": schema}, **root}
    return {"tools": [{"name": "f", "parameters": parameters, "strict": strict}], "think": False}


def pet(kind, **more):
    return {"type": "object", "properties": {"kind": {"const": kind}, **more}, "required": ["kind"]}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
MANY = [f"k{n}" for n in range(12)]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"pattern": "^a|b$"}, ["ax", "xb"], ["xa", "bx"]),
        (STRING | {"format": "date-time"}, ["2024-02-29T10:00:00Z"], ["2024-02-30T10:00:00Z"]),
        (STRING | {"format": "ipv6"}, ["::1", "1:2:3:4:5:6:7:8", "fe80::"], ["1::2::3", "1:2"]),
        (STRING | {"format": "path", "maxLength": 2}, ["é/"], ["abc"]),
        (STRING | {"minLength": 1, "maxLength": 10**6}, ["a\n</p\n\n</parameter>."], [""]),
        ({"enum": [1290384756102938476, "1a"]}, [1290384756102938476, "1a"], [1290384756102938477]),
        ({"enum": [2.0, "x"]}, [2, 2.0], [3]),
        ({"const": {"x": [1, "y"], "z": None}}, [{"z": None, "x": [1, "y"]}], [{"x": [1, "y"]}]),
        (INTEGER | {"maximum": 2**63 - 1}, [2**63 - 1, -(2**64)], [2**63]),
        (INTEGER | {"multipleOf": 7, "exclusiveMinimum": 0}, [7, 70], [0, 15]),
        ({"type": "number", "minimum": 0, "maximum": 1}, [0, 1, 0.25, 1e-7], [-0.5, 1.5]),
        ({"anyOf": [STRING, INTEGER | {"minimum": 10}]}, ["5", 50, "1.5"], []),
        ({"type": ["string", "null"]}, [None, "12", "nulls", " null"], []),
        ({"allOf": [pet("cat"), {"required": ["b"]}]}, [{"b": 1, "kind": "cat"}], [{"b": 1}]),
        (
            {"oneOf": [pet("cat", lives=INTEGER), pet("dog", lives={"type": "null"})]},
            [{"lives": 9, "kind": "cat"}, {"lives": None, "kind": "dog"}],
            [{"lives": 9, "kind": "dog"}],
        ),
        ({"type": "array", "items": {"$ref": "#"}}, [[{"a": [{}]}]], [[{"b": 1}], [1]]),
        (
            {"type": "array", "prefixItems": [STRING, INTEGER], "items": False, "minItems": 1},
            [["x"], ["x", 1]],
            [[], [1], ["x", 1, 2]],
        ),
        ({"type": "array", "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]], [[1], [1, 2, 3, 4]]),
        (
            {
                "type": "object",
                "patternProperties": {"^n_": INTEGER},
                "additionalProperties": STRING,
            },
            [{"n_a": 1, "s": "x"}],
            [{"n_a": "x"}, {"s": 1}],
        ),
        (
            {"type": "object", "propertyNames": {"enum": ["x", "y"]}, "maxProperties": 1},
            [{}, {"y": 1}],
            [{"z": 1}, {"x": 1, "y": 1}],
        ),
        (
            {"type": "object", "required": MANY},
            [dict.fromkeys(reversed(MANY), 0)],
            [dict.fromkeys(MANY[1:], 0)],
        ),
    ],
    ids=lambda value: json.dumps(value)[:40] if isinstance(value, dict) else "",
)
def test_a_strict_schema_is_enforced(model, schema, good, bad):
    options = offering(schema, strict=True, additionalProperties=False)
    for value in good:
        assert model.read(model.write({"a": value}), **options).calls == [("f", {"a": value})]
    for value in bad:
        assert not model.allows(model.write({"a": value}), **options), value


@only("chatml")
@settings(max_examples=25)
@given(
    st.lists(st.decimals(-30, 30, places=2), min_size=3, max_size=3), st.booleans(), st.booleans()
)
def test_bounds_are_exact(model, values, exclusive, whole):
    low, high, other = min(values[:2]), max(values[:2]) + 2, values[2]
    keywords = ("exclusiveMinimum", "exclusiveMaximum") if exclusive else ("minimum", "maximum")
    schema = dict(zip(keywords, (float(low), float(high)), strict=True))
    options = offering(schema | {"type": "integer" if whole else "number"}, strict=True)
    for value in low, high, other, low - Decimal("0.001"), high + Decimal("0.001"):
        value = Decimal(round(value)) if whole else value
        within = low < value < high if exclusive else low <= value <= high
        reply = model.write({"a": "?"}).replace('"?"', str(value + 0))
        assert model.allows(reply, **options) == within, value


@pytest.mark.parametrize(
    ("schema", "named", "value"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems", [1, 1]),
        (STRING | {"pattern": "^(?!x)"}, r"\(\?!x\)", "x"),
        (INTEGER | {"not": {"const": 1}}, "not", 1),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1),
        ({"type": "object", "minProperties": 2}, "minProperties", {"b": 1}),
    ],
)
def test_what_no_grammar_enforces_is_refused_if_strict_and_else_checked(
    model, schema, named, value
):
    with pytest.raises(localspec.GrammarError, match=f"f: it is strict.*{named}"):
        model.constraint(**offering(schema, strict=True))
    read = model.read(model.write({"a": value}), **offering(schema))
    assert (read.calls, [call.reason[:6] for call in read.invalid]) == ([], ["at $.a"])


@only("chatml")
@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "thing"}, "thing"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "#/properties/a"}, "recursion"),
        ({"anyOf": 3}, "not a valid schema"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "no arguments can fit"),
    ],
)
def test_a_broken_schema_is_named(model, schema, named):
    with pytest.raises(localspec.GrammarError, match=named):
        model.constraint(**offering(schema, required=["a"]))


@settings(max_examples=15)
@given(
    st.lists(
        st.sampled_from([*" \n\t\\\"'{}[],:=<>é😀1", "</parameter>", "true", "\\n"]), max_size=8
    )
)
def test_a_string_is_kept_exactly(model, parts):
    text = "".join(parts).replace("\n</parameter>", "")
    assert model.read(model.write({"a": text}), **offering(STRING)).calls == [("f", {"a": text})]


@only("chatml")
def test_no_comma_follows_the_last_key_that_can_come(model):
    record = {"type": "object", "propertyNames": {"enum": ["x"]}, "required": ["x"]}
    start = model.write({"a": {"x": 1, "y": 2}}).partition(' "y"')[0]
    with pytest.raises(replies.Forbidden):
        model.read(start, ends=False, **offering(record))


def test_only_a_strict_tool_holds_a_uri_to_ascii(model):
    reply, schema = model.write({"a": "https://example.org/Väinö"}), STRING | {"format": "uri"}
    assert model.allows(reply, **offering(schema))
    assert not model.allows(reply, **offering(schema, strict=True))


def test_parameters_are_only_those_listed_unless_the_schema_says_otherwise(model):
    reply = model.write({"b": 1})
    for parameters, allowed in (
        (None, False),
        ({"type": "object", "properties": {}}, False),
        ({"type": "object"}, True),
        ({"properties": {"a": STRING}, "additionalProperties": INTEGER}, True),
        ({"properties": {"a": STRING}, "required": ["b"]}, True),
    ):
        options = {"tools": [{"name": "f", "parameters": parameters}], "think": False}
        assert model.allows(reply, **options) == allowed
        assert not allowed or model.read(reply, **options).calls == [("f", {"b": 1})]


@only("google-gemma-4-31B-it")
def test_the_spelling_of_a_marker_stays_text(model):
    encode, text = model.tokenizer.encode, f"a{QUOTE}<tool_call|>b"
    before, after = model.write({"a": "?"}).split("?")
    tokens = encode(before, True) + encode(text) + encode(after, True)
    assert model.read(tokens, **offering(STRING)).calls == [("f", {"a": text})]
    read = model.read(encode(reply := model.write({"a": 1})), **offering(INTEGER))
    assert (read.text, read.calls, read.invalid) == (reply, [], [])
    assert model.read(encode(reply), tool_choice="f", **offering(INTEGER)).calls == [
        ("f", {"a": 1})
    ]


OSS, CALL = "openai-gpt-oss-120b", '{"a":"x"}'
THOUGHT = "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("model", "reply", "reasoning", "text"),
    [
        (
            OSS,
            f"{THOUGHT}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{CALL}",
            "Hmm",
            "",
        ),
        (OSS, f"<|channel|>analysis to=functions.f code<|message|>{CALL}", "", ""),
        (
            OSS,
            "<|channel|>commentary<|message|>I use to=functions.g<|end|><|start|>assistant"
            f" to=functions.f<|channel|>commentary<|message|>{CALL}",
            "",
            "I use to=functions.g",
        ),
        ("Qwen3.5-4B", "Hmm\n" + WRITERS["Qwen3.5-4B"]({"a": "x"}), "Hmm", ""),
        (
            "Qwen3.5-4B",
            "Hmm\n</think>\n\nSure.\n\n" + WRITERS["Qwen3.5-4B"]({"a": "x"}),
            "Hmm",
            "Sure.",
        ),
        (
            "Qwen-Qwen3-0.6B",
            "<think>Use <tool_call></think>"
            '<tool_call>{"name":"f","arguments":{\n "a" : "x"\n}}</tool_call>\n',
            "Use <tool_call>",
            "",
        ),
        ("Qwen3-Coder", f"<function=f>\n{tagged({'a': 'x'})}</function>\n</tool_call>", "", ""),
        (
            "google-gemma-4-31B-it",
            f'<|channel>thought\nHmm<|tool_call>call:f{{ "a": {QUOTE}x{QUOTE} }}<tool_call|>',
            "Hmm",
            "",
        ),
        ("LFM2.5-8B-A1B", "<|tool_call_start|>[f(a='x')]<|tool_call_end|>", "", ""),
        (
            "meta-llama-Llama-3.1-8B-Instruct",
            f'Like {{"name": "Bob"}}. {{"type": "function", "name": "f", "parameters": {CALL}}}',
            "",
            'Like {"name": "Bob"}.',
        ),
        (
            "deepseek-ai-DeepSeek-V4",
            'Hmm\n<#tool_calls>\n<#invoke name="f">\n<#parameter name="a" string="true">x'
            "</#parameter>\n</#invoke>\n</#tool_calls>".replace("#", "\uff5cDSML\uff5c"),
            "Hmm",
            "",
        ),
    ],
    indirect=["model"],
    ids=lambda value: value[:20],
)
def test_calls_are_parsed_as_models_write_them(model, reply, reasoning, text):
    options = offering(STRING, required=["a"]) | {"think": True}
    read = model.read(reply, **options)
    assert (read.reasoning.strip(), read.text, read.calls) == (reasoning, text, [("f", {"a": "x"})])
    assert not read.notices
    assert not model.allows(reply, **offering(INTEGER) | {"think": True})


@pytest.mark.parametrize(
    ("model", "reply", "kept"),
    [
        ("chatml", '<tool_call>\n{"name": "f", "arguments": {"a": oops}}\n</tool_call>', "oops"),
        ("chatml", '<tool_call>\n{"name": "f", "arguments": not JSON at all', "JSON at all"),
        ("chatml", '<tool_call>\n{"name": "g", "arguments": {"a": "lost?"}}', "lost?"),
        ("chatml", "<tool_call> is a tag", "<tool_call> is a tag"),
        ("chatml", WRITERS["chatml"]({"a": "x"}) + " And more.", "And more."),
        ("Qwen3.5-4B", "<tool_call>\n<function=f>\nfree words\n</function>", "free words"),
        ("google-gemma-4-31B-it", "One<channel|>Two", "Two"),
        (OSS, "<|channel|>final<|message|>One<|end|>Two", "Two"),
        (OSS, f"{THOUGHT} to=browser.search<|message|>cats<|end|>", "cats"),
    ],
    indirect=["model"],
    ids=lambda value: value[:20],
)
@pytest.mark.parametrize("ends", [True, False])
def test_nothing_that_leaves_the_format_vanishes(model, reply, kept, ends):
    read = model.read(reply, constrained=False, ends=ends, **offering(STRING))
    assert kept in "".join([*(call.arguments for call in read.invalid), read.text])


@only("chatml")
@pytest.mark.parametrize("start", ["", WRITERS["chatml"]({}) + "\n"])
def test_a_call_that_is_cut_in_its_name_is_invalid(model, start):
    read = model.read(start + '<tool_call>\n{"name": "f', ends=False, **offering(STRING))
    assert (read.text, len(read.calls)) == ("", bool(start))
    assert [(call.name, call.reason) for call in read.invalid] == [("f", "it was cut short")]
