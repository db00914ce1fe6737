"""`run --batch`."""

import json
import os
import subprocess

import pytest

import localspec
from tests.runtime.loading.test_ollama import create  # noqa: F401
from tests.support import tiny
from tests.support.calling import calling_model
from tests.support.processes import COMMAND, started, wait_until
from tests.support.running import EXACT, records, run, write_lines
from tests.support.systems import WINDOWS, windows_lacks
from tests.support.terminal import terminal


@pytest.fixture
def answer(files, tmp_path):
    """Answers these bytes as a batch, and gives the results."""

    def answer(data, *flags):
        (source := tmp_path / "in.jsonl").write_bytes(data)
        flags = ["--max-tokens", 4, "--seed", 1, *flags, *EXACT]
        return records(run(files["target"], "--batch", source, *flags).stdout)

    return answer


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


@pytest.mark.parametrize("text", ['[\n{"prompt": "Hi"}\n]', '{\n"prompt": "Hi"\n}', '[{"a": 1}]'])
def test_another_format_is_refused_before_loading(tmp_path, text):
    (tmp_path / "in").write_text(text)
    with pytest.raises(localspec.OptionError, match="not JSONL"):
        run("-m", "absent", "--batch", tmp_path / "in")


LINES = ['{"id": "é", "prompt": "Café"}\n', '"Tschüß"\n']


@pytest.mark.parametrize(
    "data",
    [
        "".join(LINES).replace("\n", "\r\n").encode("utf-16"),
        "".join(LINES).encode("utf-16-be"),
        b"".join(line.encode("utf-16") for line in LINES),
        b"".join(line.encode("utf-8-sig") for line in LINES) + b"\x1a",
    ],
    ids=["PowerShell", "no BOM", "joined UTF-16", "joined UTF-8"],
)
def test_a_batch_reads_as_the_clean_one(answer, data):
    clean, other = answer("".join(LINES).encode()), answer(data)
    for name in ("line", "id", "key", "text"):
        assert [r.get(name) for r in other] == [r.get(name) for r in clean]


@pytest.mark.parametrize(
    ("byte", "told"), [(b"\xe9", "has the byte E9"), (b"\1", "control"), (b"\0", "control")]
)
def test_a_bad_byte_fails_its_line_alone(answer, byte, told):
    first, last = (line.encode() for line in LINES)
    results = answer(first + b'"caf' + byte + b'"\n' + last)
    assert (results[1]["line"], told in results.pop(1)["error"]) == (2, True)
    assert [r["text"] for r in results] == [r["text"] for r in answer(first + last)]


def test_a_number_that_json_lacks_becomes_null(answer):
    ids = "NaN", "[-Infinity, 1e999]", "1290384756102938476"
    results = answer("".join(f'{{"id": {id}, "prompt": "one"}}\n' for id in ids).encode())
    assert [result["id"] for result in results] == [None, [None, None], 1290384756102938476]


def test_no_id_is_so_deep_that_it_stops_the_batch(answer):
    lines = (f'{{"prompt": "Hi", "id": {"[" * depth}{"]" * depth}}}' for depth in range(800, 1000))
    *deep, last = answer("\n".join([*lines, '{"prompt": "Hi", "id": {"a": [1]}}']).encode())
    assert (["error" in result for result in deep], last["id"]) == ([True] * 200, {"a": [1]})


def test_a_key_that_could_change_the_reply_fails_its_line(answer, files):
    refused = {
        "max_completion_tokens": "Use max_tokens",
        "response_format": "Use json_schema",
        "temprature": "Use temperature",
        "maxTokens": "Use max_tokens",
        "System": "Use system",
        "model": "command line",
        "lora": "command line",
        "options": "beside the prompt",
        "n": "no such option",
    }
    notes = {"prompt_id": 2, "topic": 2, "answer": 2, "n": 1, "model": str(files["target"])}
    lines = [{"prompt": "Hi", key: 2} for key in refused] + [{"prompt": "Hi"} | notes]
    *failed, good = answer("\n".join(map(json.dumps, lines)).encode())
    for result, advice in zip(failed, refused.values(), strict=True):
        assert advice in result["error"]
    assert "error" not in good
    assert "--raw" in answer(b'{"prompt": "Hi", "system": "Sir"}', "--raw")[0]["error"]


