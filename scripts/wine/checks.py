"""What a user does first, with a real model, on the Windows machine."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import platformdirs

from scripts.wine.clone import Clone

# With quantised weights the rows are rounded to 8 bits too. That magnifies the last bit in which
# two C libraries differ, until it changes words.
_MODEL = "smollm2:135m-f16"
_PROMPT = "Why is the sky blue? Answer Zoë in $5 words or 100%."
_CITY = {"type": "string", "maxLength": 20}
_TOOL = {
    "name": "get_weather",
    "description": "The weather in a city",
    "parameters": {"type": "object", "properties": {"city": _CITY}, "required": ["city"]},
}


def model() -> Path:
    """SmolLM2-135M, which is pulled once into the folder where the slow tests keep it."""
    home = platformdirs.user_cache_path("localspec-tests", appauthor=False)
    pull = f"import localspec; print(localspec.pull({_MODEL!r}, convert=True).target.path)"
    return Path(_python(["-c", pull], home).strip())


def same_text(clone: Clone, path: Path) -> None:
    [shown] = json.loads(on_windows(clone, ["show", path, "--draft", "none", "--json"]))["models"]
    if "100% of the weights" not in shown["kernels"]:
        sys.exit(f"Windows does not use our kernels, but: {shown['kernels']}")
    words = [_PROMPT, "--temperature", "0", "--max-tokens", "64", "--draft", "none", "--json"]
    there = json.loads(on_windows(clone, ["run", path, *words]))["text"]
    here = json.loads(on_linux(["run", str(path), *words]))["text"]
    if there != here or not here:
        sys.exit(f"The replies differ.\nWindows: {there!r}\nLinux:   {here!r}")
    print(f"On our kernels ({shown['kernels']}), both systems reply: {here!r}", flush=True)


def tool_call(clone: Clone, path: Path) -> None:
    command = (clone.command, "serve", path, "--draft", "none", "--port", "0")
    body = {
        "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
        "tools": [{"type": "function", "function": _TOOL}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
    }
    with clone.machine.start(command, clone.folder, {}) as server:
        try:
            answer = _post(f"{_address(server)}/chat/completions", body)
        finally:
            server.kill()
    [call] = answer["choices"][0]["message"]["tool_calls"]
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    if name != _TOOL["name"] or not isinstance(arguments.get("city"), str):
        sys.exit(f"The server's call does not fit the tool: {call}")
    print(f"The server called {name} with {arguments}.", flush=True)


def compare_speed(clone: Clone, path: Path) -> None:
    """Prints how fast each system decodes without speculation, in five alternating runs."""
    words = ["Write a long story about a lighthouse keeper.", "--max-tokens", "128", "--json"]
    words += ["--temperature", "0", "--threads", "2", "--draft", "none", "--speculation", "off"]
    ratios = []
    for _ in range(5):
        replies = on_linux(["run", str(path), *words]), on_windows(clone, ["run", path, *words])
        here, there = (json.loads(reply)["stats"]["tokens_per_second"] for reply in replies)
        ratios.append(there / here)
        print(f"Linux {here:.1f}, Windows {there:.1f} tokens a second", flush=True)
    spread = f"{min(ratios):.2f}–{max(ratios):.2f}"
    print(f"Windows decodes at {statistics.median(ratios):.2f} ({spread}) of Linux's speed.")


def _address(server: subprocess.Popen[bytes]) -> str:
    assert server.stdout
    for line in server.stdout:
        print(said := line.decode(errors="replace").strip(), flush=True)
        if said.startswith("Serving"):
            return said.split()[-1]
    sys.exit("The server did not start, for the reason above.")


def _post(address: str, body: object) -> Any:
    request = Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=300) as reply:
        return json.load(reply)


def on_windows(clone: Clone, words: Sequence[str | Path]) -> bytes:
    with clone.machine.start((clone.command, *words), clone.folder, {}, subprocess.PIPE) as program:
        output, errors = program.communicate()
    if program.returncode:
        sys.exit(f"`localspec {words[0]}` failed on Windows: {errors.decode(errors='replace')}")
    return output


def on_linux(words: Sequence[str]) -> str:
    with tempfile.TemporaryDirectory() as home:
        return _python(["-m", "localspec_tui", *words], Path(home))


def _python(words: Sequence[str], home: Path) -> str:
    settings = os.environ | {"LOCALSPEC_HOME": str(home)}
    return subprocess.check_output(
        [sys.executable, *words], env=settings, input="", encoding="utf-8"
    )
