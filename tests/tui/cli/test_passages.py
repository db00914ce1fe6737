"""`run --passages`."""

import json
import re

import pytest

import localspec
from tests.support import documents, tiny
from tests.support.running import command, records, run, write_lines

KEY, LAMP = "The spare key of the winch hangs behind the galley.", "The lamp burns paraffin."
QUESTION = "Where is the winch's spare key?"


@pytest.fixture
def manual(tmp_path):
    (path := tmp_path / "manual.pdf").write_bytes(documents.manual(200, {137: KEY, 42: LAMP}))
    return path


def test_nothing_is_left_out_unless_that_is_asked_for(usual, manual, sent):
    with pytest.raises(localspec.ContextError, match="With --passages"):
        run("--file", manual, QUESTION)
    done = run("--file", manual, QUESTION, "--passages", "--quiet", "--json", "--save")
    notice = done.stderr.strip()
    assert notice.startswith("Of manual.pdf (200 pages) the model got only passages from page")
    assert (KEY in sent[1][0][1], notice in json.loads(done.stdout)["notices"]) == (True, True)
    assert notice in command("chats", "--chat", 1).stdout
    run("--continue", "--passages", "What burns paraffin?")
    assert LAMP in sent[2][-1][1]


def test_the_advice_after_a_cut_reply_works_as_it_stands(tmp_path, manual):
    model = tiny.scripted_model(tmp_path / "m.gguf", list("abc"), context=4096)
    cut = run(model, "--file", manual, QUESTION, "--passages", "--save", "--max-tokens", 1)
    flags = re.search("`localspec run (.*)`", cut.stderr)[1].split()
    assert (cut.stdout + run(*flags).stdout).split() == ["a", "bc"]


def test_a_piped_document_keeps_its_pages(usual, manual, sent):
    done = run("--passages", QUESTION, stdin=manual.read_bytes())
    assert ("137" in done.stderr, KEY in sent[0][0][1]) == (True, True)


def test_each_line_of_a_batch_is_a_question(usual, manual, sent, tmp_path):
    lines = write_lines(tmp_path / "q.txt", [QUESTION, "What burns paraffin?"])
    first, second = records(run("--file", manual, "--passages", "--batch", lines).stdout)
    assert ("137" in first["notices"][0], "42" in second["notices"][0]) == (True, True)
    assert [(KEY in text, LAMP in text) for [(_, text)] in sent] == [(True, False), (False, True)]


def test_passages_need_a_question(usual, manual):
    assert "needs a question" in run("--file", manual, "--passages").stderr
