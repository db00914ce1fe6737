"""`run`, for one reply."""

import json

import pytest

import localspec
from localspec.options import RequestOptions, declared
from localspec.settings.values import settings_path
from localspec.text.input.default_templates import CHATML
from tests.support import tiny
from tests.support.calling import calling_model
from tests.support.running import EXACT, records, run


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--max-tokens", 5], "--max-tokens 5"),
        (["--max-tokens", 5, "--json"], "--max-tokens 5"),
        (["--max-tokens", -1, "--seed", -1, "--top-k", -1, "--context", 64], "context of 64"),
    ],
)
def test_one_line_names_the_limit_that_cut_a_reply(files, flags, told):
    for _ in range(2):
        done = run(files["target"], "Hi", *flags, *EXACT)
        assert (done.exit_code, done.stderr.count("\n")) == (0, 1)
        assert told in done.stderr


def test_flags_win_over_a_preset(files, load):
    settings_path().parent.mkdir(parents=True)
    settings_path().write_text(
        f"[presets.p]\nmodel = '{files['target']}'\nsystem = 'Be brief.'\nseed = 3\nmax_tokens = 9"
    )

    def text(*arguments):
        return json.loads(run("--preset", "p", *arguments, "--json", *EXACT).stdout)["text"]

    model = load(files["target"])
    assert text("Hi") == model.chat("Hi", "Be brief.", seed=3, max_tokens=9).text()
    assert text("Hi", "--seed", 4, "--system", "") == model.chat("Hi", seed=4, max_tokens=9).text()
    other = load(files["wrong"]).chat("Hi", "Be brief.", seed=3, max_tokens=9)
    assert text(files["wrong"], "Hi") == other.text()
    assert "Choose from p" in run("--preset", "q", "Hi").stderr


def test_a_call_is_a_line_of_json(files):
    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = json.dumps([{"name": "lamp", "parameters": parameters}])
    flags = ["--tools", tools, "--tool-choice", "lamp", "--context", 2048, "--seed", 1, *EXACT]
    call = records(run(files["target"], "Hi", *flags).stdout)[0]
    assert (call["name"], type(call["arguments"]["on"])) == ("lamp", bool)


def test_an_invalid_call_is_a_failure_and_never_a_call(tmp_path):
    tools = json.dumps([{"name": "add", "parameters": {"properties": {"a": {"not": {}}}}}])
    arguments = calling_model(tmp_path / "m.gguf", arguments={"a": 2}), "Add", "--tools", tools
    done = run(*arguments, *EXACT)
    assert (done.exit_code, done.stdout, done.stderr.count("'add'")) == (1, "", 1)
    assert '{"a": 2}' in done.stderr
    done = run(*arguments, *EXACT, "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["tool_calls"]) == (1, [])
    assert [json.loads(call["arguments"]) for call in result["invalid_tool_calls"]] == [{"a": 2}]


@pytest.mark.parametrize(
    ("pieces", "flags", "status"),
    [
        ("[1]", ["--json-schema", "{}", "--max-tokens", 2], 1),
        ("[1]", ["--json-schema", "{}", "--max-tokens", 2, "--json"], 1),
        ("[1]", ["--json-schema", "{}", "--stop", "]"], 1),
        ("[1]", ["--json-schema", "{}", "--max-tokens", 3], 0),
        ("123", ["--json-schema", "{}", "--max-tokens", 2], 1),
        ("123", ["--json-schema", "{}"], 0),
        ("123", ["--grammar", 'root ::= "123"', "--max-tokens", 2], 1),
        ("123", ["--tools", '[{"name": "f"}]', "--tool-choice", "f", "--max-tokens", 2], 1),
    ],
)
def test_a_format_that_is_cut_off_is_a_failure(tmp_path, pieces, flags, status):
    model = tiny.scripted_model(tmp_path / "m.gguf", list(pieces), context=2048)
    assert run(model, "Hi", *flags, *EXACT).exit_code == status


def test_a_prompt_that_cannot_fit_names_the_flag(files):
    with pytest.raises(localspec.ContextError, match=r"is 64 tokens.* larger --context"):
        run(files["target"], "x" * 100, "--context", 64, *EXACT)


def test_a_notice_about_the_prompt_is_told_every_time(tmp_path):
    model = tiny.random_model(tmp_path / "m.gguf", template=None)
    for _ in range(2):
        assert "no chat template" in run(model, "Hi", "--max-tokens", 1, *EXACT).stderr


def test_the_templates_variables_are_json_or_a_file(tmp_path):
    model = tiny.random_model(tmp_path / "m.gguf", template="{{ motto }}" + CHATML)
    (tmp_path / "variables.json").write_text('{"motto": "abc"}')

    def length(*flags):
        done = run(model, "Hi", "--max-tokens", 1, "--json", *flags, *EXACT)
        return json.loads(done.stdout)["stats"]["prompt_tokens"]

    assert length("--chat-template-kwargs", '{"motto": "abcde"}') == length() + 5
    assert length("--chat-template-kwargs", tmp_path / "variables.json") == length() + 3


def test_each_flag_reaches_the_request(files, monkeypatch):
    asked, chat = {}, localspec.Model.chat

    def noting(model, prompt, system, **options):
        asked.update(options)
        return chat(model, prompt, system, **options)

    monkeypatch.setattr(localspec.Model, "chat", noting)
    flags, expected = [], {"max_tokens": 1, "dry_sequence_breakers": [";", "."]}
    for name, option in declared(RequestOptions).items():
        flag = name.replace("_", "-")
        if option.values.flag is bool:
            expected[name] = not option.default
            flags.append(f"--no-{flag}" if option.default else f"--{flag}")
        elif option.values.flag in (int, float):
            flags += [f"--{flag}", expected.setdefault(name, 1)]
    breakers = ["--dry-sequence-breakers", ";", "--dry-sequence-breakers", "."]
    assert run(files["target"], "Hi", *flags, *breakers, *EXACT).exit_code == 0
    assert asked == expected


def test_the_help_has_sections():
    sections = run("--help").stdout.partition("Options:")[2].split("\n\n")
    flags = "--quiet", "--continue", "--batch", "--top-k", "--draft"
    assert all(flag in section for flag, section in zip(flags, sections, strict=True))


def test_figures_give_the_share_of_each_drafter(tmp_path):
    model = tiny.scripted_model(tmp_path / "m.gguf", ["One ", "two ", "three ", "four"])
    flags = ["--draft", model, "--speculation", 2, "--json", "--logprobs", 1, "--stats"]
    done = run(model, "Hi", *flags)
    result = json.loads(done.stdout)
    assert result["sources"] == {"draft": len("two three "), "target": len("One four")}
    assert "text guessed: 56% draft" in done.stderr
    assert [entry["top"][0]["text"] for entry in result["logprobs"]][:2] == ["One ", "two "]


def test_each_file_that_is_not_utf8_is_named(tmp_path):
    settings_path().parent.mkdir(parents=True)
    settings_path().write_text("[presets.p]\nsystem = 'Café'", "cp1252")
    (tmp_path / "g").write_text('root ::= "é"', "utf-16")
    told = run("absent", "--preset", "p", "--grammar", tmp_path / "g").stderr
    assert "settings.toml was read as Windows-1252" in told
    assert "g was read as UTF-16" in told
