import os

import pytest

import localspec
from localspec.settings.reader import read_defaults
from localspec.settings.values import ChatSettings, Preset, settings_path
from localspec.settings.writer import allow_tool, save_preset
from tests.support.systems import windows_lacks

OLD = "version = 1\n\n[chat]  # mine\ntop_k = 3\n\n[mcp.files]\ncommand = 'x'\n"
CODER = Preset("fox", 'Say "no"\n[x]', {"seed": 1}, {"context": 300, "draft": None})


@pytest.fixture
def old(home):
    home.mkdir()
    settings_path().write_text(OLD)


def test_version_1_of_the_settings(tmp_path):
    text = (
        'version = 1\nread_ahead = false\n[load]\ndraft = "none"\n[chat]\nsystem = "é"\ntop_k = 3\n'
    )
    (tmp_path / "s.toml").write_text(text, "utf-16", newline="\r\n")
    defaults = read_defaults(tmp_path / "s.toml")
    assert (defaults.read_ahead, defaults.load) == (False, {"draft": None})
    assert defaults.chat == ChatSettings("é", {"top_k": 3})


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("# top_p\n[chat]\ntop_p = 7\n", "line 3: top_p"),
        ("[chat]\n\ntemprature = 1\nseed = 1", "line 3: .*Did you mean temperature"),
        ("\n[chat\n", "line 2"),
        ('\nmodel = "x', "line 2"),
        ("temperature = 1", r"line 1: .*under \[chat\]"),
        ('[load]\ncontext = "big"', "line 2: context"),
        ("version = 3", "newer"),
        ("[presets.a]\nmodel = 'x'\n[presets.b]\nmodel = 1", "line 4: model must be"),
        ("[presets.a]\ncontxt = 9", "line 2: .*Did you mean context"),
        ("[presets]\nmodel = 'x'", r"line 2: .*\[presets.NAME\]"),
        ("\n[mcp.a]\nargs = []", "line 2: .*needs a command"),
        ("[mcp.a]\ncommand = 'x'\nargs = [1]", "line 3: args must be a list"),
        ("[mcp.a]\ncommand = 'x'\ntimeout = 0", "line 3: timeout"),
        ("[mcp.a]\nurl = 'localhost:1'", "line 1: its url must start with http"),
        ("[mcp.a]\nurl = 'http://a'\ncommand = 'x'", "line 1: it has a command"),
        ("[mcp.a]\nheaders = 'Bearer KEY'", r"line 2: headers must be a table [a-z ]*\.$"),
        ("chat = 1", r"line 1: .*\[chat\]"),
    ],
)
def test_an_error_in_the_settings_names_its_line(tmp_path, text, told):
    (tmp_path / "s.toml").write_text(text, "utf-8")
    with pytest.raises(localspec.OptionError, match=told):
        read_defaults(tmp_path / "s.toml")


@pytest.mark.usefixtures("old")
def test_saving_keeps_the_rest_of_the_file():
    save_preset("my.coder", Preset("other", load={"threads": 1}))
    save_preset("my.coder", CODER)
    allow_tool("files", "read")
    defaults = allow_tool("files", "list")
    assert defaults == read_defaults()
    assert (defaults.preset("my.coder"), defaults.chat.options) == (CODER, {"top_k": 3})
    assert defaults.mcp["files"].allow == ["read", "list"]
    assert settings_path().read_text().startswith("version = 2\n\n[chat]  # mine\n")
    with pytest.raises(localspec.OptionError, match=r"Choose from my\.coder"):
        defaults.preset("absent")


@pytest.mark.parametrize(
    ("encoding", "system"),
    [
        *(("cp1252", text) for text in ("Sois bref, s'il te plaît", "Señor", "½ cup", "Grüße")),
        ("cp1250", "Odpowiadaj krótko i zwięźle."),
        ("cp1251", "Привет"),
        ("cp932", "簡潔に答えてください。"),
        *((encoding, "é") for encoding in ("utf-16", "utf-16-le", "utf-8-sig")),
    ],
)
def test_a_file_in_any_encoding_opens_and_is_never_garbled(home, encoding, system):
    home.mkdir()
    settings_path().write_text(f'[chat]\nsystem = "{system}"\n', encoding, newline="\r\n")
    before = settings_path().read_bytes()
    if encoding == "utf-8-sig":
        assert save_preset("coder", CODER).presets == {"coder": CODER}
    else:
        with pytest.raises(localspec.OptionError, match="Save it as UTF-8"):
            save_preset("coder", CODER)
        assert settings_path().read_bytes() == before
    told = []
    assert read_defaults(notify=told.append).chat.system == system
    assert len(told) == (encoding != "utf-8-sig")


def test_a_preset_can_be_saved_before_there_is_a_file():
    assert save_preset("coder", CODER).presets == {"coder": CODER} == read_defaults().presets


@pytest.mark.usefixtures("old")
@windows_lacks("fork")
def test_a_kill_while_saving_leaves_the_old_file():
    if not (child := os.fork()):
        os.fsync = lambda _: os._exit(9)
        save_preset("coder", CODER)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert settings_path().read_text() == OLD
    assert list(save_preset("coder", CODER).presets) == ["coder"]


def test_a_saved_preset_finds_its_files_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.gguf").touch()
    load = {"draft": ["smollm2", "a.gguf"], "lora": [tmp_path / "a.gguf"], "projector": "a.gguf"}
    whole = str(tmp_path / "a.gguf")
    saved = save_preset("p", Preset(load=load)).preset("p").load
    assert saved == {"draft": ["smollm2", whole], "lora": [whole], "projector": whole}


@pytest.mark.parametrize("path", [r"C:\Users\me", r"D:\models"])
def test_a_windows_path_in_double_quotes_is_explained(home, path):
    home.mkdir(exist_ok=True)
    settings_path().write_text(f'model = "{path}"')
    with pytest.raises(localspec.OptionError, match="in single quotes"):
        read_defaults()
