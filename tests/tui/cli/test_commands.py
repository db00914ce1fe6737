import dataclasses
import json
import os
import subprocess

import httpx2
import pytest

import localspec
from tests.support import tiny, vision
from tests.support.processes import COMMAND, localspec_command, press_ctrl_c, started
from tests.support.shapes import SHAPES, hollow_model
from tests.support.systems import WINDOWS

# Windows allows no ASCII control code in a name, but does allow the one-byte form of ESC [.
ESCAPE, SHOWN = ("\x9b", "\ufffd") if WINDOWS else ("\x1b", "␛")


@pytest.fixture
def hello(tmp_path):
    return tiny.scripted_model(tmp_path / "hello.gguf", ["Hel", "lo ", "[/b]"])


@pytest.fixture
def endless(tmp_path):
    return tiny.scripted_model(tmp_path / "endless.gguf", ["word\n" * 10], loop=True, context=60000)


def test_run_in_a_pipeline_prints_only_the_text(hello):
    done = localspec_command("run", hello, "--draft", hello, stdin="Hé".encode("utf-16"))
    assert (done.returncode, done.stdout) == (0, "Hello [/b]\n")
    assert done.stderr.startswith("The piped input was read as UTF-16.")
    assert "tok/s" in localspec_command("run", hello, "Hi", "--stats").stderr
    assert localspec_command("run", hello, "Hi").stderr == ""


def test_run_json_is_the_apis_reply(files, tmp_path, load):
    (tmp_path / "in.txt").write_bytes("Café\r\nau lait".encode("cp1252"))
    (tmp_path / "s.json").write_text('{"type": "string", "maxLength": 9}', "utf-8-sig")
    exact = ["--kv-type", "f32", "--no-flash-attention", "--threads", 1, "--seed", 4]
    inputs = ["--file", tmp_path / "in.txt", "--json-schema", tmp_path / "s.json"]
    result = json.loads(localspec_command("run", files["target"], "--json", *exact, *inputs).stdout)
    schema = {"type": "string", "maxLength": 9}
    reply = load(files["target"]).chat("Café\nau lait", seed=4, json_schema=schema)
    assert (result["text"], result["finish_reason"]) == (reply.text(), "stop")
    assert result["stats"]["prompt_tokens"] == reply.stats.prompt_tokens


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "told"),
    [
        (["run", "MODEL"], b"", 2, "no prompt"),
        (["run", "MODEL", "Hi", "--top-p", "7"], b"", 2, "top_p"),
        (["run", "MODEL", "Hi", "--gpu-layers", "lots"], b"", 2, "gpu_layers"),
        (["run", "MODEL"], b"\0\1\2\3", 1, "binary"),
        (["run", "MODEL"], b"x" * 4_000_001, 1, "4 MB"),
        (["run", "MODEL", "--file", "absent.txt"], b"", 1, "absent.txt"),
        (["run", "MODEL", "Hi", "--json-schema", "{broken"], b"", 1, "not valid JSON"),
        (["run", "-m", "[/b]\x1b[2J", "Hi"], b"", 1, "[/b]␛[2J"),
        (["pull", "qwen4"], b"", 1, "Did you mean qwen3"),
        (["chat"], b"", 1, "needs a terminal"),
        (["serve", "MODEL", "--host", "0.0.0.0"], b"", 1, "needs a key"),
        (["bench", "MODEL", "--llama-server", "absent"], b"", 1, "Cannot start"),
    ],
    ids=range(12),
)
def test_failures_are_plain(hello, arguments, stdin, status, told):
    done = localspec_command(*(hello if a == "MODEL" else a for a in arguments), stdin=stdin)
    assert (done.returncode, done.stdout) == (status, "")
    assert told in done.stderr


@pytest.mark.parametrize(("ending", "status"), [("closed pipe", 0), ("Ctrl+C", 130)])
def test_run_ends_cleanly(endless, ending, status):
    with started("run", endless, "Hi", "--draft", "none", "--context", 60000) as process:
        assert process.stdout.readline() == b"word\n"
        if ending == "Ctrl+C":
            press_ctrl_c(process)
            process.stdout.read()
        process.stdout.close()
        assert (process.wait(), process.stderr.read().strip()) == (status, b"")


