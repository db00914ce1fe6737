"""The chat, driven by Pilot, on real generated models."""

import os
import threading

import pytest
from textual import events
from textual.widgets import OptionList

from localspec.backend.model.quantise import quantise
from localspec.engine.cache import disk
from localspec.loading import diagnosis
from localspec.loading.capacity import Capacity
from localspec.settings.values import Defaults
from localspec.text.input.default_templates import CHATML
from localspec_registry.install.import_files import import_path
from localspec_registry.library import catalog
from localspec_registry.progress import ignore
from localspec_tui.chat.history import history_path
from tests.support import tiny
from tests.support.chatting import chatting


@pytest.fixture
def starter(monkeypatch):
    """The model that is offered on a machine with 16 GB of memory and no GPU."""
    monkeypatch.setattr(Capacity, "here", lambda: Capacity(0, 15e9))
    return catalog.find("qwen3.5:4b")[0]


@pytest.mark.parametrize("key", ["enter", "s"])
async def test_a_first_run_downloads_a_starter_and_chats(hub, says, files, starter, key):
    entry = starter if key == "enter" else catalog.find("smollm2")[0]
    for each, path in ((entry, says("Hel", "lo")), (catalog.find(entry.draft)[0], files["good"])):
        hub.put(each.repo, each.file, path)
    async with chatting() as user:
        await user.until("Welcome")
        assert starter.name in user.sees
        assert "not been checked" in user.sees
        await user.press(key)
        await user.until(lambda: user.app.loaded)
        assert user.app.loaded.name == entry.name
        hub.requests.clear()
        await user.ask("Hi")
        assert "Hello" in user.sees
        assert hub.requests == []


async def test_a_small_model_is_not_offered_beside_one_of_about_its_size(monkeypatch):
    monkeypatch.setattr(Capacity, "recommend", lambda _: catalog.find("qwen3.5:2b")[0])
    async with chatting() as user:
        await user.until("Enter download")
        assert "small model" not in user.sees


async def test_a_download_can_fail_and_be_cancelled(hub, files, starter):
    async with chatting() as user:
        await user.until("Welcome")
        await user.press("enter")
        await user.until("Enter try again")
        hub.put(starter.repo, starter.file, files["target"])
        hub.faults[starter.file] = ["stall"]
        await user.press("enter")
        await user.until("Downloading")
        await user.press("escape")
        await user.until("No model is loaded. F4")
        assert user.app.loaded is None


async def test_escape_at_the_download_question_goes_back_to_the_chat(says):
    async with chatting(says("ok")) as user:
        await user.ask("Hi")
        await user.enter("/model qwen3:8b")
        await user.until("Enter download")
        await user.press("escape", *"and", "enter")
        await user.until(lambda: user.thread == ["Hi", "ok", "and", "ok"])
        await user.enter("/model all-minilm")
        await user.until("all-minilm cannot chat")
        await user.enter("/model qwen3:8b")
        await user.until("F4 other models")
        await user.press("f4")
        await user.until("qwen3.8:27b")


async def test_the_list_of_models_filters_as_you_type(tmp_path):
    for name in ("fox-[b]", "owl-dx"):
        tiny.scripted_model(tmp_path / f"{name}.gguf", ["ok"])
    import_path(tmp_path, "q8_0", ignore, quantise)
    async with chatting("fox-[b]") as user:
        await user.until(lambda: user.app.loaded)
        await user.press("f4")
        await user.until("fox-[b] · draft: lookup")
        await user.press(*"4b vision")
        await user.until("qwen3.5:4b-q4_k_m · draft: built-in")
        assert ("gemma3:4b" in user.sees, "qwen3:4b" in user.sees) == (True, False)
        assert "tools vision think" in user.sees
        await user.press("x", "enter")
        await user.until("No model has these words")
        await user.press("ctrl+u", *"dx", "ctrl+d")
        await user.until("Draft for owl-dx")
        await user.press("escape", "enter")
        await user.until(lambda: user.app.loaded and user.app.loaded.name == "owl-dx")


