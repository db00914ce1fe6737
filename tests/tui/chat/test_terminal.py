import contextlib
import re
import shutil
import signal

import pytest

from localspec.settings.values import Preset, settings_path
from localspec.settings.writer import save_preset
from localspec_tui.chat.entries import ASKING
from localspec_tui.chat.history import History, history_path
from tests.support import tiny
from tests.support.processes import wait_until
from tests.support.systems import windows_lacks
from tests.support.terminal import terminal

pytestmark = windows_lacks("pseudo-terminals of this kind")


@pytest.mark.slow
def test_a_kill_in_mid_reply_loses_next_to_nothing(smollm2):
    with terminal("chat", smollm2[0], "--draft", smollm2[1]) as first:
        first.until("Ask anything")
        first.type("/set temperature 0\r")
        first.until("temperature is now")
        first.type("Count from 1 to 200, with commas.\r")
        first.until("40,")
        first.process.kill()
    with contextlib.closing(History(history_path())) as history:
        question, answer = history.load(history.search()[0].id).messages
    assert question.content.startswith("Count")
    assert "1, 2, 3, 4, 5, 6" in answer.content
    assert answer.finish == ""

    with terminal("chat", "--continue") as second:
        second.until("cut off")
        second.until("context")
        second.type("\x11")
        wait_until(lambda: second.text() and second.process.poll() == 0)


@pytest.mark.parametrize(
    ("ending", "status", "finish"),
    [
        pytest.param("\x04", 0, "cancelled", marks=pytest.mark.slow, id="Ctrl+D"),
        pytest.param("SIGINT", 130, "cancelled", marks=pytest.mark.slow),
        ("SIGTERM", 143, "cancelled"),
        ("SIGHUP", 129, ""),
    ],
)
def test_a_copy_of_the_history_holds_the_chat_however_it_ends(tmp_path, ending, status, finish):
    path = tiny.scripted_model(tmp_path / "m.gguf", ["word "], loop=True, context=60000)
    with terminal("chat", path, "--context", 60000, "--threads", 1) as shown:
        shown.until("Ask anything")
        shown.type("Hi\r")
        shown.until("word word")
        ending = getattr(signal, ending, ending)
        if ending == signal.SIGHUP:
            shown.hang_up()
        else:
            (shown.type if isinstance(ending, str) else shown.process.send_signal)(ending)
        wait_until(
            lambda: (ending == signal.SIGHUP or shown.text()) and shown.process.poll() is not None
        )
    assert shown.process.returncode == status
    with contextlib.closing(History(shutil.copy(history_path(), tmp_path / "copy"))) as history:
        question, answer = history.load(history.search()[0].id).messages
    assert (question.content, answer.finish) == ("Hi", finish)
    if finish:
        assert "word word" in answer.content
        assert b"\x1b[?1049l" in shown.raw  # The terminal is given back.


@pytest.mark.parametrize("command", ["chat", "run"])
def test_escape_sequences_never_reach_the_terminal(tmp_path, command):
    pieces = ["\x1b]0;owned\x07", "\x9b31m", " [a](http://x\x1b]8) ", "done"]
    path = tiny.scripted_model(tmp_path / "m\x1b]0;owned\x07.gguf", pieces)
    with terminal(command, path, *["Hi"] * (command == "run")) as shown:
        if command == "chat":
            shown.until("Ask anything")
            shown.type("Hi\r")
        shown.until("done")
    assert not re.search(b"\x1b]0;owned|\xc2\x9b|\x1b]8", shown.raw)


def test_a_preset_starts_and_what_is_typed_before_the_screen_is_in_the_box(tmp_path):
    path = tiny.scripted_model(tmp_path / "m.gguf", ["one ", "two ", "three"])
    save_preset("short", Preset(str(path), options={"max_tokens": 2}))
    settings_path().write_text(settings_path().read_text(), "utf-16")
    with terminal("chat", "--preset", "short") as shown:
        shown.type("Typed straight after the command")
        shown.until(f"{ASKING} Typed straight after the command")
        shown.until("UTF-16")
        shown.type("\r")
        shown.until("reached the length limit · /continue goes on · 2 tokens")
