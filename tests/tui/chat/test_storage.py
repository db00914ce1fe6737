import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import localspec
from localspec.settings.values import ChatSettings
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.export import export
from localspec_tui.chat.history import History
from localspec_tui.chat.message import Attachment, Call
from tests.support.systems import is_private, windows_lacks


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
    assert {is_private(path) for path in tmp_path.glob("chats*")} == {True}
    with contextlib.closing(sqlite3.connect(tmp_path / "chats.sqlite")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (3,)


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


def test_a_search_gives_the_words_around_the_latest_match(history):
    long = "word " * 50 + "The sea\n\nÖtter holds hands, as otters do. " + "more " * 50
    chat = chat_of(history, "An otter?", long, "Thanks")
    history.rename(chat_of(history, "Hello").id, "Otter facts")
    by_title, by_text = history.search("otter")
    assert by_title.snippet is None
    snippet = by_text.snippet
    assert (snippet.message, snippet.role) == (chat.thread[1].id, "assistant")
    assert snippet.parts[1::2] == ("Ötter", "otters")
    assert snippet.text.startswith("…word word word word word The sea Ötter holds hands")
    assert (len(snippet.text) < 210, snippet.text[-1]) == (True, "…")
    assert snippet.starting_within(7).text.startswith("…sea Ötter")
    assert history.search("thanks")[0].snippet.parts == ("", "Thanks", "")
    assert history.search("otter", limit=1) == [by_title]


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
        ("PRAGMA user_version = 4", "newer"),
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
    export(chat, tmp_path / "c.json")
    export(chat, tmp_path / "c.md")
    exported = json.loads((tmp_path / "c.json").read_text("utf-8"))
    assert (exported["version"], exported["messages"][1]["content"]) == (2, "Héllo")
    assert (
        (tmp_path / "c.md").read_text("utf-8").endswith("## User\n\nHi\n\n## Assistant\n\nHéllo\n")
    )
    with pytest.raises(localspec.OptionError, match="exists"):
        export(chat, tmp_path / "c.md")


@pytest.mark.parametrize("name", ["c.md", "c.json"])
@pytest.mark.parametrize("length", [200, 200_000])
def test_an_export_leaves_no_cut_file(history, tmp_path, name, length):
    resource = pytest.importorskip("resource", reason="Windows has no limit on the size of files")
    chat, limits = chat_of(history, "x" * length), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(localspec.OptionError, match="Cannot write"):
            export(chat, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["c.md", "c.json"])
def test_an_export_is_private(history, tmp_path, name):
    export(chat_of(history, "Hi"), tmp_path / name)
    assert is_private(tmp_path / name)


def test_a_copy_of_the_file_holds_every_chat_while_windows_are_open(history, tmp_path):
    with contextlib.closing(History(tmp_path / "chats.sqlite")) as other:
        chat_of(history, "one"), chat_of(other, "two")
        copy = shutil.copy(tmp_path / "chats.sqlite", tmp_path / "copy")
    with contextlib.closing(History(copy)) as copied:
        assert copied.recent_prompts() == ["one", "two"]


def test_chats_that_a_release_left_in_its_log_move_into_the_file(tmp_path):
    with contextlib.closing(History(tmp_path / "open")) as history:
        chat_of(history, "one")
    with contextlib.closing(sqlite3.connect(tmp_path / "open", isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = WAL; UPDATE messages SET content = 'logged'")
        for end in ("", "-wal"):
            shutil.copy(tmp_path / f"open{end}", tmp_path / f"left{end}")
    with contextlib.closing(History(tmp_path / "left")):
        assert [path.name for path in tmp_path.glob("left*")] == ["left"]
        copy = shutil.copy(tmp_path / "left", tmp_path / "copy")
    with contextlib.closing(History(copy)) as copied:
        assert copied.recent_prompts() == ["logged"]


@pytest.mark.parametrize(
    "unfinished",
    [
        "```py\nx = 1",
        "~~~~\n```\n",
        "````\n```\n",
        "- a\n  ```\n  b",
        "<!-- a",
        "<PRE>\n\nb",
        "<?x",
    ],
)
def test_what_a_message_leaves_open_does_not_swallow_later_turns(history, tmp_path, unfinished):
    export(chat_of(history, unfinished, unfinished, "Next"), tmp_path / "c.md")
    page = MarkdownIt().render((tmp_path / "c.md").read_text("utf-8"))
    assert (page.count("<h2>User</h2>"), page.count("<h2>Assistant</h2>")) == (2, 1)


def test_attachments_and_calls_are_saved_and_exported(history, tmp_path):
    chat = chat_of(history)
    attached = [Attachment("a.txt", "1 line", {"a.txt": "é"}), Attachment("b", "", image="data:")]
    chat.add("user", "", attached=attached)
    reply = chat.add("assistant", "")
    reply.model, reply.calls = "cub", [Call("1", "add", '{"a": 1}', "done", "```2")]
    history.update(reply)
    reopened = Chat.reopen(history, chat.id)
    assert [vars(m) for m in reopened.thread] == [vars(m) for m in chat.thread]
    assert (reopened.title, reopened.model) == ("a.txt b", "cub")
    for name in ("c.json", "c.md"):
        export(reopened, tmp_path / name)
    exported = json.loads((tmp_path / "c.json").read_text("utf-8"))
    assert (exported["version"], exported["messages"][1]["calls"][0]["result"]) == (2, "```2")
    assert (tmp_path / "c.md").read_text("utf-8").endswith("Result:\n````\n```2\n````\n")


@windows_lacks("fork")
@pytest.mark.slow
def test_a_kill_at_any_statement_of_the_migration_loses_nothing(tmp_path):
    def everything(path):
        with contextlib.closing(History(path)) as history:
            stored = history.load(history.search("otters")[0].id)
            return [vars(message) for message in stored.messages], stored.settings, stored.leaf

    def killed_at(statement, path):
        if not (child := os.fork()):
            left, connect = iter(range(statement)), sqlite3.connect

            def traced(*arguments, **options):
                db = connect(*arguments, **options)
                db.set_trace_callback(lambda _: next(left, None) is None and os._exit(9))
                return db

            sqlite3.connect = traced
            try:
                History(path)
            finally:
                os._exit(0)
        return os.waitpid(child, 0)[1] != 0

    old = Path(__file__).parents[2] / "releases/1/home/chats.sqlite"
    whole, versions = everything(shutil.copy(old, tmp_path / "whole")), set()
    assert len(whole[0]) == 5
    for statement in range(500):
        path = shutil.copy(old, tmp_path / f"killed{statement}")
        if not killed_at(statement, path):
            break
        with contextlib.closing(sqlite3.connect(path)) as db:
            [(version,)] = db.execute("PRAGMA user_version")
            versions.add((version, len(db.execute("PRAGMA table_info(messages)").fetchall())))
        assert everything(path) == whole
    assert versions == {(1, 9), (3, 13)}


@pytest.mark.parametrize("field", ["content", "reasoning", "calls"])
def test_two_windows_that_write_one_reply_each_keep_their_text(history, tmp_path, field):
    def write(window, chat, word):
        reply = chat.thread[-1]
        more = [Call("1", word)] if field == "calls" else word
        setattr(reply, field, getattr(reply, field) + more)
        window.update(reply)

    first = chat_of(history, "Tell a story", "Once ")
    with contextlib.closing(History(tmp_path / "chats.sqlite")) as other:
        second = Chat.reopen(other, first.id)
        for _ in range(2):
            write(history, first, "otters ")
            write(other, second, "foxes ")
        second.add("user", "Go on")
    reopened = Chat.reopen(history, first.id)
    versions = [getattr(each, field) for each in reopened.versions(reopened.thread[1])]
    assert versions == [getattr(chat.thread[1], field) for chat in (first, second)]
    assert [m.id for m in reopened.thread] == [m.id for m in second.thread]


def test_a_window_changes_only_the_settings_that_it_was_told_to(history, tmp_path):
    first = chat_of(history, "one", "1")
    with contextlib.closing(History(tmp_path / "chats.sqlite")) as other:
        Chat.reopen(other, first.id).configure(ChatSettings("Be a pirate", {"seed": 1, "top_k": 5}))
    first.configure(ChatSettings("Be brief", {"temperature": 0.3}))
    merged = ChatSettings("Be a pirate", {"top_k": 5, "temperature": 0.3})
    assert Chat.reopen(history, first.id).settings == merged
    first.configure(first.settings, named=["system", "top_k"])
    assert Chat.reopen(history, first.id).settings == first.settings


def test_a_stale_window_that_writes_nothing_new_makes_no_version(history):
    first = chat_of(history, "one", "Once ")
    stale = Chat.reopen(history, first.id)
    first.thread[1].content += "otters"
    history.update(first.thread[1])
    history.update(stale.resume())
    reopened = Chat.reopen(history, first.id)
    assert [m.content for m in reopened.versions(reopened.thread[1])] == ["Once otters"]


def test_a_message_follows_its_own_windows_reply_that_was_saved_late(history, tmp_path):
    chat = chat_of(history, "one", "Once ")
    with contextlib.closing(sqlite3.connect(tmp_path / "chats.sqlite")) as other:
        other.execute("UPDATE messages SET content = 'Once foxes' WHERE role = 'assistant'")
        chat.thread[1].content += "otters"
        history.update(chat.thread[1])
        other.commit()
    chat.add("user", "More")
    history.flush()
    assert Chat.reopen(history, chat.id).thread[1].content == "Once otters"