async def test_figures_sources_and_the_race(says):
    path = says(*(f"w{n} " for n in range(30)))
    async with chatting(path, draft=path) as user:
        await user.enter("/set speculation 3")
        await user.ask("Hi")
        assert (user.sees.count("tok/s"), "accepted" in user.sees) == (1, False)
        await user.press("f2")
        await user.until("One token takes")
        assert all(word in user.sees for word in ("guesses accepted", "tokens a step", "CPU"))
        assert "tok/s" not in user.sees
        assert {source for _, source in user.screen.stream.turn.pieces} == {"draft", "target"}
        await user.enter("/race")
        await user.until("The texts are identical")
        await user.press("escape")
        assert len(user.thread) == 2


async def test_markup_and_escapes_are_shown_as_text(says, tmp_path):
    nasty = "[/INST] [/ [b"
    (tmp_path / "[b.txt").write_text("attached")
    async with chatting(says(nasty, " \x1b]0;title\x07")) as user:
        await user.ask(nasty)
        assert user.sees.count(nasty) == 3
        assert "␛]0;title␇" in user.sees
        await user.enter(f"/attach {tmp_path}/[b.txt")
        await user.until("Attached: [b.txt")
        await user.enter("/attach [/absent")
        await user.until(f"Cannot read [{os.sep}absent")
        await user.open_sidebar()
        await user.until(lambda: user.sees.count(nasty) == 4)
        await user.press("ctrl+d")
        await user.until(f"Delete “{nasty}”")
        assert "\x1b" not in user.sees


async def test_a_paste_is_one_unsent_message(says):
    async with chatting(says("ok")) as user:
        lines = [f"    line {number}" for number in range(5)]
        user.app.post_message(events.Paste("\r".join(lines)))
        await user.until("line 4")
        await user.press("ctrl+j", "x")
        assert (user.screen.composer.text, user.thread) == ("\n".join([*lines, "x"]), [])
        await user.press("enter")
        await user.until(lambda: user.thread[1:] == ["ok"])
        await user.press("up")
        assert user.screen.composer.text == user.thread[0] == "\n".join([*lines, "x"])


async def test_code_survives_a_click_and_a_theme_and_copies_exactly(says):
    async with chatting(says("```python\n", "def f():\n", "\treturn [/b]  \n", "```")) as user:
        await user.ask("Hi")
        await user.pilot.click("#transcript", offset=(6, 7))
        await user.enter("/theme")
        await user.until(lambda: not user.app.current_theme.dark)
        assert "def f():" in user.sees
        await user.enter("/code")
        await user.until(lambda: user.app.clipboard == "def f():\n\treturn [/b]  ")
        await user.press("ctrl+o")
        await user.until(lambda: user.app.clipboard == user.thread[1])


async def test_escape_stops_a_prefill(says, held):
    async with chatting(says("ok")) as user:
        await user.until(lambda: user.app.loaded)
        held.set()
        await user.enter("x" * 300)
        await user.until("Reading the prompt")
        assert user.app.history.recent_prompts() == ["x" * 300]
        await user.press("escape")
        await user.until("stopped")
        held.clear()
        await user.ask("Again")
        assert user.thread[1:] == ["", "Again", "ok"]


@pytest.mark.parametrize("key", [pytest.param("escape", marks=pytest.mark.slow), "ctrl+c"])
async def test_stopping_keeps_the_partial_reply_and_the_view_stays_where_it_was_put(says, key):
    async with chatting(says("line\n\n", loop=True, context=60000), context=60000) as user:
        await user.enter("/set speculation off")
        await user.enter("Hi")
        transcript = user.screen.transcript
        await user.until(lambda: transcript.scroll_y > 60)
        await user.press("pageup")
        put, length = transcript.scroll_y, transcript.max_scroll_y
        await user.until(lambda: transcript.max_scroll_y > length)
        assert transcript.scroll_y == put
        await user.press(key)
        assert user.app.is_running
        saved = user.app.history.load(user.screen.chat.id).messages[1]
        assert (saved.content, saved.finish) == (user.thread[1], "cancelled")
        assert saved.content.count("line") > 30


