import json

import pytest

from localspec.backend.chat import shim
from localspec.text.validity import fault

SCHEMAS = {"f": json.dumps({"properties": {"a": {"pattern": "^(a+)+$"}}})}


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("g", "{}", "there is no such tool"),
        ("f", '{"a": ', "its arguments are not JSON"),
        ("f", '{"a": "b"}', "at $.a, 'b' does not match '^(a+)+$'"),
        ("f", '{"a": "aa"}', ""),
    ],
)
def test_a_fault_is_named(name, arguments, told):
    assert fault(name, arguments, SCHEMAS) == told


def test_a_pattern_that_never_ends_does_not_count_as_passed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shim, "SECONDS", 0.3)
        assert "cannot be checked" in fault("f", json.dumps({"a": "a" * 100 + "b"}), SCHEMAS)
    assert fault("f", '{"a": "b"}', SCHEMAS)
