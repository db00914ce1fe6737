"""This benchmark measures `localspec run` and the chat while the user's server holds their model.

It runs the real commands in an empty state folder, and the chat in a pseudo-terminal, which
Windows lacks.
"""

import argparse
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from localspec.bench.servers import serving
from localspec_registry import library

COMMAND = [sys.executable, "-m", "localspec_tui"]
FILE_TOKENS = 2000
_CHAT_SECONDS = 120


def timed_run(model: Path, *arguments: object) -> tuple[float, dict[str, Any]]:
    """The seconds from the start of `run` until it prints a reply of one token, and its figures."""
    command = [*COMMAND, "run", model, *arguments, "--max-tokens", 1, "--json"]
    began = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        process.stdout.peek(1)  # type: ignore[attr-defined]
        seconds = time.perf_counter() - began
        return seconds, json.load(process.stdout)["stats"]


def notes_of(n_tokens: int, count_tokens: Any) -> str:
    lines = [
        f"Box {n} is in room {n * 7 % 31}, and holds {n * 13 % 97} books.\n" for n in range(999)
    ]
    per_line = count_tokens("".join(lines[:100])) / 100
    return "".join(lines[: round(n_tokens / per_line)])


def chat_megabytes(model: Path) -> float:
    """The resident memory of a chat and its children, once it has had a reply from the server."""
    if sys.platform == "win32":
        raise SystemExit("The chat's memory can be measured only on Linux and macOS.")
    ours, theirs = os.openpty()

    def wait_for(text: bytes) -> None:
        seen, deadline = b"", time.monotonic() + _CHAT_SECONDS
        while text not in seen:
            if not select.select([ours], [], [], max(0, deadline - time.monotonic()))[0]:
                raise SystemExit(f"The chat did not show {text.decode()!r}.")
            seen += os.read(ours, 1 << 16)

    ends: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*COMMAND, "chat", str(model)], **ends) as process:
        try:
            wait_for(b"server, ")
            os.write(ours, b"Name a colour, in one word.\r")
            wait_for(b"tok/s")
            chat = psutil.Process(process.pid)
            return sum(each.memory_info().rss for each in (chat, *chat.children(True))) / 1e6
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    model = library.resolve(arguments.model).path
    with tempfile.TemporaryDirectory() as home:
        os.environ["LOCALSPEC_HOME"] = home
        with serving([*COMMAND, "serve", model]) as (client, _):
            timed_run(model, "The first request starts the server's template engine.")
            runs = [timed_run(model, f"{n} and one more is?") for n in range(arguments.rounds)]
            added = sorted(seconds - stats["first_token_seconds"] for seconds, stats in runs)
            print(
                f"`run` adds {statistics.median(added):.2f} s to a short prompt's own time,",
                f"from {added[0]:.2f} to {added[-1]:.2f} (the aim is at most 0.4)",
            )

            def count_tokens(text: str) -> int:
                return len(client.post("/tokenize", json={"content": text}).json()["tokens"])

            (notes := Path(home, "notes.txt")).write_text(
                notes_of(FILE_TOKENS, count_tokens), "utf-8"
            )
            first, _ = timed_run(model, "Where is box 3?", "--file", notes)
            second, stats = timed_run(model, "How many books does box 9 hold?", "--file", notes)
            print(
                f"Two questions about a file start after {first:.2f} s and {second:.2f} s, with",
                f"{stats['cached_tokens']} of {stats['prompt_tokens']} tokens cached:",
                f"{first / second:.1f} times sooner (the aim is at least 5)",
            )
            print(f"The chat takes {chat_megabytes(model):.0f} MB (the aim is under 150)")
        print(
            f"Prompts on disk: {len(list(Path(home).glob('cache/prompts*/*')))} (the aim is none)"
        )


if __name__ == "__main__":
    main()