async def test_opening_the_chat_that_is_open_does_not_stop_its_reply(says, held):
    async with chatting(says("ok")) as user:
        await user.until(lambda: user.app.loaded)
        held.set()
        await user.enter("Hi")
        await user.open_sidebar()
        await user.press("enter")
        await user.until(lambda: not user.screen.sidebar)
        held.clear()
        await user.until(lambda: not user.screen.busy)
        assert user.thread == ["Hi", "ok"]


async def test_reasoning_is_folded(says):
    template = CHATML.replace("assistant\n", "assistant\n<think>\n")
    async with chatting(says("Secret plan", "</thi", "nk>", "Yes", template=template)) as user:
        await user.ask("Hi")
        assert "▸ Thought · 2 words" in user.sees
        assert "Secret" not in user.sees
        await user.press("ctrl+t")
        await user.until("Secret plan")
        assert "think>" not in user.sees


async def test_regenerate_edit_and_versions(says):
    async with chatting(says("ok")) as user:
        await user.ask("one")
        await user.press("ctrl+r")
        await user.until("version 2 of 2")
        await user.press("ctrl+g")
        await user.until("Edit which")
        await user.press("enter")
        await user.until("Editing")
        await user.ask("two")
        assert user.thread == ["two", "ok"]
        await user.enter("/versions")
        await user.until("Question 1, version 1: one")
        await user.press("enter")
        await user.until(lambda: user.thread == ["one", "ok"])


async def test_history_continues_and_the_sidebar_manages_it(says):
    path = says("ok")
    async with chatting(path) as user:
        await user.ask("about otters")
        await user.press("ctrl+n")
        await user.enter("/system Be brief")
        await user.ask("about badgers")
    async with chatting(resume=True) as user:
        assert (user.thread[0], user.screen.chat.settings.system) == ("about badgers", "Be brief")
        await user.until(lambda: user.app.loaded)
        await user.open_sidebar()
        await user.press(*"ott")
        await user.until(lambda: user.screen.sidebar.query_one(OptionList).option_count == 1)
        await user.press("ctrl+e")
        await user.until("Title")
        await user.press(*"Zoo", "enter")
        await user.until("Zoo")
        await user.press("enter")
        await user.until(lambda: user.thread[0] == "about otters")
        await user.enter("/delete")
        await user.until("for good")
        await user.press("down", "enter")
        await user.until(lambda: [c.title for c in user.app.history.search()] == ["about badgers"])


async def test_a_long_chat_is_cached_on_disk_until_it_is_deleted(says):
    path = says("ok", context=2048)
    async with chatting(path) as user:
        await user.ask("otters " * 60)
        await user.press("ctrl+n")
        await user.ask("badgers " * 60)
    assert len(disk.sizes()) == 2
    async with chatting(resume=True, defaults=Defaults(read_ahead=False)) as user:
        await user.until(lambda: user.app.loaded)
        await user.ask("And?")
        assert user.screen.stream.stats.cached_tokens > 480
        await user.enter("/delete")
        await user.until("for good")
        await user.press("down", "enter")
        await user.until(lambda: len(disk.sizes()) == 1)
    [kept] = map(disk._describe, disk.folder().iterdir())
    assert tiny.byte_token("g") not in kept.tokens


async def test_a_long_chat_is_drawn_as_it_is_scrolled(says):
    async with chatting(says("ok")) as user:
        for number in range(100):
            user.screen.chat.add("user", f"message {number}.")
        user.screen.show_thread()
        await user.until("message 99.")
        assert "message 0." not in user.screen.transcript.text
        await user.press(*["pageup"] * 25)
        await user.until("message 0.")


async def test_a_damaged_history_is_reported_and_the_chat_works(says, home):
    home.mkdir()
    history_path().write_bytes(b"rubbish" * 1000)
    async with chatting(says("ok")) as user:
        await user.until(lambda: "The file is untouched" in " ".join(user.sees.split()))
        await user.ask("Hi")
        assert user.thread == ["Hi", "ok"]
    assert history_path().read_bytes() == b"rubbish" * 1000


