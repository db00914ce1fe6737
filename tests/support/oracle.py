"""llama.cpp's own driver of draft heads, from the library that its binding installs."""

import importlib.metadata
import os
import subprocess
from pathlib import Path

from scripts import llama

_TYPES = {"mtp-file": "mtp", "assistant": "mtp", "eagle3-d2t": "eagle3"}


def build(folder):
    """Call it before a test is given a home of its own, which would hide the cached source."""
    source, program = llama.source() / "vendor/llama.cpp", folder / "oracle"
    libraries = importlib.metadata.distribution("llama-cpp-python").locate_file("lib")
    command = [os.environ.get("CXX", "c++"), "-std=c++17", Path(__file__).with_suffix(".cpp")]
    command += [f"-I{source / part}" for part in ("common", "include", "ggml/include")]
    command += [f"-L{libraries}", "-lllama-common", "-lllama", "-lggml", "-lggml-base"]
    command += [f"-Wl,-rpath,{libraries}", "-o", program]
    subprocess.run(command, check=True, env=os.environ | {"LD_LIBRARY_PATH": str(libraries)})
    return program, libraries


def drafts(oracle, kind, target, head, tokens, first, count):
    """Its chain of `count` after each beginning of `tokens`, by its length, from `first` on."""
    program, libraries = oracle
    command = [program, "-m", target, *(["-md", head] if head else [])]
    command += ["--spec-type", f"draft-{_TYPES.get(kind, kind)}", "--spec-draft-n-max", str(count)]
    command += [
        "-t",
        "1",
        "-c",
        "512",
        "-fa",
        "off",
        "-dev",
        "none",
        "-devd",
        "none",
        "-fit",
        "off",
    ]
    command += [part for flag in ("-ctk", "-ctv", "-ctkd", "-ctvd") for part in (flag, "f32")]
    done = subprocess.run(
        command,
        input=" ".join(map(str, [first, *tokens])),
        capture_output=True,
        text=True,
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries)},
    )
    assert done.returncode == 0, done.stderr
    return dict(enumerate(([*map(int, line.split())] for line in done.stdout.splitlines()), first))
