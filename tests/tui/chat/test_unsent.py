"""Files on their way into a message."""

import threading
from pathlib import Path

import pytest
from textual import events

from localspec_tui.chat import attachments
from tests.support import vision
from tests.support.chatting import chatting


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "my notes.txt"):
        (tmp_path / name).write_text("otters", "utf-8")
    return tmp_path / "my notes.txt"


def test_dropped_files_become_mentions_and_other_pastes_stay(notes):
    plain, escaped = notes.with_name("a.txt"), str(notes).replace(" ", "\\ ")
    for dropped in (f"{escaped} ", f"'{notes}' ", f'"{notes}"', str(notes)):
        assert attachments.mentioned(attachments.as_mentions(dropped)) == [notes]
    assert attachments.mentioned(attachments.as_mentions(f"'{plain}' {escaped}")) == [plain, notes]
    for text in ("", "a.txt", f"cat '{plain}'", str(notes.parent), f"{plain}x", "x" * 9000, "/\0"):
        assert attachments.as_mentions(text) is None


async def test_the_line_above_the_box_tells_of_a_mention_before_it_is_sent(says, notes):
    notes.with_name("b.png").write_bytes(vision.picture(1))
    async with chatting(says("ok")) as user:
        await user.until(lambda: user.app.loaded)
        user.app.post_message(events.Paste(str(notes)))
        await user.until("Attached: my notes.txt")
        user.screen.composer.put("What is @b.png?")
        await user.until("This model cannot see b.png")
        user.screen.composer.put("/export ")
        user.app.post_message(events.Paste(str(notes)))
        await user.until(lambda: user.screen.composer.text == f"/export {notes}")


async def test_the_chat_takes_keys_while_a_file_is_read(says, notes, asked, monkeypatch):
    go_on, attach = threading.Event(), attachments.attach
    monkeypatch.setattr(attachments, "attach", lambda path: go_on.wait(60) and attach(path))
    async with chatting(says("ok")) as user:
        await user.enter("/attach my notes.txt")
        await user.until("Reading my notes.txt…")
        await user.enter("/new")
        await user.enter("@a.txt Who?")
        await user.until("Reading a.txt…")
        await user.press("escape")
        assert (user.screen.composer.text, user.screen.busy) == ("@a.txt Who?", False)
        await user.press("enter", "x")
        go_on.set()
        await user.until(lambda: user.thread == ["@a.txt Who?", "ok"] and not user.screen.busy)
        assert user.screen.composer.text == "x"
        assert [each.name for each in user.screen.chat.thread[0].attachments] == ["a.txt"]

        go_on.clear()
        await user.enter("/attach absent.txt")
        await user.enter("And?")
        go_on.set()
        await user.until(lambda: "Cannot read absent.txt" in user.sees and not user.screen.busy)
        assert (user.screen.composer.text, len(user.thread)) == ("And?", 2)

        go_on.clear()
        await user.enter("/attach my notes.txt")
        await user.enter("And?")
        go_on.set()
        await user.until(lambda: len(asked) == 2)
    assert asked[1][0][-1]["content"] == "my notes.txt:\n```\notters\n```\n\nAnd?"


async def test_a_file_is_attached_once_however_often_it_is_named(says, notes):
    assert attachments.mentioned("Is @a.txt's table right?") == [Path("a.txt")]
    async with chatting(says("ok")) as user:
        for _ in range(2):
            await user.screen.unsent.attach(notes, None)
        await user.ask("Hi")
        assert [each.name for each in user.screen.chat.thread[0].attachments] == [notes.name]
