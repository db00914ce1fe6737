import os
import subprocess
import sys
import types

import pytest
from typer.testing import CliRunner

import localspec
from localspec_tui.cli import main
from localspec_tui.cli.commands import make_app
from localspec_tui.cli.table import HELP
from tests.support import tiny
from tests.support.processes import COMMAND, localspec_command
from tests.support.systems import windows_lacks

RUNTIME = {"numpy", "llama_cpp", "gguf", "huggingface_hub", "httpx2", "jinja2", "mcp", "PIL"}
PARSER = {"typer", "pydantic"}
SCREEN = {"rich", "textual"}
SLOW = pytest.mark.slow


def imported(*arguments):
    """The top-level packages that Python imports."""
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    packages = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "localspec_tui" in packages
    return packages


@pytest.mark.parametrize(
    ("words", "spared"),
    [
        (["--help"], RUNTIME | PARSER | SCREEN | {"localspec"}),
        (["list"], RUNTIME | PARSER | SCREEN),
        (["--version"], RUNTIME | SCREEN | {"starlette"}),
    ],
)
def test_a_quick_command_imports_little(files, words, spared):
    if words == ["list"]:
        localspec_command("import", files["target"])
    assert imported(*COMMAND[1:], *words) & spared == set()


def test_the_first_screen_needs_neither_the_runtime_nor_the_parser():
    modules = "localspec_tui.cli.main, localspec_tui.cli.opening, localspec_tui.chat.app"
    assert imported("-c", f"import {modules}") & (RUNTIME | PARSER) == set()


def test_windows_leaves_the_arguments_as_they_were_typed(monkeypatch):
    monkeypatch.setattr("typer.core.os", types.SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setenv("SECRET", "its value")
    with pytest.raises(localspec.LocalspecError, match=r"called \$SECRET\."):
        main._start(["pair", "$SECRET"])


def test_the_quick_help_is_the_parsers():
    shown = CliRunner().invoke(make_app(), ["--help"], prog_name="localspec", terminal_width=78)
    assert shown.output == HELP + "\n"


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
