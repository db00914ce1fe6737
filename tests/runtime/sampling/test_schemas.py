import json
import pathlib
import sys
from typing import Literal

import jsonschema
import pydantic
import pytest

import localspec
from localspec.text.input.default_templates import CHATML
from tests.support import tiny

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "how", [{"speculation": 4}, {"speculation": "auto"}, {"speculation": 4, "verify": "rejection"}]
)
def test_forbidden_draft_tokens_never_advance_the_grammar(load, files, seed, how):
    model = load(files["target"], files["target"])
    reply = model.chat("Hi", json_schema=SCHEMA, seed=seed, **how)
    jsonschema.validate(json.loads(reply.text()), SCHEMA)
    assert reply.finish_reason == "stop"
    assert reply.stats.drafted > reply.stats.accepted
    if "verify" not in how:
        assert reply.text() == model.chat("Hi", json_schema=SCHEMA, seed=seed, speculation=0).text()


def test_a_pydantic_model(load, files):
    class Pet(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat", "dog"]
        tame: bool

    text = load(files["target"]).chat("Hi", json_schema=Pet, seed=1).text()
    assert Pet.model_validate_json(text).kind in ("cat", "dog")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"json_schema": {"type": "thing"}}, "thing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"properties": {"a": {"minimun": 3}}}}, "minimun"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum"),
        ({"json_schema": {"const": {1, 2}}}, "not valid"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "Use anyOf"),
        ({"json_schema": {"const": float("nan")}}, "not valid"),
        ({"json_schema": {"propertyNames": {"maxLength": 3}}}, "propertyNames"),
        ({"json_schema": {"propertyNames": False}}, "propertyNames"),
        ({"json_schema": {"propertyNames": {"const": "a"}, "properties": {}}}, "propertyNames"),
        (
            {"json_schema": {"properties": {"handle": {"pattern": "^(?!x)[a-z]{3}$"}}}},
            "handle.*look-around",
        ),
        ({"json_schema": {"items": {"pattern": r"(a)\1"}}}, "#/items.*backreferences"),
        ({"json_schema": {"patternProperties": {"(?<=a)b": {}}}}, "look-around"),
    ],
)
def test_what_cannot_be_enforced_is_an_error_at_the_call(model, options, named):
    with pytest.raises(localspec.GrammarError, match=named):
        model.chat("Hi", **options)


@pytest.mark.parametrize(
    ("names", "good", "bad"),
    [
        ({"type": "string"}, '{"any":1,"other":2}', '{"any":"one"}'),
        ({"type": "string", "enum": ["a", "b"]}, '{"b":1}', '{"c":1}'),
        ({"const": "a"}, '{"a":1}', '{"a":1,"b":1}'),
        ({"pattern": "^[a-c]+$"}, '{"abc":1,"b":2}', '{"abd":1}'),
    ],
)
def test_the_keys_of_a_record(matches, names, good, bad):
    schema = {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}
    assert matches(good, json_schema=schema)
    assert not matches(bad, json_schema=schema)


def test_pydantics_formats_and_the_limits_of_machine_numbers(matches):
    class Job(pydantic.BaseModel):
        path: pathlib.Path
        data: bytes
        id: pydantic.UUID4
        secret: pydantic.SecretStr
        count: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
        size: float = pydantic.Field(ge=0, le=sys.float_info.max)
        link: str = pydantic.Field(json_schema_extra={"format": "uri-reference"})

    job = {"path": "a/b", "data": "x", "id": "1b4e28ba-2fa1-41d2-883f-0016d3cca427", "secret": "s"}
    job |= {"count": 1290384756102938476, "size": 0.5, "link": "../c"}
    assert matches(json.dumps(job), json_schema=Job)
    assert not matches(json.dumps(job | {"id": "1b4e"}), json_schema=Job)
    assert not matches(json.dumps(job | {"size": -1}), json_schema=Job)


@pytest.mark.parametrize("keyword", ["const", "enum", "minimum"])
def test_an_integer_of_64_bits_is_kept(matches, keyword):
    id = 1290384756102938476
    schema = {"properties": {"id": {"type": "integer", keyword: [id] if keyword == "enum" else id}}}
    assert matches(json.dumps({"id": id}), json_schema=schema)
    assert not matches(json.dumps({"id": id - 1}), json_schema=schema)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("whole", [0, 1, 1_000_000])
def test_an_exclusive_bound_is_left_out(matches, whole, sign):
    near, far = ("exclusiveMinimum", "maximum") if sign > 0 else ("exclusiveMaximum", "minimum")
    bound, other = {near: sign * whole}, {far: sign * (whole + 0.5)}
    number = "-" * (sign < 0) + str(whole)
    for schema in bound | other, {"allOf": [bound, other]}:
        texts = [number + fraction for fraction in ("", ".0", ".000001", ".5", ".6")]
        verdicts = [matches(text, json_schema=schema | {"type": "number"}) for text in texts]
        assert verdicts == [False, False, True, True, False]
    assert matches(str(sign * (whole + 1)), json_schema=bound | {"type": "integer"})


def test_a_pydantic_model_gets_only_its_own_keys(matches):
    class Open(pydantic.BaseModel, extra="allow"):
        pass

    class Pet(pydantic.BaseModel):
        kind: str

    class Home(pydantic.BaseModel):
        pets: list[Pet]
        notes: dict
        more: Open

    home = {"pets": [{"kind": "cat"}], "notes": {"a": {"b": 1}}, "more": {"c": 2}}
    assert matches(json.dumps(home), json_schema=Home)
    assert not matches(json.dumps(home | {"mood": 1}), json_schema=Home)
    assert not matches(json.dumps(home | {"pets": [{"kind": "", "mood": 1}]}), json_schema=Home)
    assert matches(json.dumps(home | {"mood": 1}), json_schema=Home.model_json_schema())


@pytest.mark.parametrize(
    ("opens", "pieces", "special"),
    [
        (True, ["Not JSON.", "</th", "ink>", "Prose"], {}),
        (False, ["<think>", "Not JSON.", "</think>", "Prose"], {"<think>": 4, "</think>": 4}),
    ],
)
def test_the_constraint_starts_after_the_reasoning(load, tmp_path, opens, pieces, special):
    template = CHATML.replace("assistant\n", "assistant\n<think>\n") if opens else CHATML
    path = tiny.scripted_model(tmp_path / "m.gguf", pieces, template=template, special=special)
    reply = load(path, path).chat("Hi", json_schema={"type": "boolean"}, speculation=3, seed=1)
    assert reply.text() in ("true", "false")
    assert reply.reasoning == "Not JSON."
