"""Text that the chat removes is in no file, as text or as tokens."""

import contextlib
import json
import random
import sqlite3

import pytest

import localspec
from localspec.engine import pipeline
from localspec.engine.cache import disk
from localspec.settings.values import ChatSettings, Defaults
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.history import History, history_path
from tests.support import tiny
from tests.support.chatting import chatting

SECRET = "zanzibar"
LONG = f"My code is {SECRET}. " * 20
# The search index may store a word without the start that it shares with the one before.
TRACES = [SECRET[2:].encode(), json.dumps(list(map(tiny.byte_token, SECRET[2:])))[1:-1].encode()]


def holding_it(home):
    files = (path for path in home.rglob("*") if path.is_file())
    return {path.suffix for path in files if any(trace in path.read_bytes() for trace in TRACES)}


@pytest.fixture
def model(says):
    return says("ok", context=2048)


@pytest.fixture
def spilling(monkeypatch):
    """Cached prompts go straight to the disk when they leave the context."""
    monkeypatch.setattr(pipeline, "_TARGET_CACHE_SHARE", 0)


@pytest.fixture
def history():
    with contextlib.closing(History(history_path())) as opened:
        yield opened


def fill(history, secret_every=0):
    """Interleaves two chats, so that they share pages. Only the first has the secret."""
    chance = random.Random(secret_every)
    chats = [Chat(history, ChatSettings(system)) for system in (SECRET, "")]
    for number in range(60):
        for chat, word in zip(chats, (SECRET, "otter"), strict=True):
            message = chat.add("user", f"{word}{number} " * chance.choice([1, 9, 60, 900]))
            message.content += f" more {word}" * chance.randrange(30)
            history.update(message)
    return chats


def test_the_history_keeps_no_trace_and_loses_no_other_chat(history, home):
    secret, other = fill(history)
    assert holding_it(home) == {".sqlite"}
    with contextlib.closing(History(history_path())) as second_window:
        history.delete(secret.id)
        assert holding_it(home) == set()
        assert [found.id for found in second_window.search("otter59")] == [other.id]
        reopened = Chat.reopen(second_window, other.id)
    assert [vars(m) for m in reopened.thread] == [vars(m) for m in other.thread]


def test_a_file_that_another_program_keeps_with_a_log_is_cleared_too(history, home):
    with contextlib.closing(sqlite3.connect(history_path())) as other:
        other.executescript("PRAGMA journal_mode = WAL; SELECT * FROM chats")
        with contextlib.closing(History(history_path())) as window:
            (chat := Chat(window, ChatSettings())).add("user", SECRET)
            assert holding_it(home) == {".sqlite-wal"}
            window.delete(chat.id)
            assert holding_it(home) == set()


def test_erasing_that_fails_is_reported_and_done_later(history, home, monkeypatch):
    (chat := Chat(history, ChatSettings())).add("user", SECRET)
    history._db.set_authorizer(lambda action, *_: int(action == sqlite3.SQLITE_ATTACH))
    with pytest.raises(localspec.LocalspecError, match="may hold traces"):
        history.delete(chat.id)
    with contextlib.closing(History(history_path())) as later:
        assert (later.preference("vacuumed"), holding_it(home)) == ("1", set())


async def test_what_a_release_left_of_a_deleted_chat_goes_at_the_next_start(model, home):
    async with chatting(model) as user:
        await user.ask(LONG)
    with contextlib.closing(sqlite3.connect(history_path())) as db:
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON")
        db.executescript("PRAGMA secure_delete = OFF; DELETE FROM chats")
    assert holding_it(home) == {".sqlite", ".zip"}
    async with chatting(model) as user:
        await user.until(lambda: user.app.loaded)
        assert holding_it(home) == set()