def test_turns_are_dropped_only_if_that_is_asked_for(answer):
    turns = [{"role": role, "content": "x" * 40} for role in ["user", "assistant"] * 2 + ["user"]]
    line = json.dumps({"messages": turns}).encode()
    assert "--truncate" in answer(line, "--context", 128)[0]["error"]
    assert answer(line, "--context", 128, "--truncate")[0]["stats"]["prompt_tokens"] < 128


def test_a_reply_that_a_program_cannot_use_fails_its_line(tmp_path):
    tools = [{"name": "add", "parameters": {"properties": {"a": {"not": {}}}}}]
    cut = {"json_schema": {"const": "a long text"}, "max_tokens": 2}
    source = write_lines(tmp_path / "in", [{"prompt": "Hi"} | x for x in ({"tools": tools}, cut)])
    done = run(calling_model(tmp_path / "m.gguf", arguments={"a": 2}), "--batch", source, *EXACT)
    call, text = records(done.stdout)
    assert (call["tool_calls"], len(call["invalid_tool_calls"])) == ([], 1)
    assert ("invalid" in call["error"], "--max-tokens 2" in text["error"]) == (True, True)
    assert (done.exit_code, "Answered 0 of 2" in done.stderr) == (1, True)


def test_other_weights_at_the_same_path_do_not_go_on(tmp_path):
    model, output = tiny.random_model(tmp_path / "m.gguf"), tmp_path / "out.jsonl"
    source, weights = write_lines(tmp_path / "in.jsonl", ['"Hi"']), model.read_bytes()
    arguments = [model, "--batch", source, "--max-tokens", 2, *EXACT, "-o", output]
    run(*arguments)
    write_lines(source, ['"Hi"', '"Ho"'])
    facts, before = model.stat(), output.read_bytes()
    model.write_bytes(weights[:-100] + bytes([weights[-100] ^ 1]) + weights[-99:])
    if not WINDOWS:  # There a file has no other time that tells of a change.
        os.utime(model, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    with pytest.raises(localspec.OptionError, match="another model"):
        run(*arguments)
    assert output.read_bytes() == before
    model.write_bytes(weights)
    assert "2 of 2 lines, 1 of them earlier" in run(*arguments).stderr


def test_an_ollama_model_is_all_its_layers(create, tmp_path):  # noqa: F811
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": "Hi", "json_schema": {"const": "x"}}])
    arguments = ["--batch", source, *EXACT, "-o", tmp_path / "out.jsonl"]
    assert "--max-tokens 1" in run(create("m", params={"num_predict": 1}), *arguments).stderr
    assert run(create("m", system="Be brief."), *arguments).exit_code == 0
    with pytest.raises(localspec.OptionError, match="another model"):
        run(create("m", system="Be kind."), *arguments)


def test_results_follow_their_lines(files, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", ["Title", *({"id": x, "prompt": x} for x in "ab")])
    output = tmp_path / "out.jsonl"
    arguments = [files["target"], "--batch", source, "--max-tokens", 2, *EXACT, "-o", output]
    run(*arguments)
    write_lines(source, [{"id": x, "prompt": x} for x in "abc"])
    assert "3 of 3 lines, 2 of them earlier" in run(*arguments).stderr
    assert [(r["line"], r["id"]) for r in records(output.read_text())] == [*enumerate("abc", 1)]


@windows_lacks("limit on the size of files")
def test_a_batch_that_fills_the_disk_goes_on_and_leaves_nothing_else(files, tmp_path):
    (folder := tmp_path / "batch").mkdir()
    lines = ["Title", *({"id": "x" * 100_000, "prompt": f"{n}"} for n in range(8))]
    source, output = write_lines(folder / "in", lines), folder / "out"
    arguments = [files["target"], "--batch", source, "--max-tokens", 2, *EXACT, "-o", output]
    limited = ["sh", "-c", 'ulimit -f 500; exec "$@"', "sh", *COMMAND, "run", *map(str, arguments)]
    full = subprocess.run(limited, capture_output=True, text=True)
    assert "repeat the command to go on" in full.stderr
    inode = output.stat().st_ino
    assert "8 of 9 lines" in run(*arguments).stderr
    assert sorted(r["line"] for r in records(output.read_text())) == list(range(1, 10))
    assert (output.stat().st_ino, sorted(os.listdir(folder))) == (inode, ["in", "out"])