async def test_the_settings_form_and_completion(says):
    async with chatting(says("a ", "b ", "c ")) as user:
        await user.press(*"/sett", "tab")
        assert user.screen.composer.text == "/settings "
        await user.press("enter")
        await user.until("Settings of this chat")
        await user.press("tab", *"-1", "ctrl+s")
        await user.until("temperature must be")
        await user.press("home", "delete", *["tab"] * 17, "2", "enter")
        await user.until(lambda: user.screen.chat.settings.options)
        await user.ask("Hi")
        assert user.thread[1] == "a b "
        await user.enter("/hlep")
        await user.until("Did you mean /help")
        await user.press("f1")
        await user.until("Command palette")


async def test_a_message_that_waits_for_a_failing_load_is_answered(says, unloadable):
    broken, sent = unloadable(), threading.Event()
    async with chatting(says("ok")) as user:
        await user.until(lambda: user.app.loaded)
        user.app.model_host._thread.submit(sent.wait, 60)
        await user.app.use(str(broken))
        await user.app.use(str(broken))
        await user.enter("Hi")
        sent.set()
        await user.until(lambda: user.app.loaded and not user.screen.busy)
        assert (user.thread, "cannot load" in user.screen.transcript.text) == (["Hi", "ok"], True)


async def test_switching_models_frees_the_old_and_survives_a_failed_load(tmp_path, unloadable):
    for name in ("first", "second"):
        tiny.scripted_model(tmp_path / f"{name}.gguf", [name])
    unloadable()
    import_path(tmp_path, "q8_0", ignore, quantise)
    async with chatting("first") as user:
        await user.ask("Hi")
        old = user.app.model_host._model
        await user.enter("/model broken")
        await user.until("The chat goes back")
        assert "cannot load" in user.sees
        assert old._engine.thread.closed
        await user.until(lambda: user.app.loaded)
        await user.press("f4")
        await user.until("first · draft")
        await user.press("down", "enter")
        await user.until(lambda: user.app.loaded and user.app.loaded.name == "second")
        await user.ask("Again")
        assert user.thread == ["Hi", "first", "Again", "second"]


@pytest.mark.parametrize("on", [True, False])
async def test_reading_ahead_prefills_an_attachment_if_it_is_on(says, typing_pause, tmp_path, on):
    (tmp_path / "notes.txt").write_bytes(("é" * 100).encode("utf-16"))
    async with chatting(says("ok"), defaults=Defaults(read_ahead=on)) as user:
        await user.until(lambda: user.app.loaded)
        await user.enter(f"/attach {tmp_path}/notes.txt")
        await user.until("Attached")
        if on:
            await user.until(
                lambda: any(
                    len(s.tokens) > 200 for s in user.app.model_host._model._engine.target.sequences
                )
            )
        await user.ask("Sum up")
        assert (user.screen.stream.stats.cached_tokens > 200) == on
        assert "notes.txt · 1 line" in user.sees
        assert user.screen.chat.thread[0].text() == f"notes.txt:\n```\n{'é' * 100}\n```\n\nSum up"


async def test_an_unused_gpu_is_mentioned_once(says, monkeypatch):
    looked = []
    finding = diagnosis.Finding("unused", None, about_gpu=True)
    monkeypatch.setattr(diagnosis, "examine", lambda: looked.append(1) or [finding])
    for time_number in (1, 2):
        async with chatting(says("ok"), gpu_layers=0) as user:
            await user.until(lambda: len(looked) == time_number)  # noqa: B023
            await user.app.workers.wait_for_complete()
            assert ("not using" in user.screen.transcript.text) == (time_number == 1)


async def test_it_says_once_that_distilling_may_help_where_lookup_does_not(says):
    async with chatting(says(*(f"w{n}." for n in range(120)))) as user:
        await user.ask("Hi")
        await user.until("localspec distill")
        await user.ask("Again")
        await user.app.workers.wait_for_complete()
        assert "localspec distill" not in user.sees


async def test_a_file_that_cannot_chat_is_refused_before_the_model_is_freed(says, unloadable):
    path = unloadable("bert")
    async with chatting(says("ok")) as user:
        await user.until(lambda: user.app.loaded)
        model = user.app.model_host._model
        await user.enter(f"/model {path}")
        await user.until(lambda: "cannot chat" in " ".join(user.screen.transcript.text.split()))
        assert (user.app.model_host._model, user.app.loaded.name) == (model, "m")