@pytest.mark.parametrize("megabytes", [0, 4096])
async def test_deleting_clears_every_models_prompts_and_what_up_recalls(
    model, home, tmp_path, megabytes
):
    async with chatting(tiny.scripted_model(tmp_path / "b.gguf", ["b"], context=2048)) as user:
        await user.ask("kept")
        await user.press("ctrl+n")
        await user.ask(LONG)
    assert holding_it(home) == {".sqlite", ".zip"}
    async with chatting(model, resume=True, disk_cache=megabytes) as user:
        await user.ask(SECRET)
        await user.delete()
        assert holding_it(home) == set()
        await user.press("ctrl+z", "ctrl+z")
        assert user.screen.composer.text == ""
        await user.press("up", "up", "up")
        assert user.screen.composer.text == "kept"
    assert holding_it(home) == set()


async def test_deleting_clears_the_models_memory_of_that_chat_alone(model):
    async with chatting(model) as user:
        await user.ask("otters " * 60)
        kept = user.screen.chat
        await user.press("ctrl+n")
        await user.ask(LONG)
        await user.pause_after_typing(LONG)
        user.app.reads_ahead = False
        await user.delete()
        await user.ask(LONG)
        assert user.screen.stream.stats.cached_tokens < 30
        user.screen.open(kept)
        await user.ask("And?")
        assert user.screen.stream.stats.cached_tokens > 420


@pytest.mark.usefixtures("spilling")
@pytest.mark.parametrize("then", ["quits", "reloads", "goes on"])
async def test_another_window_writes_nothing_of_a_deleted_chat(model, home, history, then):
    async with chatting(model) as user:
        await user.ask(LONG)
        await user.settled()
        history.delete(user.screen.chat.id)
        if then == "reloads":
            await user.enter("/context 1k")
            await user.until(lambda: user.app.loaded and user.app.loaded.context == 1024)
        for letter in "abcdef" if then == "goes on" else "":
            await user.press("ctrl+n")
            await user.ask(letter * 400)
        await user.settled()
        assert holding_it(home) == set()
    assert holding_it(home) == set()


async def test_a_chat_deleted_while_another_window_writes_it_is_cleared(model, home, monkeypatch):
    store = disk.DiskPromptCache.store

    def store_after_a_delete(*arguments):
        with contextlib.closing(History(history_path())) as other:
            other.delete(other.search()[0].id)
        return store(*arguments)

    monkeypatch.setattr(disk.DiskPromptCache, "store", store_after_a_delete)
    async with chatting(model) as user:
        await user.ask(LONG)
    assert holding_it(home) == set()


@pytest.mark.usefixtures("spilling")
async def test_text_that_was_read_ahead_and_never_sent_is_not_kept(model, home):
    async with chatting(model) as user:
        await user.ask("Hi")
        for letter in "abcdef":
            await user.pause_after_typing(letter + LONG)
        assert (
            max(
                len(sequence.tokens)
                for sequence in user.app.model_host._model._engine.target.sequences
            )
            > 400
        )
        assert holding_it(home) == set()
    assert holding_it(home) == set()


async def test_a_replaced_system_prompt_and_title_are_not_kept(model, home):
    async with chatting(model) as user:
        await user.enter(f"/system {LONG * 2}")
        await user.ask("Hi")
        await user.enter(f"/rename {SECRET * 900}")
    assert holding_it(home) == {".sqlite", ".zip"}
    async with chatting(model, resume=True) as user:
        await user.until(lambda: user.app.loaded)
        await user.enter("/rename Other")
        await user.enter("/system Be brief")
        await user.settled()
        assert holding_it(home) == set()
    assert holding_it(home) == set()


@pytest.mark.parametrize(
    ("settings", "flags", "files"),
    [({}, {}, 1), ({"disk_cache": 0}, {}, 0), ({"disk_cache": 9}, {"disk_cache": 0}, 0)],
)
async def test_the_disk_cache_is_on_unless_turned_off(model, settings, flags, files):
    async with chatting(model, defaults=Defaults(load=settings), **flags) as user:
        await user.ask(LONG)
        assert user.app.load_options.get("disk_cache", 0) == 0  # So no preset turns it on.
    assert len(disk.sizes()) == files
