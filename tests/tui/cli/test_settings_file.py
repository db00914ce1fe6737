"""Commands obey `model` and `[load]` of `settings.toml`."""

import json
from unittest import mock

import pytest

import localspec
from localspec.settings.values import Preset, settings_path
from localspec_registry.library import index
from localspec_tui.cli.chat import open_chat
from localspec_tui.cli.loads import with_settings
from tests.support import tiny
from tests.support.running import command, records, run, write_lines
from tests.support.texts import noise


def set_up(model, load):
    settings_path().parent.mkdir(parents=True, exist_ok=True)
    text = f"model = '{model}'\n[load]\ndraft = 'none'\nthreads = 1\n{load}"
    settings_path().write_text(text, "utf-8")


def test_flags_win_over_a_preset_and_that_over_the_settings():
    set_up("usual", "context = 64\nparallel = 1")
    preset = Preset("special", load={"context": 128, "threads": 2})
    loading = {"draft": None, "threads": 2, "context": "auto", "parallel": 1}
    assert with_settings(None, {"context": "auto"}, preset) == ("special", loading)
    assert with_settings("named", {}, preset)[0] == "named"


def test_a_preset_s_name_stands_for_a_model_unless_one_has_it(files, monkeypatch):
    set_up("usual", "[presets.brief]\nmodel = 'special'\ncontext = 64\nsystem = 'Be brief'")
    assert with_settings("brief", {}) == ("special", {"draft": None, "threads": 1, "context": 64})
    with pytest.raises(localspec.ModelNotFoundError, match=r"localspec\.preset\('brief'\)"):
        localspec.load("brief")
    monkeypatch.setattr("localspec_tui.cli.chat.sys", mock.Mock())  # A terminal
    monkeypatch.setattr("localspec_tui.chat.app.ChatApp", app := mock.Mock(side_effect=EOFError))
    monkeypatch.setattr("localspec_tui.cli.chat.gc", mock.Mock())
    with pytest.raises(EOFError):
        open_chat("brief", False, {})
    _, model, _, _, preset, _ = app.call_args.args
    assert (model, preset.system) == (None, "Be brief")
    index.add("brief", files["target"], "imported")
    assert with_settings("brief", {}) == ("brief", {"draft": None, "threads": 1})


def test_run_and_a_batch(files, tmp_path):
    set_up(files["target"], "context = 64")
    prompt = "x " * 50
    with pytest.raises(localspec.ContextError, match="is 64 tokens"):
        run(prompt)
    assert run(prompt, "--context", "auto", "--max-tokens", 1).exit_code == 0
    source = write_lines(tmp_path / "in", [{"prompt": prompt}])
    assert "is 64 tokens" in records(run("--batch", source).stdout)[0]["error"]


def test_a_lone_argument_is_the_prompt_unless_it_names_a_model(tmp_path):
    set_up(tiny.scripted_model(tmp_path / "usual.gguf", ["usual"]), "")
    other = tiny.scripted_model(tmp_path / "with space.gguf", ["other"])
    assert run("Hi").stdout == run(stdin="Hi").stdout == "usual\n"
    assert run("Sum this up", stdin="text").stdout == run("long " * 80).stdout == "usual\n"
    assert run(other, stdin="text").stdout == run(other, "Hi").stdout == "other\n"
    assert "no prompt" in run(other).stderr
    with pytest.raises(localspec.LocalspecError, match=r"Did you mean smollm2.* is the prompt"):
        run("smolm2", stdin="text")


def test_show_doctor_and_pair(files):
    assert "There is no model" in command("show").stderr
    set_up(files["target"], "context = 77")

    def context(*flags):
        return json.loads(command("show", "--json", *flags).stdout)["models"][0]["context"]

    assert context() == 77 != context("--context", "auto")
    assert " 77 " in command("doctor", files["good"]).stdout.rpartition("ROLE")[2]
    assert "target uses lookup alone, as settings.toml says" in command("pair").stdout


def test_bench(files):
    set_up(files["target"], "context = 16")
    with pytest.raises(localspec.ContextError, match="is 16 tokens"):
        command("bench")


def test_an_empty_flag_takes_back_an_adapter(files):
    set_up(files["target"], "lora = 'absent.gguf'")
    with pytest.raises(localspec.LoadError, match=r"absent\.gguf"):
        run("Hi")
    assert run("Hi", "--lora", "", "--max-tokens", 1).exit_code == 0


def test_only_the_setting_puts_prompts_on_the_disk(tmp_path, home):
    model = tiny.random_model(tmp_path / "m.gguf", context=4096)
    source = write_lines(tmp_path / "in", [{"prompt": noise(2000), "max_tokens": 1}])

    def kept(load, *flags):
        set_up(model, load)
        assert run("--batch", source, *flags).exit_code == 0
        return [path for path in home.glob("cache/prompts*/**/*") if path.is_file()]

    assert kept("") == kept("disk_cache = 100", "--disk-cache", 0) == []
    assert kept("disk_cache = 100")
