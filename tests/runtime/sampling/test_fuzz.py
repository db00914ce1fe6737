"""No schema or grammar ends the process or hangs it."""

import contextlib
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import localspec
from localspec.backend import sandbox
from localspec.backend.grammar import matcher

CHAIN = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(20_000)} | {"d20000": {}}
DOUBLING = "".join(f'r{n} ::= r{n + 1} "a" | r{n + 1} "b"\n' for n in range(60)) + 'r60 ::= "c"'


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(matcher, "COMPILE_SECONDS", 0.3)
    monkeypatch.setattr(matcher, "TOKEN_SECONDS", 0.3)


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": {"$ref": "#/$defs/d0", "$defs": CHAIN}},
        pytest.param({"grammar": f"root ::= r0\n{DOUBLING}"}, marks=pytest.mark.slow),
        pytest.param(
            {"grammar": 'root ::= b root "x" | "y"\nb ::= c\nc ::= ""'}, marks=pytest.mark.slow
        ),
        {"grammar": 'root ::= "a" root "b" | "a" root "c" | "a" root "d"'},
    ],
    ids=["long chain", "doubling at once", "hidden left recursion", "tripling at each token"],
)
def test_it_costs_only_its_own_reply(model, hurried, options):
    counting = model.chat("Hi", grammar="root ::= " + " ".join(f'"{n}"' for n in range(50)))
    next(iter(counting))
    with pytest.raises(localspec.GrammarError, match=r"processor time|too deep"):
        model.chat("Hi", max_tokens=100, **options).text()
    assert counting.text() == "".join(map(str, range(50)))


def test_a_schema_nested_beyond_any_stack(model):
    schema = {}
    for _ in range(100_000):
        schema = {"items": schema}
    with pytest.raises(localspec.GrammarError):
        model.chat("Hi", json_schema=schema)


ATOMS = [
    '"a"',
    '"é"',
    '""',
    "[a-c]",
    "[^a]",
    "[]",
    ".",
    "root",
    "x",
    "<[9]>",
    "!<[9]>",
    "<[99999]>",
]
NOISE = [*'()[]{}|"\\<>!#\n\0', "::=", r"\U00110000", "{3,1}", "{99999999999999999999}", "\ud800"]
EXPRESSIONS = st.recursive(
    st.sampled_from(ATOMS * 8 + NOISE),
    lambda inner: st.one_of(
        st.builds("{} {}".format, inner, inner),
        st.builds("({} | {})".format, inner, inner),
        st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}", "{0,40}"])),
    ),
    max_leaves=8,
)


def fuzz_grammars(model, examples):
    @settings(max_examples=examples)
    @given(EXPRESSIONS, EXPRESSIONS)
    def attempt(root, x):
        with contextlib.suppress(localspec.GrammarError):
            reply = model.chat("Hi", grammar=f"root ::= {root}\nx ::= {x}", max_tokens=12, seed=1)
            reply.text()
            served.append(reply.finish_reason)

    served = []
    attempt()
    return served


def schemas(inner):
    lists, named = st.lists(inner, max_size=2), st.dictionaries(st.sampled_from("ab"), inner)
    numbers = st.sampled_from([-1, 0, 1, 3, 0.5, 10**9, 10**30, 1e308, "3", None])
    values = {
        "type": st.sampled_from(["object", "array", "string", "integer", "number", ["null"], 7]),
        "$ref": st.sampled_from(["#", "#/$defs/a", "#/properties/a", "#/type", ""]),
        "pattern": st.sampled_from(["^a+$", "(a*)*b", "(?=a)", "[", "a{1000}{1000}", 1]),
        "enum": st.lists(numbers, max_size=2),
        "required": st.sampled_from([["a"], ["c"], "a"]),
    }
    values |= dict.fromkeys(["items", "additionalProperties", "propertyNames"], inner)
    values |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lists)
    values |= dict.fromkeys(["properties", "patternProperties", "$defs"], named | numbers)
    values |= dict.fromkeys(["minimum", "multipleOf", "minItems", "maxLength"], numbers)
    keywords = st.lists(st.sampled_from(sorted(values)), max_size=3)
    return keywords.flatmap(lambda chosen: st.fixed_dictionaries({k: values[k] for k in chosen}))


def fuzz_schemas(model, examples):
    @settings(max_examples=examples)
    @given(schemas(st.recursive(st.booleans() | st.just({"type": "null"}), schemas, max_leaves=5)))
    def attempt(schema):
        with contextlib.suppress(localspec.GrammarError):
            reply = model.chat("Hi", json_schema=schema, max_tokens=24, seed=1)
            text = reply.text()
            served.append(reply.finish_reason)
            # The validator never ends on a schema that refers to itself.
            with contextlib.suppress(jsonschema.SchemaError):
                if reply.finish_reason == "stop" and "$ref" not in json.dumps(schema):
                    jsonschema.validate(json.loads(text), schema)

    served = []
    attempt()
    return served


@pytest.mark.parametrize("examples", [25, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fuzz", [fuzz_grammars, fuzz_schemas])
def test_each_is_served_or_refused(model, hurried, fuzz, examples):
    served = fuzz(model, examples)
    assert "stop" in served
    assert examples / 10 < len(served) < examples


@pytest.mark.slow
def test_memory_is_limited_too():
    process = sandbox.Sandbox()
    hoarding = "kept = []\nfor _ in range(1500): kept.append(b'x' * 10**6)\nwhile True: pass"
    with pytest.raises(sandbox.SandboxError, match="over 1000 MB"):
        process.call(60, exec, hoarding, {})
    assert process.call(5, abs, -1) == 1
    process.stop()
