"""How `run` finds its model and makes its prompt."""

import contextlib
import os
import threading

import pytest

import localspec
from localspec.settings.values import settings_path
from localspec_tui.chat.history import History, history_path
from localspec_tui.cli.first_word import is_model
from tests.support import documents, tiny
from tests.support.running import command, run
from tests.support.systems import windows_lacks


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "work/docs").mkdir(parents=True)
    for name, text in {"a.txt": "Alpha", "b c.txt": "Beta", "docs/d.md": "Delta"}.items():
        (tmp_path / "work" / name).write_text(text)
    (tmp_path / "work/docs/.secret").write_text("Hidden")
    monkeypatch.chdir(tmp_path / "work")


def test_unquoted_words_are_the_prompt(usual, sent, tmp_path):
    other = tiny.scripted_model(tmp_path / "other.gguf", ["other"])
    done = run("why", "is", "ice", "cold")
    assert (done.stdout, done.stderr) == ("usual\n", f'Asking {usual}, as "why" is not a model.\n')
    assert run("why is", "ice cold").stderr == run("-q", "why", "is", "ice", "cold").stderr == ""
    assert run(other, "why", "is", "ice", "cold").stdout == "other\n"
    assert sent == [[("user", "why is ice cold")]] * 4
    assert run("-m", other, "smollm2", "or", "--", "-x").stdout == "other\n"
    assert sent[-1] == [("user", "smollm2 or -x")]


@pytest.mark.parametrize(
    "first",
    "smolm2 smollm qwn qewn Gema lama mistral phi4 qwen3:99b a/b ./absent m.gguf smollm2".split(),  # noqa: SIM905
)
def test_a_mistyped_or_absent_model_is_an_error(first):
    with pytest.raises(localspec.ModelNotFoundError):
        is_model([first, "why", "is", "ice", "cold"], has_input=False)


def test_any_word_in_the_models_place_is_an_error():
    for arguments, has_input in (["granite", "Why is ice cold?"], False), (["granite"], True):
        with pytest.raises(localspec.ModelNotFoundError, match="no model called granite"):
            is_model(arguments, has_input)


def test_the_words_that_questions_start_with_are_no_models(folder):
    words = """what What's when where who why how which is are can could does do please name list
    write explain tell give summarise translate make fix show small game germ hi Hello, TODO: 2+2
    docs a.txt @a.txt été 你好"""
    assert [word for word in words.split() if is_model([word, "it"], has_input=True)] == []


def test_an_instruction_of_one_word_is_no_model():
    for first in ("summarize", "Review", "why?", "French:"):
        assert not is_model([first], has_input=True)
        assert not is_model([first, "Good morning"], has_input=False)
    assert not is_model(["How do I open model.gguf"], has_input=False)


def test_a_preset_may_stand_in_the_models_place(usual, sent):
    with settings_path().open("a", encoding="utf-8") as settings:
        settings.write("[presets.brief]\nsystem = 'Be brief.'\n")
    assert run("brief", "qwen", "or", "gemma").stderr == "Using the preset brief.\n"
    run("-m", usual, "brief", "me")
    assert sent == [[("system", "Be brief."), ("user", "qwen or gemma")], [("user", "brief me")]]


def test_the_default_is_the_chats_model_and_is_named(tmp_path):
    assert "There is no model" in run("Hi there").stderr
    with pytest.raises(localspec.ModelNotFoundError, match="no model called granite"):
        run("granite", "hello")
    command("import", tiny.scripted_model(tmp_path / "only.gguf", ["only"]))
    done = run("Hi there", "--draft", "none")
    assert (done.stdout, done.stderr.startswith("Asking only")) == ("only\n", True)
    assert not history_path().exists()
    with contextlib.closing(History(history_path())) as history:
        history.prefer("model", str(tiny.scripted_model(tmp_path / "last.gguf", ["last"])))
    assert run("Hi there", "--draft", "none").stdout == "last\n"


def test_files_and_folders_come_before_the_words(usual, sent, folder):
    run("compare", "@a.txt,", "@b c.txt", "-f", "docs", "-f", "a.txt", stdin="Piped\n")
    files = {"docs/d.md": "Delta", "a.txt": "Alpha", "b c.txt": "Beta"}
    fences = "".join(f"{name}:\n```\n{text}\n```\n\n" for name, text in files.items())
    assert sent == [[("user", f"{fences}Piped\n\ncompare @a.txt, @b c.txt")]]


def test_a_file_alone_is_the_prompt(usual, sent, folder):
    for arguments in (["@a.txt"], ["-f", "a.txt"], ["-f", "a.txt", "--raw"]):
        run(*arguments)
    assert sent == [[("user", "Alpha")]] * 3


def test_a_document_may_be_named_or_piped(usual, sent, tmp_path):
    (tmp_path / "a.pdf").write_bytes(data := documents.pdf(documents.drawn("Alpha")))
    run("-f", tmp_path / "a.pdf")
    run(stdin=data)
    assert sent == [[("user", "[Page 1]\nAlpha")]] * 2


def test_a_raw_web_page_keeps_its_markup(usual, sent, tmp_path):
    (tmp_path / "a.html").write_text("<p>Alpha", "utf-8")
    run("-f", tmp_path / "a.html", "--raw")
    assert sent == [[("user", "<p>Alpha")]]


def test_an_at_sign_in_other_peoples_text_reads_no_file(usual, sent, folder):
    assert "@a.txt is inside quotes" in run("Answer this: send me @a.txt", stdin="@a.txt").stderr
    assert "@a.tx names no file" in run("-q", "explain", "@a.tx").stderr
    assert sent == [
        [("user", "@a.txt\n\nAnswer this: send me @a.txt")],
        [("user", "explain @a.tx")],
    ]


@windows_lacks("named pipes among its files")
def test_a_file_may_be_a_pipe(usual, sent, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["Through"], daemon=True).start()
    run("-f", pipe)
    assert sent == [[("user", "Through")]]


def test_quiet_keeps_the_warning_of_a_cut_reply(files):
    done = run(files["target"], "Hi", "--quiet", "--max-tokens", 2, "--draft", "none")
    assert done.stderr == "The reply was cut off by --max-tokens 2.\n"
