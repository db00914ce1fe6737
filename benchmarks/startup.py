"""How soon the commands and the chat start, beside an earlier commit. Needs git's history."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import tiny
from tests.support.processes import localspec_command
from tests.support.terminal import terminal

ROOT = Path(__file__).parent.parent


def use(tree: Path, home: Path) -> None:
    roots = (tree, tree / "tui", tree / "model_registry")
    os.environ |= {"PYTHONPATH": os.pathsep.join(map(str, roots)), "LOCALSPEC_HOME": str(home)}


def command(*words: str) -> float:
    began = time.perf_counter()
    assert localspec_command(*words).returncode == 0
    return time.perf_counter() - began


def first_screen(*words: str) -> float:
    """Until three lines of the screen have something on them."""
    began = time.perf_counter()
    with terminal(*words) as window:
        while window.process.poll() is None:
            seconds = time.perf_counter() - began
            if sum(bool(line.strip()) for line in window.text().split("\n")) >= 3:
                return seconds
            time.sleep(0.002)
    raise SystemExit(f"The chat ended:\n{window.text()}")


def python_alone() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", ""], check=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="79979e1")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (earlier := folder / "earlier").mkdir()
        archive = subprocess.check_output(["git", "archive", arguments.commit], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=earlier, check=True)
        # Both start from compiled modules, as they do once installed.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ |= {"PYTHONPYCACHEPREFIX": str(folder / "compiled"), "HOME": name}
        os.chdir(folder)
        model = str(tiny.random_model(folder / "model.gguf"))
        trees = [(earlier, folder / "home-then"), (ROOT, folder / "home-now")]
        for tree in trees:
            use(*tree)
            command("import", model)
        print(f"{'':24}{arguments.commit:>10}{'now':>10}  ratio")
        for label, measure in {
            "Python alone": python_alone,
            "--help": lambda: command("--help"),
            "list": lambda: command("list"),
            "The chat's first screen": lambda: first_screen("chat", model),
        }.items():
            times: list[list[float]] = [[], []]
            for _ in range(1 + arguments.rounds):
                for tree, own in zip(trees, times, strict=True):
                    use(*tree)
                    own.append(measure())
            then, now = (1000 * statistics.median(own[1:]) for own in times)
            print(f"{label:24}{then:7.0f} ms{now:7.0f} ms  {now / then:5.2f}")
        os.chdir(ROOT)


if __name__ == "__main__":
    main()