def test_import_list_pair_and_doctor(files, tmp_path):
    large = tiny.random_model(tmp_path / f"large{ESCAPE}[1m.gguf", layers=8)
    for path in (large, files["good"]):
        assert localspec_command("import", path).returncode == 0
    listed = json.loads(localspec_command("list", "--json").stdout)
    assert [model["path"] for model in listed] == [str(files["good"]), str(large)]
    assert f"large{SHOWN}[1m" in localspec_command("list").stdout
    assert "uses good" in localspec_command("pair", large).stdout
    assert json.loads(localspec_command("pair", large, "good", "--json").stdout)["match"] == "exact"
    report = localspec_command("doctor", large).stdout
    assert all(word in report for word in ("Back ends", "CPU", "draft   good"))


def test_show_explains_a_model_that_has_no_weights_to_load(tmp_path):
    shape = dataclasses.replace(SHAPES["qwen3:0.6b"], vocabulary=len(tiny.vocabulary()))
    path = hollow_model(tmp_path / f"m{ESCAPE}[1m.gguf", shape, tiny.vocabulary())
    text = localspec_command("show", path, "--gpu-layers", 0).stdout
    assert all(
        words in text for words in (f"target  m{SHOWN}[1m", "a cache of q8_0", "a context of")
    )
    assert "The context grows as needed, up to " in text
    done = localspec_command("show", path, "--context", 1024, "--kv-type", "f32", "--json")
    assert json.loads(done.stdout)["context_limit"] == 1024
    [target] = json.loads(done.stdout)["models"]
    # Keys and values of 1,024 floats in each of 28 layers.
    assert (target["context"], target["cache_bytes"]) == (1024, 1024 * 28 * 2 * 1024 * 4)


def test_show_names_the_projector_that_would_be_loaded(tmp_path):
    model = vision.write_model(tmp_path / "seeing", "qwen2vl")
    vision.write_projector(named := tmp_path / "named.gguf", "qwen2vl", 64)
    found = model.with_name("mmproj-qwen2vl.gguf")
    for flags, path in ([], found), (["--projector", named], named):
        report = json.loads(localspec_command("show", model, *flags, "--json").stdout)
        assert report["projector"] == str(path)


def test_catalog_version_and_completion():
    *rows, _, _, advice = localspec_command("catalog").stdout.splitlines()
    checked = {row.split()[0]: row.split()[-1] for row in rows}
    assert (checked["qwen3.8:27b-q4_k_m"], checked["smollm2:135m-f16"]) == ("no", "yes")
    assert advice.rpartition("localspec pull ")[2] in checked
    assert localspec_command("--version").stdout == f"localspec {localspec.__version__}\n"
    typed = {
        "_LOCALSPEC_COMPLETE": "complete_bash",
        "COMP_WORDS": "localspec run gemma4:1",
        "COMP_CWORD": "2",
    }
    completed = subprocess.check_output(COMMAND, env=os.environ | typed, text=True)
    assert completed.split() == ["gemma4:12b-q4_0"]


@pytest.mark.slow
def test_bench(files):
    arguments = (
        "bench",
        files["target"],
        "--draft",
        files["good"],
        "--max-tokens",
        8,
        "--context",
        1024,
    )
    result = json.loads(localspec_command(*arguments, "--json").stdout)
    overall = [row["contender"] for row in result["summary"] if row["kind"] == "all"]
    assert overall == ["plain again", "plain", "localspec"]
    assert {t["tokens"] for trial in result["trials"] for t in trial["timings"].values()} == {8}
    assert all(word in localspec_command(*arguments).stdout for word in ("▇", "SPEED-UP", "edit"))


def test_serve(hello):
    with started("serve", hello, "--port", 0, "--draft", "none") as process:
        url = process.stderr.readline().split()[-1].decode()
        reply = httpx2.post(f"{url}/completions", json={"prompt": "x"}, timeout=60).json()
        assert reply["choices"][0]["text"] == "Hello [/b]"
        press_ctrl_c(process)
        process.wait()
        assert b"Traceback" not in process.stderr.read()
