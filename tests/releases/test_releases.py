"""Programs written against a release, and the files that it stored, keep working."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

import localspec
from localspec.options import load_options
from localspec_registry import library, modelfile, pairing
from localspec_tui import hints
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.export import export
from localspec_tui.chat.history import History, history_path
from localspec_tui.settings.reading import read_defaults
from localspec_tui.settings.values import ChatSettings
from tests.releases import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.txt"))
# Defaults that the docs declare to have changed. The old values can still be given.
BETTER_DEFAULTS = {"context": (None, "auto"), "kv_type": ("f16", "auto")}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, home):
    """Installs what the release stored, and gives its record."""
    shutil.copytree(request.param / "home", home)
    list(record.make_models(home))
    for path in home.glob("cache/*.json"):
        path.write_text(path.read_text().replace(record.HOME_MARK, str(home)))
    return request.param


def test_names_signatures_flags_and_json_keys(release, tmp_path):
    offered = {*record.python_facts(), *record.command_facts(), *record.json_facts(tmp_path)}
    promised = (release / "interface.txt").read_text().splitlines()
    for name, (old, new) in BETTER_DEFAULTS.items():
        promised[promised.index(f"load({name}={old!r})")] = f"load({name}={new!r})"
        assert load_options({name: old})[name] == old
    assert len(promised) > 400
    assert [fact for fact in promised if fact not in offered] == []


def test_the_library_and_the_caches(release, home, monkeypatch):
    before = (home / "library.json").read_bytes()
    [counts] = json.loads((home / "cache/acceptance.v1.json").read_text())["entries"].values()
    with monkeypatch.context() as patch:
        patch.delattr(modelfile, "read_header")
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
        for name in ("exported.json", "exported.md"):
            export(chat, tmp_path / name)
            assert (tmp_path / name).read_bytes() == (home / name).read_bytes()
