"""Batches with an instruction, with the user's columns, and with a table of results."""

import csv
import io
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec import OptionError
from localspec_tui.cli.batch_input import read_batch
from localspec_tui.cli.table import read_table, spelled
from localspec_tui.cli.table_results import table_results
from tests.support import tiny
from tests.support.running import EXACT, records, run


def rows_of(path, delimiter=","):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig")), delimiter=delimiter))


@pytest.fixture
def go_on(tmp_path):
    """Answers each prompt in capitals, into out.csv. Gives those that it had to answer."""

    def go_on(text, failing=(), made_with="s", output="out.csv"):
        (tmp_path / "in.csv").write_text(text, "utf-8")
        source = read_batch(tmp_path / "in.csv", None, [], print)
        with table_results(tmp_path / output, {"settings": made_with}, source) as sink:
            pending = [row for row in source.rows if row.number not in sink.answered]
            for row in pending:
                prompt = row.request["prompt"]
                result = {"error": "No"} if prompt in failing else {"text": prompt.upper()}
                sink.write({"line": row.number, "key": row.key} | result)
        return [row.request["prompt"] for row in pending]

    return go_on


def test_an_instruction_goes_before_each_line_of_stdin(usual, sent, tmp_path):
    arguments = ["--batch", "-", "-o", tmp_path / "out.jsonl", "-q"]
    assert run("In", "French:", *arguments, stdin="One\r\n\r\nTwo\r\n").stderr == ""
    run("In French:", *arguments, stdin="Two\nThree")
    assert sent == [[("user", f"In French:\n\n{word}")] for word in ("One", "Two", "Three")]
    found = [(r["line"], r["columns"]) for r in records((tmp_path / "out.jsonl").read_text())]
    assert found == [(None, {"prompt": "One"}), (1, {"prompt": "Two"}), (2, {"prompt": "Three"})]
    with pytest.raises(OptionError, match="other options"):
        run("In German:", *arguments, stdin="One")


def test_the_users_keys_are_passed_through(usual, tmp_path):
    lines = '{"id": 7, "prompt": "Hi", "tags": ["é"], "seed": 1}\n{"prompt": 5, "tags": null}'
    good, bad = records(run("--batch", "-", stdin=lines).stdout)
    assert (good["id"], good["columns"]) == (7, {"id": 7, "tags": ["é"]})
    assert ("error" in bad, bad["columns"]) == (True, {"tags": None})
    run("--batch", "-", "-o", tmp_path / "out.tsv", stdin=lines)
    first = rows_of(tmp_path / "out.tsv", "\t")[0]
    assert [*first.values()][:5] == ["7", '["é"]', "Hi", "usual", "stop"]


def test_a_models_text_is_no_formula(tmp_path):
    model = tiny.scripted_model(tmp_path / "m.gguf", ["=1", "+1"])
    (source := tmp_path / "in.csv").write_text("Reply;Text\n-1,5;@home\n")
    run(model, "--batch", source, "--column", "text", "-o", tmp_path / "out.csv", *EXACT)
    [row] = rows_of(tmp_path / "out.csv", ";")
    assert [*row.items()][:3] == [("Reply", "-1,5"), ("Text", "'@home"), ("reply (2)", "'=1+1")]
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


@settings(max_examples=100)
@given(st.lists(st.text("=+-@ \t\n\",;'1a", max_size=5), min_size=2, max_size=2))
def test_any_cells_come_back_as_text(cells):
    text = spelled(["x", "y", "z"], ";") + spelled([*cells, "end"], ";")
    [[*found, _]] = read_table(text, "It", ["x"]).rows.values()
    for cell, back in zip(cells, found, strict=True):
        assert back in (cell, f"'{cell}")
        if back.lstrip().startswith(tuple("=+-@")):
            assert back[0] in "+-"
            assert back[1:].replace(",", "").isdigit()


def test_a_table_goes_on_in_the_inputs_order(go_on, tmp_path):
    assert go_on("prompt\na\nb\nc\ngone", failing="b") == ["a", "b", "c", "gone"]
    assert go_on("prompt\nnew\na\nb\nc\na") == ["new", "b", "a"]
    assert go_on("prompt\nnew\na\nb\nc\na") == []
    found = [(row["line"], row["reply"]) for row in rows_of(tmp_path / "out.csv")]
    assert found == [("2", "NEW"), ("3", "A"), ("4", "B"), ("5", "C"), ("6", "A"), ("", "GONE")]
    assert [name for name in os.listdir(tmp_path) if "out" in name] == ["out.csv"]


def test_what_the_user_did_in_a_spreadsheet_is_kept(go_on, tmp_path):
    go_on("prompt\nthé à la crème\nb")
    output = tmp_path / "out.csv"
    edited = [{"checked": "yes"} | row for row in reversed(rows_of(output))]
    edited[0]["reply"] = "Corrected"
    with output.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, edited[0], delimiter=";")
        writer.writeheader()
        writer.writerows(edited)
    assert go_on("prompt\nthé à la crème\nb\nc") == ["c"]
    found = [(row["checked"], row["reply"]) for row in rows_of(output, ";")]
    assert found == [("yes", "THÉ À LA CRÈME"), ("yes", "Corrected"), ("", "C")]


def test_no_other_table_is_changed(go_on, tmp_path):
    go_on("prompt\na")
    ours = (tmp_path / "out.csv").read_bytes()
    others = (
        b"My,notes\n1,2\n",
        ours + b"Total,3\n",
        b"Title\n" + ours[3:],
        ours[:-9],
        ours + b"\xe9",
    )
    for data, made_with in (ours, "t"), *((each, "s") for each in others):
        (tmp_path / "out.csv").write_bytes(data)
        with pytest.raises(OptionError, match="another --output"):
            go_on("prompt\na\nb", made_with=made_with)
        assert (tmp_path / "out.csv").read_bytes() == data
    with pytest.raises(OptionError, match="another --output"):
        go_on("prompt\na", output="in.csv")


def test_no_file_of_results_is_named_as_a_workbook(usual, tmp_path):
    with pytest.raises(OptionError, match=r"End --output in \.csv"):
        run("--batch", "-", "-o", tmp_path / "out.xlsx", stdin="One")
    assert not (tmp_path / "out.xlsx").exists()


def test_one_run_writes_a_table_at_a_time(go_on, tmp_path):
    go_on("prompt\na")
    source = read_batch(tmp_path / "in.csv", None, [], print)
    with (
        table_results(tmp_path / "out.csv", {"settings": "s"}, source),
        pytest.raises(OptionError, match="Another run"),
    ):
        go_on("prompt\na")
