"""`run` on the chat's history, and `localspec chats`."""

import contextlib
import json

import pytest

import localspec
from localspec.api import internal
from localspec.settings.values import ChatSettings
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.history import History, history_path
from localspec_tui.chat.prompt_cache import chat_label
from tests.support import tiny
from tests.support.running import EXACT, command, run
from tests.support.texts import noise


def save(*texts, model="", settings=ChatSettings()):  # noqa: B008
    with contextlib.closing(History(history_path())) as history:
        chat = Chat(history, settings, str(model))
        for number, text in enumerate(texts):
            chat.add(("user", "assistant")[number % 2], text)


def thread(chat_id):
    with contextlib.closing(History(history_path())) as history:
        return Chat.reopen(history, chat_id).thread


def test_nothing_is_kept_unless_that_is_asked_for(usual):
    run("Hi there")
    with pytest.raises(localspec.OptionError, match="only with --save"):
        run("-c", "And then?")
    assert "No chat has been saved" in command("chats").stderr
    assert not history_path().exists()


def test_a_saved_run_is_continued(usual, sent, tmp_path):
    (tmp_path / "a.txt").write_text("Alpha")
    done = run("--save", "--system", "Be brief.", "Read it", "-f", tmp_path / "a.txt")
    assert done.stderr == "Saved as chat 1.\n"
    assert run("-c", "And then?").stderr == 'Continuing chat 1, "Read it".\n'
    assert sent[1] == [*sent[0], ("assistant", "usual"), ("user", "And then?")]
    assert sent[0] == [("system", "Be brief."), ("user", "a.txt:\n```\nAlpha\n```\n\nRead it")]
    run("-c", "--no-save", "Off the record")
    assert len(sent[2]) == 6
    assert [m.content for m in thread(1)] == ["Read it", "usual", "And then?", "usual"]
    assert (thread(1)[-1].finish, thread(1)[-1].model) == ("stop", str(usual))


def test_a_chat_brings_its_model_and_options(usual, tmp_path):
    model = tiny.scripted_model(tmp_path / "own.gguf", ["a", "b", "c"])
    save("First", "Reply", model=model, settings=ChatSettings("", {"max_tokens": 2}))
    save("Second", "Reply", model="removed-since")
    assert run("-c", "Go on").stdout == "usual\n"
    assert run("--chat", 1, "Go on").stdout == "ab\n"
    result = json.loads(run("-c", "Go on", "--max-tokens", 9, "--json").stdout)
    assert (result["text"], result["chat"]) == ("abc", 1)
    with pytest.raises(localspec.OptionError, match="no chat 3"):
        run("--chat", 3, "Go on")


def test_a_question_that_is_refused_is_not_asked_again(usual, sent):
    save("First", "Reply")
    with pytest.raises(localspec.ContextError, match="--truncate"):
        run("-c", "x " * 100, "--context", 128)
    run("-c", "Go on")
    assert sent[-1] == [("user", "First"), ("assistant", "Reply"), ("user", "Go on")]


def test_an_interrupted_reply_is_saved_as_far_as_it_got(usual, monkeypatch):
    def interrupted(reply, *_):
        next(iter(reply))
        raise KeyboardInterrupt

    monkeypatch.setattr("localspec_tui.cli.replies.stream", interrupted)
    assert run("--save", "Hi there").exit_code == 130
    assert thread(1)[1].content == "usual"


def test_without_a_prompt_a_cut_reply_goes_on(tmp_path, sent):
    model = tiny.scripted_model(tmp_path / "m.gguf", list("ABC"))
    assert "run --continue" in run(model, "Hi", "--save", "--max-tokens", 2, *EXACT).stderr
    assert run("-c", *EXACT).stdout == "C\n"
    assert sent[1] == [("user", "Hi"), ("assistant", "AB")]
    assert [(m.content, m.finish) for m in thread(1)] == [("Hi", ""), ("ABC", "stop")]
    assert "There is no prompt" in run("-c").stderr


@pytest.mark.parametrize("flags", [("--json-schema", "{}"), ("--grammar", 'root ::= "[12]"')])
def test_a_format_does_not_start_again_inside_a_cut_reply(tmp_path, flags):
    model = tiny.scripted_model(tmp_path / "m.gguf", list("[12]"))
    run(model, "Hi", "--save", "--max-tokens", 2, *flags, *EXACT)
    refused = run("-c", *flags, *EXACT)
    assert (refused.exit_code, "Ask again" in refused.stderr) == (2, True)
    assert [(m.content, m.finish) for m in thread(1)] == [("Hi", ""), ("[1", "length")]


def test_cached_prompts_go_with_their_chat(usual, home):
    def cached():
        return [path for path in home.glob("cache/prompts*/**/*") if path.is_file()]

    save("First", "Reply")
    run("-c", noise(1500), "--no-save", "--disk-cache", 100)
    assert cached() == []
    run("-c", noise(1500), "--disk-cache", 100)
    assert cached()
    internal.disk_cache.clear(chat_label(1))
    assert cached() == []


def test_chats_are_listed_and_searched():
    save("Otters", "They live beside a \x1b[2J river, mostly.")
    save("Badgers", "They dig.")
    rows = command("chats").stdout.splitlines()[1:]
    assert [(row.split()[0], row.split()[-1]) for row in rows] == [
        ("2", "Badgers"),
        ("1", "Otters"),
    ]
    assert "latest 1" in command("chats", "-n", 1).stderr
    [row] = command("chats", "RIVER", "they").stdout.splitlines()[1:]
    assert row.endswith("They live beside a ␛[2J river, mostly.")
    [found] = json.loads(command("chats", "dig", "--json").stdout)
    assert (found["id"], found["title"], found["snippet"]) == (2, "Badgers", "They dig.")
    assert "--export PATH" in command("chats", "export", 1).stderr
    assert json.loads(command("chats", '"NOT (', "--json").stdout) == []


def test_chats_are_printed_and_exported(tmp_path):
    save("Otters?", "Yes.")
    save("../Badgers", "No.")
    markdown = command("chats", "--chat", 1).stdout
    assert markdown == "# Otters?\n\n## User\n\nOtters?\n\n## Assistant\n\nYes.\n"
    command("chats", "--export", folder := tmp_path / "all")
    assert sorted(path.name for path in folder.iterdir()) == ["1-otters.md", "2-badgers.md"]
    assert (folder / "1-otters.md").read_text() == markdown
    (folder / "2-badgers.md").unlink()
    with pytest.raises(localspec.OptionError, match="replaces no file"):
        command("chats", "--export", folder)
    assert not (folder / "2-badgers.md").exists()
    command("chats", "--chat", 2, "--export", tmp_path / "b.json")
    printed = command("chats", "--chat", 2, "--json").stdout
    assert json.loads(printed) == json.loads((tmp_path / "b.json").read_bytes())
