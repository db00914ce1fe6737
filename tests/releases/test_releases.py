"""Programs written against a release, and the files that it stored, keep working."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest

import localspec
from localspec.options import load_options
from localspec.settings.reader import read_defaults
from localspec.settings.values import ChatSettings, Preset, ToolServer
from localspec_registry import library, pairing
from localspec_tui import hints
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.export import export
from localspec_tui.chat.history import History, history_path
from tests.releases import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.txt"))
# Defaults of `load` that have changed, as old and new values. The old ones can still be given.
CHANGED_DEFAULTS = {"context": (None, "auto"), "kv_type": ("f16", "auto"), "disk_cache": (4096, 0)}
since_version_2 = pytest.mark.parametrize(
    "release", RELEASES[1:], indirect=True, ids=lambda p: p.name
)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, home):
    """Installs what the release stored, and gives its record."""

    def here(stored):
        return json.dumps(str(home / stored[1]))[1:-1]

    shutil.copytree(request.param / "home", home)
    list(record.make_models(home))
    for path in home.glob("cache/*.json"):
        text = path.read_text("utf-8")
        path.write_text(re.sub(f'{record.HOME_MARK}/([^ "]*)', here, text), "utf-8")
    return request.param


def test_names_signatures_flags_and_json_keys(release, tmp_path):
    offered = {*record.python_facts(), *record.command_facts(), *record.json_facts(tmp_path)}
    promised = (release / "interface.txt").read_text("utf-8").splitlines()
    for name, (old, new) in CHANGED_DEFAULTS.items():
        before, now = (f"load({name}={value!r})" for value in (old, new))
        promised = [now if fact == before else fact for fact in promised]
        assert load_options({name: old})[name] == old
    # Which drafters have a count under `sources` depends on the clock.
    promised = [fact for fact in promised if ".sources." not in fact]
    assert len(promised) > 400
    assert [fact for fact in promised if fact not in offered] == []


def test_the_library_and_the_caches(release, home):
    """A cached header may be read again, but what was measured must stay."""
    before = (home / "library.json").read_bytes()
    [counts] = json.loads((home / "cache/acceptance.v1.json").read_text())["entries"].values()
    installed = library.scan()
    cub, fox = sorted(installed.models, key=lambda model: model.name)
    assert (cub.name, fox.name, fox.origin) == ("cub:f32", "fox:f32", "built")
    assert pairing.rank(fox, installed)[0].measured == pytest.approx(counts[0] / counts[1])
    assert not hints.is_new("A hint")
    with localspec.load("fox:f32") as model:
        assert model.drafts == ["cub:f32"]
        assert model.chat("Hi", max_tokens=5, seed=1).text()
    assert (home / "library.json").read_bytes() == before


def test_the_settings(release):
    defaults = read_defaults()
    assert (defaults.model, defaults.read_ahead) == ("fox:f32", False)
    assert defaults.load == {"draft": None, "context": 300, "kv_type": "f32"}
    options = {"temperature": 0.5, "speculation": "lookup"}
    assert defaults.chat == ChatSettings("Sois bref, s'il te plaît", options)


def test_the_chats_and_their_exports(release, home, tmp_path):
    with contextlib.closing(History(history_path())) as history:
        [found] = history.search("otters")
        chat = Chat.reopen(history, found.id)
        assert history.preference("theme") == "nord"
        assert [version.content for version in chat.versions(chat.thread[2])] == [
            "Otters?",
            "Badgers?",
        ]
        assert (chat.thread[3].finish, chat.thread[3].usage) == ("stop", "3 tokens")
        export(chat, tmp_path / "exported.md")
        assert (tmp_path / "exported.md").read_bytes() == (home / "exported.md").read_bytes()
        assert_exported_alike(chat, home / "exported.json", tmp_path)


@since_version_2
def test_a_chat_with_an_attachment_and_a_call(release, home, tmp_path):
    with contextlib.closing(History(history_path())) as history:
        [found] = history.search("Sum")
        chat = Chat.reopen(history, found.id)
        assert chat.thread[0].attachments[0].texts == {"a.txt": "2 + 3"}
        assert (chat.thread[1].calls[0].result, chat.thread[1].model) == ("5", "fox:f32")
        assert_exported_alike(chat, home / "exported with calls.json", tmp_path)


def assert_exported_alike(chat, recorded, folder):
    export(chat, folder / "exported.json")
    ours, theirs = (json.loads(path.read_bytes()) for path in (folder / "exported.json", recorded))
    assert ours == theirs | {"version": ours["version"]}


@since_version_2
def test_presets_and_tool_servers(release):
    defaults = read_defaults()
    terse = Preset("cub:f32", "Terse", {"top_k": 3}, {"parallel": 2})
    assert defaults.presets == {"terse": terse}
    assert defaults.mcp == {"notes": ToolServer("notes", ["--quiet"], allow=["search"])}


@since_version_2
def test_a_batch_that_it_began_goes_on(release, home):
    def results():
        return [json.loads(line) for line in (home / "results.jsonl").read_text().splitlines()]

    begun = results()
    done = record.run_batch(home, record.BATCH)
    assert (done.returncode, "2 of them earlier" in done.stderr) == (0, True), done.stderr
    assert [each["line"] for each in results()] == [1, 2, 3, 4]
    # Their timings show that the earlier answers were kept, and not written again.
    assert [each["stats"] for each in results()[:2]] == [each["stats"] for each in begun]
    assert results()[3]["text"] == begun[1]["text"]
