"""Menus, attachments, presets, and changing the model's options inside the chat."""

import base64
import contextlib
import os
import re
import sqlite3
import subprocess
import threading
from pathlib import Path

import pytest

import localspec
from localspec.backend.model.quantise import quantise
from localspec.settings.reader import read_defaults
from localspec.settings.values import ChatSettings, Defaults, Preset
from localspec.settings.writer import save_preset
from localspec.text.input.default_templates import CHATML
from localspec_registry.install.import_files import import_path
from localspec_registry.progress import ignore
from localspec_tui.chat import attachments, completion
from localspec_tui.chat.entries import ASKING
from localspec_tui.chat.history import history_path
from localspec_tui.chat.palette import Palette
from tests.runtime.loading.test_adapters import write_adapter
from tests.support import rules, tiny, vision
from tests.support.chatting import chatting
from tests.support.systems import WINDOWS, only_windows, wine_lacks


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {"a b.txt": "spaced", "src/deep/otter.py": "x = 1", "src/out.log": "ignored"}
    files |= {"src/.gitignore": "*.log", "src/.env": "hidden", "src/data.bin": "\0\1\2" * 9}
    for name, text in files.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    if not WINDOWS:
        os.symlink("../a b.txt", "src/link.txt")
        os.mkfifo("src/pipe")
    return tmp_path / "project"


def contents(request):
    return [message["content"] for message in request[0]]


async def test_the_menu_scrolls_filters_and_runs(says):
    async with chatting(says("ok")) as user:
        await user.press("/")
        assert "/help" in user.sees
        assert "/quit" not in user.sees
        await user.press("up")
        await user.until("/quit")
        await user.press("down", "down", "down", "enter")
        await user.until("Text by source")
        await user.press(*"/dark")
        assert [each.text for each in user.screen.composer.menu.completions] == ["/theme "]
        await user.press("escape")
        assert "/theme" not in user.sees
        assert user.screen.composer.text == "/dark"


async def test_a_mention_completes_and_attaches(says, project, asked):
    async with chatting(says("ok")) as user:
        await user.press(*"@ott", "enter", *"@a", "tab")
        assert user.screen.composer.text == r"@src/deep/otter.py @a\ b.txt "
        await user.ask(user.screen.composer.text + "@nobody me@src")
        assert "+ otter.py · 1 line" in user.sees
    [text] = contents(asked[0])
    assert text.startswith("otter.py:\n```\nx = 1\n```\n\na b.txt:\n```\nspaced\n```\n\n@src/")


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        ("""s = @""; t = @" and @' @'' @/ @~ @. @.. @"/" """, []),
        ("""Compare @"a b.txt" with @'src/deep', or @src?""", ["a b.txt", "src/deep", "src"]),
        ("Explain @./", ["."]),
    ],
)
def test_a_mention_may_be_quoted_and_code_is_not_one(project, text, paths):
    assert attachments.mentioned(text) == list(map(Path, paths))


@only_windows
def test_a_mention_may_have_backslashes_and_a_drive(project):
    text = rf'See @src\deep\otter.py, @src\ and @"{project}\a b.txt".'
    paths = ["src/deep/otter.py", "src", project / "a b.txt"]
    assert attachments.mentioned(text) == list(map(Path, paths))
    for typed, whole in [(r"src\deep\ot", r"src\deep\otter.py "), (r".\a\ b", r".\a\ b.txt ")]:
        assert [each.text for each in completion.completions(f"@{typed}", dict)] == [whole]


@only_windows
@pytest.mark.parametrize(
    "command",
    [
        pytest.param("mklink /j more ..", marks=wine_lacks("junctions"), id="junction"),
        pytest.param("echo a> more && attrib +h more", id="hidden"),
    ],
)
def test_a_folder_leaves_out_what_windows_links_or_hides(project, command):
    subprocess.run(command, cwd="src/deep", shell=True, check=True)
    assert list(attachments.attach(project / "src/deep").texts) == ["deep/otter.py"]


async def test_a_file_that_is_not_utf8_is_named(says, project, asked):
    text = "Съешь же ещё этих мягких французских булок, да выпей чаю. " * 3
    (project / "old.txt").write_bytes(text.encode("cp1251"))
    async with chatting(says("ok")) as user:
        await user.ask("@old.txt")
        assert "1251" in user.sees
    assert text.rstrip() in contents(asked[0])[0]


