import os
import subprocess
import sys
import types

import pytest

import localspec
from localspec_tui.cli import main
from tests.support import tiny
from tests.support.processes import COMMAND, localspec_command
from tests.support.systems import windows_lacks

RUNTIME = {"numpy", "llama_cpp", "gguf", "huggingface_hub", "httpx2", "jinja2", "mcp", "PIL"}
SCREEN = {"rich", "textual"}
SERVER = {"starlette", "uvicorn"}
SLOW = pytest.mark.slow


def imported(*arguments):
    """The top-level packages that Python imports."""
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    packages = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "localspec_tui" in packages
    return packages


@pytest.mark.parametrize("words", [["--help"], ["list"], ["--version"]])
def test_a_quick_command_imports_little(files, words):
    if words == ["list"]:
        localspec_command("import", files["target"])
    assert imported(*COMMAND[1:], *words) & (RUNTIME | SCREEN | SERVER) == set()


def test_the_first_screen_does_not_import_the_runtime():
    modules = "localspec_tui.cli.main, localspec_tui.cli.chat, localspec_tui.chat.app"
    assert imported("-c", f"import {modules}") & (RUNTIME | SERVER) == set()


def test_windows_leaves_the_arguments_as_they_were_typed(monkeypatch):
    monkeypatch.setattr("typer.core.os", types.SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setenv("SECRET", "its value")
    with pytest.raises(localspec.LocalspecError, match=r"called \$SECRET\."):
        main._start(["pair", "$SECRET"])


@windows_lacks("sh, which these commands are written for")
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    ("words", "told"),
    [
        pytest.param("run MODEL Hi --draft none >/dev/full", "No space left", marks=SLOW),
        ("list --json >/dev/full", "No space left"),
        ("--help >&-", "Cannot write the output"),
        pytest.param("run MODEL Hi --draft none <&- >&-", "Cannot write the output", marks=SLOW),
        ("import '~nobody-here/x'", "nobody-here/x"),
        (f"import {'x' * 5000}", "xxx"),
        pytest.param(f"bench MODEL --rounds {'1' * 30}", "", marks=SLOW),
    ],
    ids=range(7),
)
def test_any_failure_is_one_message(tmp_path, monkeypatch, words, told):
    monkeypatch.delenv("LOCALSPEC_TRACEBACK")
    model = tiny.scripted_model(tmp_path / "m.gguf", ["Hello"])
    script = f'exec "$@" {words.replace("MODEL", str(model))}'
    done = subprocess.run(
        ["sh", "-c", script, "sh", *COMMAND], input="", capture_output=True, text=True
    )
    assert done.returncode in (1, 2)
    assert done.returncode == 2 or done.stderr.count("\n") == 1, done.stderr
    assert told in done.stderr


@pytest.mark.parametrize("words", [["catalog"], ["--help"], ["run", "--help"]])
def test_a_closed_pipe_is_no_failure(words):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, *words], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
