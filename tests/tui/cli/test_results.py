"""The file of a batch's results, without a model."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec import OptionError
from localspec_tui.cli.results import results
from tests.support.running import records

MADE_WITH = {"settings": "s", "files": "f"}


def go_on(path, keys, failing=()):
    """Answers each line with its key. Gives the keys of those that it had to answer."""
    with results(path, MADE_WITH, keys) as sink:
        pending = {line: key for line, key in keys.items() if line not in sink.answered}
        for line, key in pending.items():
            sink.write({"line": line, "key": key, "error" if key in failing else "text": key})
    return list(pending.values())


KEYS = st.dictionaries(st.sampled_from([1, 2, 3, 10, 1000]), st.sampled_from("abcd"))
EDITS = st.sampled_from(["none", "torn", "no line break", "compact", "Windows"])


@settings(max_examples=200)
@given(st.lists(st.tuples(KEYS, st.sets(st.sampled_from("abcd")), EDITS), min_size=2, max_size=5))
def test_each_line_has_one_result_and_no_answer_is_lost_or_made_twice(runs):
    with tempfile.TemporaryDirectory() as folder:
        path, answers = Path(folder, "out"), []
        for keys, failing, edit in runs:
            pending = go_on(path, keys, failing)
            for key in "abcd":
                assert pending.count(key) == max(
                    0, [*keys.values()].count(key) - answers.count(key)
                )
            answers += [key for key in pending if key not in failing]
            found = records(text := path.read_text())
            assert sorted((r["line"], r["key"]) for r in found if r["line"]) == sorted(keys.items())
            assert sorted(r["text"] for r in found if "text" in r) == sorted(answers)
            edited = {
                "none": text,
                "torn": text + '{"version": 2, "sett',
                "no line break": text.rstrip(),
                "compact": "".join(json.dumps(r, separators=(",", ":")) + "\n" for r in found),
                "Windows": text.replace("\n", "\r\n"),
            }
            path.write_bytes(edited[edit].encode())


def test_results_of_version_1_go_on_under_the_same_settings(tmp_path):
    old = '{"version": 1, "settings": "s", "line": 1, "key": "a", "text": "A"}\n'
    (path := tmp_path / "out").write_text(old)
    assert go_on(path, {1: "a", 2: "b"}) == ["b"]
    assert path.read_text().startswith(old)
    for other in (old.replace('"s"', '"t"'), old.replace('"version": 1', '"version": 3')):
        path.write_text(other)
        with pytest.raises(OptionError, match="another --output"):
            go_on(path, {1: "a"})
        assert path.read_text() == other


def test_one_run_writes_at_a_time(tmp_path):
    with results(tmp_path / "out", MADE_WITH, {}), pytest.raises(OptionError, match="Another run"):
        go_on(tmp_path / "out", {1: "a"})
    assert go_on(tmp_path / "out", {1: "a"}) == ["a"]
