import contextlib
import json
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localspec
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.history import History
from localspec_tui.chat.settings import ChatSettings, read_defaults


@pytest.fixture
def history(tmp_path):
    with contextlib.closing(History(tmp_path / "chats.sqlite")) as opened:
        yield opened


def chat_of(history, *texts):
    chat = Chat(history, ChatSettings("Be brief", {"seed": 1}), "fox")
    for number, text in enumerate(texts):
        chat.add(("user", "assistant")[number % 2], text)
    return chat


def test_the_file_is_private_and_versioned(history, tmp_path):
    chat_of(history, "Hi")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("chats*")} == {0o600}
    with contextlib.closing(sqlite3.connect(tmp_path / "chats.sqlite")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)


def test_an_edit_keeps_the_old_version(history):
    chat = chat_of(history, "one", "1", "two", "2")
    chat.add("user", "TWO", position=2)
    reopened = Chat.reopen(history, chat.id)
    assert [m.content for m in reopened.thread] == ["one", "1", "TWO"]
    assert reopened.settings == chat.settings
    reopened.show_version(2, reopened.versions(reopened.thread[2])[0])
    assert [m.content for m in Chat.reopen(history, chat.id).thread] == ["one", "1", "two", "2"]


def test_search_follows_changes(history):
    first, second = chat_of(history, "Tell me", "about otters"), chat_of(history, "Other")
    assert [found.id for found in history.search("ot")] == [second.id, first.id]
    assert [found.id for found in history.search("otter about")] == [first.id]
    first.thread[1].content = "about badgers"
    history.update(first.thread[1])
    assert (history.search("otters"), len(history.search("badger"))) == ([], 1)
    history.delete(first.id)
    assert history.search("badger") == []


@given(st.text("ab\"'*-:()% \0;^") | st.sampled_from(["NEAR(", "a OR", "content:"]))
def test_search_text_is_never_syntax(text):
    with contextlib.closing(History(None)) as history:
        chat = chat_of(history, "zzz")
        assert [found.id for found in history.search(text)] in ([], [chat.id])


def test_a_chat_that_another_window_deleted_is_saved_again(history, tmp_path):
    chat = chat_of(history, "one", "1")
    with contextlib.closing(History(tmp_path / "chats.sqlite")) as other:
        other.delete(chat.id)
        chat.add("user", "two")
        assert [m.content for m in Chat.reopen(other, chat.id).thread] == ["one", "1", "two"]


@pytest.mark.parametrize(
    ("script", "told"),
    [
        (None, "damaged"),
        ("PRAGMA user_version = 2", "newer"),
        ("CREATE TABLE x (y)", "not a localspec"),
    ],
)
def test_a_strange_file_is_reported_and_untouched(tmp_path, script, told):
    path = tmp_path / "chats.sqlite"
    if script:
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.executescript(script)
    else:
        path.write_bytes(b"not a database" * 100)
    before = path.read_bytes()
    with pytest.raises(localspec.LocalspecError, match=told):
        History(path)
    assert path.read_bytes() == before


def test_export(history, tmp_path):
    chat = chat_of(history, "Hi", "Héllo")
    chat.export(tmp_path / "c.json")
    chat.export(tmp_path / "c.md")
    exported = json.loads((tmp_path / "c.json").read_text())
    assert (exported["version"], exported["messages"][1]["content"]) == (1, "Héllo")
    assert (tmp_path / "c.md").read_text().endswith("## User\n\nHi\n\n## Assistant\n\nHéllo\n")
    with pytest.raises(localspec.OptionError, match="exists"):
        chat.export(tmp_path / "c.md")


def test_version_1_of_the_settings(tmp_path):
    text = (
        'version = 1\nread_ahead = false\n[load]\ndraft = "none"\n[chat]\nsystem = "é"\ntop_k = 3\n'
    )
    (tmp_path / "s.toml").write_text(text, "utf-16", newline="\r\n")
    defaults = read_defaults(tmp_path / "s.toml")
    assert (defaults.read_ahead, defaults.load) == (False, {"draft": None})
    assert defaults.chat == ChatSettings("é", {"top_k": 3})


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("# top_p\n[chat]\ntop_p = 7\n", "line 3: top_p"),
        ("[chat]\n\ntemprature = 1\nseed = 1", "line 3: .*Did you mean temperature"),
        ("\n[chat\n", "line 2"),
        ('\nmodel = "x', "line 2"),
        ("temperature = 1", r"line 1: .*under \[chat\]"),
        ('[load]\ncontext = "big"', "line 2: context"),
        ("version = 2", "newer"),
    ],
)
def test_an_error_in_the_settings_names_its_line(tmp_path, text, told):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(localspec.OptionError, match=told):
        read_defaults(tmp_path / "s.toml")
