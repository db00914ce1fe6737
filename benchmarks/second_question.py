"""Two questions about one file of 2,000 tokens, each through `localspec run` in a new process."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import localspec
from localspec.engine.cache import disk
from localspec_registry import library
from tests.support.processes import started

TOKENS = 2000
QUESTIONS = ("What is this text about?", "Name one command that it mentions.")


def seconds(*arguments: object) -> tuple[float, float]:
    """From the command to the first text, and to the end of the process."""
    began = time.perf_counter()
    flags = ["--max-tokens", 16, "--temperature", 0, "--disk-cache", 4096]
    with started("run", *arguments, *flags) as process:
        assert process.stdout.read(1), process.stderr.read()
        first = time.perf_counter() - began
        process.communicate()
    return first, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    target, draft = (library.resolve(name).path for name in (arguments.model, arguments.draft))
    text = (Path(__file__).parent.parent / "docs/api.md").read_text()
    with tempfile.TemporaryDirectory() as home:
        os.environ["LOCALSPEC_HOME"], file = home, Path(home, "notes.md")
        with localspec.load(target, draft) as model:
            end = next(n for n in range(len(text))[::20] if len(model.tokenize(text[:n])) >= TOKENS)
        file.write_text(text[:end])
        rounds = []
        for _ in range(arguments.rounds):
            disk.clear()
            rounds.append([seconds(target, q, "--draft", draft, "--file", file) for q in QUESTIONS])
        for name, times in zip(("First", "Second"), zip(*rounds, strict=True), strict=True):
            first, whole = map(statistics.median, zip(*times, strict=True))
            print(f"{name} question: text after {first:.1f} s, done after {whole:.1f} s")
        print(f"On disk: {sum(disk.sizes()) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
