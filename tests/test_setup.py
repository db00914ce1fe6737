"""Setting up and starting on machines that are not as they should be."""

import ast
import os
import runpy
import sys
from pathlib import Path

import pytest

from scripts import bootstrap
from tests.support.processes import localspec_command

MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"


def test_an_old_python_is_told_which_it_needs(monkeypatch):
    ast.parse(Path(bootstrap.__file__).read_text(), feature_version=(3, 9))
    monkeypatch.setattr(sys, "version_info", (3, 9, 6))
    with pytest.raises(SystemExit, match=r"Python 3\.11 or later"):
        runpy.run_path(bootstrap.__file__)


@pytest.mark.parametrize(
    ("says", "status", "before", "backend"),
    [
        (MISMATCH, 18, "cuda", "cuda"),
        (MISMATCH, 18, "", "cpu"),
        ("GPU 0: A card", 0, "cpu", "cuda"),
        ("GPU 0: A card", 0, "vulkan", "vulkan"),
        ("No devices found.", 0, "cuda", "cpu"),
    ],
)
def test_the_back_end_follows_nvidia_smi(
    tmp_path, monkeypatch, capsys, says, status, before, backend
):
    for program in ("nvidia-smi", "nvcc"):
        (tmp_path / program).write_text(f"#!/bin/sh\necho '{says}'\nexit {status}\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("LOCALSPEC_BACKEND", raising=False)
    monkeypatch.setattr(bootstrap.platform, "system", lambda: "Linux")
    assert bootstrap.choose_backend(before)[0] == backend
    assert (says in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize("command", ["doctor", "run"])
def test_a_library_that_does_not_load_is_a_plain_error(files, tmp_path, monkeypatch, command):
    (tmp_path / "libllama.so").write_text("no library")
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    done = localspec_command(command, files["target"], stdin=b"Hi")
    assert done.returncode == 1
    assert str(tmp_path / "libllama.so") in done.stderr
    assert "unset LLAMA_CPP_LIB_PATH" in done.stderr