def test_a_folder_gives_its_visible_text_files(project, monkeypatch):
    folder = attachments.attach(project / "src")
    assert folder.texts == {"src/deep/otter.py": "x = 1"}
    assert folder.summary == "1 file, without 1 that cannot be read"
    with pytest.raises(localspec.OptionError, match="not a file"):
        attachments.attach(Path(os.devnull) if WINDOWS else project / "src/pipe")
    monkeypatch.setattr("localspec.text.documents.folders.MAX_FILES", 1)
    with pytest.raises(localspec.OptionError, match="Attach a part"):
        attachments.attach(project)


def test_a_file_that_is_no_image_is_refused_before_it_joins_a_chat(tmp_path):
    (path := tmp_path / "saved.png").write_text("<html>Not found</html>")
    with pytest.raises(localspec.OptionError, match=r"saved\.png is not a PNG"):
        attachments.attach(path)


async def test_an_image_goes_to_a_model_that_sees_and_later_by_name(says, tmp_path, asked):
    (tmp_path / "a.png").write_bytes(vision.picture(1))
    async with chatting(vision.write_model(tmp_path / "seeing", "qwen2vl")) as user:
        await user.enter("/set max_tokens 2")
        await user.enter(f"/attach {tmp_path}/a.png")
        await user.ask("What?")
        [[image, _]] = contents(asked[0])
        assert base64.b64decode(image["image_url"]["url"].split(",")[1]) == vision.picture(1)
        assert user.screen.chat.thread[1].finish in ("length", "stop")
        await user.enter(f"/attach {tmp_path}/a.png")
        await user.enter(f"/model {says('ok')}")
        await user.until("This model cannot see a.png")
        await user.press("escape")
        await user.ask("And?")
        assert contents(asked[-1])[::2] == ["[Image: a.png]\n\nWhat?", "And?"]


