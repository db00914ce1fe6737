import json

import pytest

from localspec.backend.grammar import matcher
from localspec.text.tools.validation import fault

SCHEMAS = {"f": json.dumps({"properties": {"a": {"pattern": "^(a+)+$"}}})}


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("g", "{}", "there is no such tool"),
        ("f", '{"a": ', "its arguments are not valid JSON"),
        ("f", '{"b": NaN}', "NaN is not a finite number"),
        ("f", '{"b": 1e999}', "1e999 is not a finite number"),
        ("f", '{"b": 1, "b": 2}', "a key comes twice"),
        ("f", '{"a": "b"}', "at $.a, 'b' does not match '^(a+)+$'"),
    ],
)
def test_the_reason_for_an_invalid_call_is_named(name, arguments, told):
    assert told in fault(name, arguments, SCHEMAS)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"maximum": 1290384756102938476}, 1290384756102938476, 1290384756102938477),
        ({"pattern": r"^\p{L}+$"}, "Väinö", "V1"),
        ({"pattern": "^(?!x)"}, "y", "x"),
        ({"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", "b"]),
    ],
)
def test_schemas_are_validated_as_their_authors_mean_them(schema, good, bad):
    schemas = {"f": json.dumps({"properties": {"a": schema}})}
    assert not fault("f", json.dumps({"a": good}), schemas)
    assert "at $.a" in fault("f", json.dumps({"a": bad}), schemas)


def test_a_pattern_that_never_ends_does_not_count_as_passed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(matcher, "COMPILE_SECONDS", 0.3)
        assert "cannot be checked" in fault("f", json.dumps({"a": "a" * 100 + "b"}), SCHEMAS)
    assert fault("f", '{"a": "b"}', SCHEMAS)
