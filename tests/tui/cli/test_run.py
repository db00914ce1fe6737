"""`run`, in this process."""

import json

import pytest
from typer.testing import CliRunner

import localspec
from localspec_tui.cli.commands import make_app
from localspec_tui.settings.values import settings_path
from tests.support import tiny
from tests.support.calling import calling_model
from tests.support.processes import started, wait_until
from tests.support.terminal import terminal

APP = make_app(["run"])
EXACT = ["--kv-type", "f32", "--no-flash-attention", "--threads", 1, "--draft", "none"]


def run(*arguments):
    return CliRunner().invoke(APP, ["run", *map(str, arguments)], catch_exceptions=False)


def write_lines(path, lines):
    path.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))
    return path


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--max-tokens", 5], "--max-tokens 5"),
        (["--max-tokens", 5, "--json"], "--max-tokens 5"),
        (["--max-tokens", -1, "--seed", -1, "--top-k", -1, "--context", 64], "context of 64"),
    ],
)
def test_each_time_one_line_names_the_limit(files, flags, told):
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


def test_a_fault_of_the_reply_is_told_every_time(tmp_path):
    tools = json.dumps([{"name": "add", "parameters": {"properties": {"a": {"multipleOf": 7}}}}])
    model = calling_model(tmp_path / "m.gguf", arguments={"a": 2})
    for _ in range(2):
        assert "2 is not a multiple of 7" in run(model, "Add", "--tools", tools, *EXACT).stderr


def test_figures_say_who_guessed(tmp_path):
    model = tiny.scripted_model(tmp_path / "m.gguf", ["One ", "two ", "three ", "four"])
    flags = ["--draft", model, "--speculation", 2, "--json", "--logprobs", 1, "--stats"]
    done = run(model, "Hi", *flags)
    result = json.loads(done.stdout)
    assert result["sources"] == {"draft": len("two three "), "target": len("One four")}
    assert "text guessed: 56% draft" in done.stderr
    assert [entry["top"][0]["text"] for entry in result["logprobs"]][:2] == ["One ", "two "]


@pytest.mark.slow
def test_a_terminal_shows_loading_and_a_batchs_progress(files, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", ['"Hi"', '"Ho"'])
    flags = ["--batch", source, "-o", tmp_path / "out", "--max-tokens", 2]
    with terminal("run", files["target"], *flags) as window:
        window.until("Answered 2 of 2")
    assert all(words in window.raw for words in (b"Measuring", b"Answering", b"2/2"))


def test_a_bad_line_does_not_stop_the_rest(files, tmp_path, load):
    lines = [
        {"id": "a", "prompt": "One", "note": 1},
        "{broken",
        "",
        {"prompt": "Two", "top_p": 7},
        {"prompt": "x" * 600},
        "[]",
        {"text": "Hi"},
        {"prompt": 5},
        {"messages": [{"role": "user", "content": "Two"}], "system": "Sir", "max_tokens": 3},
        {"prompt": "Hi", "logit_bias": {str(len(tiny.CONTROLS) + ord("q")): 100}},
    ]
    source = write_lines(tmp_path / "in.jsonl", lines)
    done = run(files["target"], "--batch", source, "--max-tokens", 6, "--seed", 1, *EXACT)
    results, model = records(done.stdout), load(files["target"])
    assert [result["line"] for result in results if "error" in result] == [2, 4, 5, 6, 7, 8]
    assert [(r["line"], r.get("id"), r["text"]) for r in results if "error" not in r] == [
        (1, "a", model.chat("One", max_tokens=6, seed=1).text()),
        (9, None, model.chat("Two", "Sir", max_tokens=3, seed=1).text()),
        (10, None, "qqqqqq"),
    ]
    assert done.exit_code == 1
    assert all(words in done.stderr for words in ("line 4: top_p", "'note'", "Answered 3 of 9"))


@pytest.mark.slow
def test_a_killed_batch_resumes(files, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": f"{n % 50}"} for n in range(60)])
    output = tmp_path / "out.jsonl"
    arguments = [files["target"], "--batch", source, "--max-tokens", 20, "--seed", 1, *EXACT]
    with started("run", *arguments, "-o", output):
        wait_until(lambda: output.exists() and output.read_text().count("\n") > 2)
    first, second, third = output.read_text().splitlines(keepends=True)[:3]
    output.write_text(first + second + third[:50])
    assert "60 of 60 lines, 2 of them earlier" in run(*arguments, "-o", output).stderr
    assert output.read_text().startswith(first + second)
    resumed, whole = records(output.read_text()), records(run(*arguments).stdout)
    assert [(r["line"], r["text"]) for r in resumed] == [(r["line"], r["text"]) for r in whole]


def test_a_corrected_line_is_answered_and_no_file_is_lost(files, tmp_path):
    source, output = write_lines(tmp_path / "in.jsonl", ['"Hi"', "{"]), tmp_path / "out.jsonl"
    arguments = [files["target"], "--batch", source, "--max-tokens", 2, *EXACT, "-o"]
    assert run(*arguments, output).exit_code == 1
    write_lines(source, ['"Hi"', '"Ho"'])
    assert "1 of them earlier" in run(*arguments, output).stderr
    assert ["text" in record for record in records(output.read_text())] == [True, True]
    (notes := tmp_path / "notes").write_text("One unfinished line")
    for path, more in ((source, []), (notes, []), (output, ["--seed", 1])):
        before = path.read_bytes()
        with pytest.raises(localspec.OptionError, match="another --output"):
            run(*arguments, path, *more)
        assert path.read_bytes() == before


@pytest.mark.parametrize("text", ["", '[\n{"prompt": "Hi"}\n]', '{\n"prompt": "Hi"\n}', "a,b\n1,2"])
def test_another_format_is_refused_before_loading(tmp_path, text):
    (tmp_path / "in").write_text(text)
    with pytest.raises(localspec.OptionError, match="not JSONL"):
        run("absent", "--batch", tmp_path / "in")


def test_each_file_that_is_not_utf8_is_named(tmp_path):
    settings_path().parent.mkdir(parents=True)
    settings_path().write_text("[presets.p]\nsystem = 'Café'", "cp1252")
    (tmp_path / "g").write_text('root ::= "é"', "utf-16")
    told = run("absent", "--preset", "p", "--grammar", tmp_path / "g").stderr
    assert "settings.toml was read as Windows-1252" in told
    assert "g was read as UTF-16" in told