async def test_an_image_for_a_text_model_is_refused_before_it_is_sent(says, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.png").write_bytes(vision.picture(1))
    async with chatting(says("ok")) as user:
        await user.until(lambda: user.app.loaded)
        await user.enter(f"/attach {tmp_path}/a.png")
        await user.until("cannot see images such as a.png")
        await user.enter(typed := f"@{tmp_path}/b.png What?")
        await user.until("cannot see images such as b.png")
        assert (user.screen.composer.text, user.screen.unsent.attachments, user.thread) == (
            typed,
            [],
            [],
        )


async def test_an_attachment_does_not_follow_into_another_chat(says, project, asked):
    async with chatting(says("ok")) as user:
        await user.enter("/attach src/deep/otter.py")
        await user.until("Attached")
        await user.enter("/new")
        await user.ask("Hi")
    assert contents(asked[0]) == ["Hi"]


@pytest.mark.parametrize("typed", ["/exit", "/bye", "ctrl+d"])
async def test_the_chat_quits_as_ollama_does(says, typed):
    async with chatting(says("ok")) as user:
        await user.press("x", "left", "ctrl+d")
        assert (user.screen.composer.text, user.app.return_code) == ("", None)
        await user.press(*([*typed, "enter"] if "/" in typed else [typed]))
        assert user.app.return_code == 0


async def test_clear_forgets_the_turns_and_keeps_the_settings(says, asked):
    async with chatting(says("ok")) as user:
        await user.enter("/system Be brief")
        await user.ask("one")
        await user.press(*"/clear", "enter")
        await user.ask("two")
        assert contents(asked[-1]) == ["Be brief", "two"]
        assert user.app.history.recent_prompts() == ["one", "two"]


async def test_a_part_of_a_name_is_enough_where_one_name_has_it(tmp_path):
    for name in ("fox-135m", "fox-360m"):
        tiny.scripted_model(tmp_path / f"{name}.gguf", ["ok"])
    import_path(tmp_path, "q8_0", ignore, quantise)
    save_preset("terse", Preset(system="Be brief"))
    async with chatting("fox-135m") as user:
        await user.enter("/model fox")
        await user.until("fox could mean fox-135m or fox-360m")
        await user.enter("/model 360M")
        await user.until(lambda: user.app.loaded and user.app.loaded.name == "fox-360m")
        await user.enter("/draft 135m")
        await user.until(lambda: user.app.load_options.get("draft") == "fox-135m")
        await user.enter("/preset ters")
        await user.until(lambda: user.screen.chat.settings.system == "Be brief")
        await user.enter("/system Ramble")
        await user.until(lambda: user.screen.chat.settings.system == "Ramble")
        await user.enter("/model terse")
        await user.until(lambda: user.screen.chat.settings.system == "Be brief")


@pytest.mark.slow
async def test_an_adapter_is_loaded_and_taken_off(files, tmp_path):
    write_adapter(adapter := tmp_path / "adapter.gguf")
    settings = ChatSettings(options={"temperature": 0, "max_tokens": 12})
    async with chatting(files["target"], defaults=Defaults(chat=settings), lora=[adapter]) as user:
        replies = []
        for line in ("/think off", "/lora none", f"/lora {adapter}"):
            await user.enter(line)
            await user.press("ctrl+n")
            await user.ask("Hi")
            replies.append(user.thread[1])
        assert replies[0] == replies[2] != replies[1]


async def test_a_refused_message_is_in_no_later_prompt_and_fits_a_larger_context(says, asked):
    path = says("ok", context=2048)
    async with chatting(path, context=128) as user:
        await user.ask("one")
        await user.ask("x" * 200)
        assert "/context" in user.sees
        await user.ask("two")
        assert contents(asked[-1]) == ["one", "ok", "two"]
    async with chatting(path, resume=True, context=128) as user:
        await user.ask("y" * 200)
        await user.enter("/context 1k")
        await user.press("ctrl+r")
        await user.until(lambda: user.thread[-1] == "ok")
        assert user.app.loaded.context == 1024
        assert contents(asked[-1]) == ["one", "ok", "two", "ok", "y" * 200]


@pytest.mark.slow
async def test_the_draft_and_thinking_change_and_a_failed_reload_goes_back(says, asked):
    path = says("ok")
    async with chatting(path) as user:
        await user.enter(f"/draft {path}")
        await user.enter("/think off")
        await user.ask("Hi")
        assert (user.app.loaded.drafts, asked[-1][1]["think"]) == (["m"], False)
        await user.enter("/draft absent.gguf")
        await user.until("The chat goes back")
        await user.ask("Again")
        assert (user.thread[-1], user.app.loaded.drafts) == ("ok", ["m"])


@pytest.mark.slow
async def test_a_preset_is_saved_and_used(says, tmp_path, asked):
    first, other = says("first"), tiny.scripted_model(tmp_path / "other.gguf", ["other"])
    async with chatting(first, context=200) as user:
        await user.until(lambda: user.app.loaded)
        for line in ("/system Be brief", "/set seed 7", "/preset save terse"):
            await user.enter(line)
        await user.until("Saved the preset")
    assert read_defaults().preset("terse").model == str(first)
    async with chatting(other) as user:
        await user.until(lambda: user.app.loaded)
        await user.enter("/preset terse")
        await user.ask("Hi")
        assert (user.thread[1], user.app.loaded.context) == ("first", 200)
        assert (contents(asked[0]), asked[0][1]["seed"]) == (["Be brief", "Hi"], 7)


async def test_a_preset_keeps_nothing_of_the_one_before(says, asked):
    path = str(says("ok"))
    save_preset("plain", Preset(path))
    terse = Preset(path, "Be brief", {"seed": 7}, {"context": 128, "draft": path})
    async with chatting(preset=terse) as user:
        await user.press("ctrl+n")
        await user.ask("Hi")
        assert (contents(asked[0]), user.app.loaded.context) == (["Be brief", "Hi"], 128)
        await user.enter("/preset plain")
        await user.ask("Again")
        assert (contents(asked[1])[0], "seed" in asked[1][1]) == ("Hi", False)
        assert (user.app.loaded.context > 128, user.app.loaded.drafts) == (True, [])


async def test_no_chat_changes_its_model_unannounced(says, tmp_path):
    first = tiny.scripted_model(tmp_path / "first.gguf", ["one"])
    async with chatting(first) as user:
        await user.ask("Hi")
    async with chatting(says("two"), resume=True) as user:
        await user.until("This chat was with first.gguf, and m answers now")
        await user.press("ctrl+n")
        await user.open_sidebar()
        await user.press("enter")
        await user.until("This chat was with first.gguf")
        await user.ask("Again")
        assert "From here m.gguf answers, in place of first.gguf" in user.sees
        assert user.app.history.load(user.screen.chat.id).model.endswith("m.gguf")


async def test_a_reply_is_saved_once_another_program_lets_go(says, held):
    async with chatting(says("Hel", "lo")) as user:
        await user.until(lambda: user.app.loaded)
        held.set()
        await user.enter("Hi")
        with contextlib.closing(sqlite3.connect(history_path())) as other:
            other.execute("BEGIN IMMEDIATE")
            held.clear()
            await user.until(lambda: not user.screen.busy)
            await user.until("Not saved yet")
            other.rollback()
            await user.until(lambda: "Not saved yet" not in user.sees)
            saved = other.execute("SELECT content, finish FROM messages").fetchall()
    assert saved[1] == ("Hello", "stop")


async def test_the_warning_goes_if_the_very_next_try_saves(says):
    async with chatting(says("ok")) as user:
        await user.until(lambda: user.app.loaded)
        user.app.history.unsaved = "It is locked."
        user.screen.show_status()
        user.screen._frame()
        await user.until(lambda: not user.app.history.unsaved)
        assert "Not saved yet" not in user.sees


async def test_roles_show_without_colour_and_figures_show_once(says):
    async with chatting(says("an ", "answer")) as user:
        for number in range(3):
            await user.ask(f"question {number}")
        assert re.findall(r"(\S) (?:question|an answer)", user.sees) == [ASKING, "●"] * 3
        assert user.sees.count("tok/s") == 1


async def test_a_heads_draft_tokens_are_their_own_source(tmp_path):
    model, head = rules.pair(tmp_path, "eagle3", None)
    settings = ChatSettings(
        options={"temperature": 0, "max_tokens": 2 * rules.FAR_BACK, "speculation": 4}
    )
    async with chatting(model, defaults=Defaults(chat=settings), draft=head) as user:
        await user.ask("Count")
        await user.press("f2")
        await user.until("Text by source")
        assert re.search(r"draft +0%.*head +▇+ +[1-9]", user.sees, re.DOTALL)
        palette = Palette.of(user.app)
        drawn = (part for y in range(40) for part in user.screen.transcript.render_line(y))
        colours = {part.style.color.name for part in drawn}
        assert colours & {palette.head, palette.draft, palette.lookup} == {palette.head}


async def test_a_load_shows_its_stage_and_progress(says, monkeypatch):
    going_on, load = threading.Event(), localspec.load

    def slow_load(name, progress, **options):
        progress(localspec.Progress("load", "big", 1, 4))
        going_on.wait(60)
        return load(name, progress=progress, **options)

    monkeypatch.setattr(localspec, "load", slow_load)
    async with chatting(says("ok")) as user:
        await user.until(lambda: re.search("Loading big ━{5}─{15} 25%", user.sees))
        await user.enter("Hi")
        going_on.set()
        await user.until(lambda: user.thread == ["Hi", "ok"])
        assert "Loading" not in user.sees


async def test_a_selection_is_copied_without_the_margin(says):
    async with chatting(says("one two\n\n", "three four")) as user:
        await user.ask("Hi")
        top = user.screen.transcript.text.split("\n").index("one two")
        await user.pilot.mouse_down("#transcript", offset=(9, top))
        await user.pilot.hover("#transcript", offset=(9, top + 2))
        await user.pilot.mouse_up("#transcript", offset=(9, top + 2))
        await user.press("ctrl+c")
        assert user.app.clipboard == "two\n\nthree"


async def test_a_second_export_is_offered_another_name(says, project):
    async with chatting(says("ok")) as user:
        await user.ask("Two otters")
        for name in ("two-otters.md", "two-otters-2.md"):
            await user.enter("/export")
            await user.until("Export to which file")
            await user.press("enter")
            await user.until((project / name).exists)


@pytest.mark.parametrize("typed", ["export", "markdown"])
async def test_the_palette_finds_a_command_by_its_name_or_by_what_it_does(says, typed):
    async with chatting(says("ok")) as user:
        await user.press("ctrl+p", *typed)
        await user.until("/export · Save as Markdown")


async def test_a_first_load_that_fails_says_where_the_models_are(unloadable):
    async with chatting(unloadable()) as user:
        await user.until("F4 lists the models")
        assert (user.app.loaded, user.app.model_host.loading) == (None, None)


@pytest.mark.parametrize("thinks", [False, True])
async def test_thinking_that_can_have_no_effect_is_pointed_out(says, thinks):
    tags = {"special": {"<think>": 4, "</think>": 4}, "template": CHATML + "{# </think> #}"}
    async with chatting(says("ok", **(tags if thinks else {}))) as user:
        await user.until(lambda: user.app.loaded)
        await user.enter("/think high")
        await user.until("Thinking is high in this chat")
        assert ("does not think" in user.sees) is not thinks
