"""How fast the Windows build decodes under Wine, beside Linux. Run `make test-windows` first."""

import argparse
import json
import statistics
from pathlib import Path

from scripts.wine import checks
from scripts.wine.clone import Clone
from scripts.wine.machine import Machine

PROMPT = "Write a long story about a lighthouse keeper."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", default="2")
    given = parser.parse_args()
    path, clone = given.model.resolve(), Clone(Machine())
    flags = [PROMPT, "--temperature", "0", "--max-tokens", "128", "--threads", given.threads]
    flags += ["--draft", "none", "--speculation", "off", "--json"]
    ratios = []
    with clone.machine.running():
        for _ in range(given.rounds):
            linux = json.loads(checks.on_linux(["run", str(path), *flags]))
            windows = json.loads(checks.on_windows(clone, ["run", path, *flags]))
            speeds = [reply["stats"]["tokens_per_second"] for reply in (linux, windows)]
            ratios.append(speeds[1] / speeds[0])
            text = "the same text" if linux["text"] == windows["text"] else "another text"
            print(f"Linux {speeds[0]:.1f}, Windows {speeds[1]:.1f} tokens a second, {text}")
    spread = f"{min(ratios):.2f}–{max(ratios):.2f}"
    print(f"Windows decodes at {statistics.median(ratios):.2f} ({spread}) of Linux's speed.")


if __name__ == "__main__":
    main()
