"""Files that are larger than the context."""

import threading

import pytest

from localspec.api import internal
from localspec_tui.chat.chat import Chat
from tests.support import documents
from tests.support.chatting import chatting

KEY, LAMP = "The spare key of the winch hangs behind the galley.", "The lamp burns paraffin."


@pytest.fixture
def manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "manual.pdf").write_bytes(documents.manual(200, {137: KEY, 42: LAMP}))


def text_of(request):
    return " ".join(message["content"] for message in request[0])


async def ask(user, text):
    count = len(user.thread)
    await user.enter(text)
    await user.until(lambda: len(user.thread) == count + 2 and not user.screen.busy)
    return user.screen.chat.thread[-1]


async def test_each_question_gets_its_own_passages_and_says_which(says, manual, asked):
    async with chatting(says("ok", context=4096)) as user:
        first = await ask(user, "@manual.pdf Where is the winch's spare key?")
        await user.until("Of manual.pdf (200 pages) the model got only passages from page")
        await ask(user, "Thanks")
        third = await ask(user, "What about paraffin?")
        reopened = Chat.reopen(user.app.history, user.screen.chat.id).thread
    assert [(KEY in text_of(each), LAMP in text_of(each)) for each in asked[::2]] == [
        (True, False),
        (False, True),
    ]
    assert ("137" in first.notices[0], "42" in third.notices[0]) == (True, True)
    assert (reopened[1].notices, reopened[0].documents[0].unit) == (first.notices, "page")


async def test_a_file_that_fits_goes_whole_until_it_would_be_dropped(says, tmp_path, asked):
    (path := tmp_path / "notes.txt").write_text("Nothing of use.\n" * 80 + KEY, "utf-8")
    async with chatting(says("ok", context=2048)) as user:
        assert not (await ask(user, f'@"{path}" Hi')).notices
        await ask(user, "x" * 700)
        assert "lines" in (await ask(user, "Where is the winch's key?")).notices[0]
    assert text_of(asked[0]).count("Nothing of use") == 80
    assert KEY in text_of(asked[2])


async def test_a_short_file_outlasts_its_message_and_the_reply_says_so(says, tmp_path, asked):
    (path := tmp_path / "notes.txt").write_text(KEY, "utf-8")
    async with chatting(says("ok", context=1024)) as user:
        assert not (await ask(user, f'@"{path}" {"x" * 500}')).notices
        [notice] = (await ask(user, "y" * 600)).notices
    assert notice == "The model got notes.txt again with this question."
    assert KEY in asked[1][0][-1]["content"]


async def test_with_passages_off_a_long_file_is_an_error(says, manual):
    async with chatting(says("ok", context=2048)) as user:
        await user.enter("/passages sometimes")
        await user.until("Use /passages auto")
        await user.enter("/passages off")
        await user.until("the model gets whole files")
        assert (await ask(user, "@manual.pdf Where is the key?")).refused


async def test_escape_stops_a_search(says, manual, monkeypatch):
    stopped = threading.Event()

    def endless(model, documents, questions, progress):
        try:
            while not stopped.wait(0.01):
                progress(1, 4)
        finally:
            stopped.set()

    monkeypatch.setattr(internal.attached_files, "choose_passages", endless)
    async with chatting(says("ok", context=2048)) as user:
        await user.enter("@manual.pdf Where is the key?")
        await user.until("Searching the files")
        await user.press("escape")
        await user.until(lambda: stopped.is_set() and "Searching" not in user.sees)
