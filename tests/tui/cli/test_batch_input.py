"""The formats of a batch's input, without a model."""

import pytest

from localspec import OptionError
from localspec_tui.cli.batch_formats import BatchFormat
from localspec_tui.cli.batch_input import read_batch

CLEAN = 'id,prompt\n007,"Café, s\'il vous plaît; merci"\n8,"Say ""hi""\ntwice"\n'
SEMICOLONS = CLEAN.replace("id,", "id;").replace("7,", "7;").replace("8,", "8;")


@pytest.fixture
def read(tmp_path):
    def read(data, name="in.csv", chosen=(), given=None):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_batch(tmp_path / name, given, chosen, print)

    return read


def prompts(batch):
    return [row.error or row.request["prompt"] for row in batch.rows]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        SEMICOLONS,
        CLEAN.replace("id,", "id\t").replace("7,", "7\t").replace("8,", "8\t").encode("utf-16"),
        "sep=;\n" + SEMICOLONS,
        "Our prompts,\n,\n" + CLEAN + ",\n\n",
        CLEAN.replace("prompt\n", "prompt,,\n").replace('merci"', 'merci",,'),
        CLEAN.replace("id,", " id, ").replace("8,", "id,prompt\n8, "),
    ],
    ids=["Excel", "Mac", "Europe", "Unicode text", "sep", "title", "empty columns", "joined"],
)
def test_a_table_reads_as_the_clean_one(read, data):
    clean, other = read(CLEAN), read(data)
    assert prompts(other) == ["Café, s'il vous plaît; merci", 'Say "hi"\ntwice']
    assert [(r.key, r.columns) for r in other.rows] == [(r.key, r.columns) for r in clean.rows]
    assert other.rows[0].columns["id"] == "007"


def test_a_table_in_a_code_page_is_named(read, capsys):
    text = "Où est le café le plus proche de la gare? Je préfère le thé à la crème."
    assert prompts(read(f"n;prompt\n1;{text}".encode("cp1252"))) == [text]
    assert "in.csv was read as" in capsys.readouterr().err


def test_one_column_has_no_delimiter(read):
    assert prompts(read('Prompt\nRed, green\n"One; two"\n')) == ["Red, green", "One; two"]


def test_a_bad_row_fails_alone_and_keeps_its_columns(read):
    batch = read("id,prompt\n1,Red, green\n\n2,\n3\n4,Fine")
    assert [(row.number, row.columns["id"], row.error[:11]) for row in batch.rows] == [
        (2, "1", "It has more"),
        (4, "2", "It has noth"),
        (5, "3", "It has noth"),
        (6, "4", ""),
    ]


def test_no_column_is_lost_or_taken_for_an_option(read):
    [row] = read("a,a,,seed,prompt\n1,2,3,4,Hi").rows
    assert row.columns == {"a": "1", "a (2)": "2", "column 3": "3", "seed": "4", "prompt": "Hi"}
    assert row.request == {"prompt": "Hi"}


def test_other_columns_make_the_prompt(read):
    assert prompts(read("Title;Body\nA;B", chosen=["body"])) == ["B"]
    assert prompts(read("Title;Body\nA;B", "in", ["body", "title"])) == ["Body: B\nTitle: A"]
    good, bad = read('{"text": "A", "n": 1}\n{"n": 2}', "in", ["text"]).rows
    assert (good.request, good.columns) == ({"prompt": "A"}, {"text": "A", "n": 1})
    assert "no key 'text'" in bad.error


@pytest.mark.parametrize(
    ("data", "name", "told"),
    [
        ("\n \n", "in", "is empty"),
        ("a;b\n1;2", "in.csv", "starts with 'a', 'b'. Name a column"),
        ('"C:\\temp\\new"', "IN.CSV", "no header"),
        ("prompt", "in.csv", "only a header"),
        ("prompt,Prompt\na,b", "in.csv", "two columns"),
        ('prompt\nFine\n"Open\nNext', "in.csv", "from line 3"),
        ("PK", "in.xlsx", "as CSV"),
        ("a,b\n1,2", "in.jsonl", "not JSONL"),
    ],
)
def test_what_is_unclear_is_refused(read, data, name, told):
    with pytest.raises(OptionError, match=told):
        read(data, name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('One, two\n\n"Yes," she said\n{x} is 3\n', ["One, two", '"Yes," she said', "{x} is 3"]),
        ('"A\\tB"\n{"prompt": "C"}', ["A\tB", "C"]),
        ('"Prompt"\n"C:\\temp\\new"', ["C:\\temp\\new"]),
        ("id,prompt\n1,Hi", ["Hi"]),
    ],
)
def test_content_shows_the_format_where_the_name_does_not(read, text, expected):
    assert prompts(read(text, "in.txt")) == expected


def test_a_header_that_only_the_content_shows_is_named(read, capsys):
    read("Good, prompt, friendly\nSlow, but kind", "reviews.txt")
    assert "first line is a table's header" in capsys.readouterr().out


def test_the_format_can_be_given(read):
    assert prompts(read('{"a": 1}', "in.jsonl", given=BatchFormat.LINES)) == ['{"a": 1}']
