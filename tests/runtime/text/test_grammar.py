import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

import localspec
from localspec.text.template import CHATML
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
def test_forbidden_guesses_never_advance_the_grammar(load, files, seed, how):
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


def test_gbnf(load, files):
    reply = load(files["target"], files["good"]).chat("Hi", grammar='root ::= [0-9]{3} "-" [a-c]')
    assert re.fullmatch(r"\d{3}-[a-c]", reply.text())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"json_schema": {"type": "thing"}}, "thing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"properties": {"a": {"minimun": 3}}}}, "minimun"),
        ({"json_schema": {"type": "string", "format": "no-such"}}, "no-such"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum"),
        ({"json_schema": {"const": {1, 2}}}, "not valid"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"grammar": ""}, "grammar"),
    ],
)
def test_what_cannot_be_enforced_is_an_error_at_the_call(load, files, options, named):
    with pytest.raises(localspec.GrammarError, match=named):
        load(files["target"]).chat("Hi", **options)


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
