"""The time to read a large header, to list 100 known models and to print the help."""

import os
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

from localspec_registry.metadata.header import read_header
from localspec_registry.metadata.modelfile import ModelInfo
from tests.support import tiny
from tests.support.processes import localspec_command


def show(label: str, work: Callable[[], object]) -> None:
    print(f"{label}: {statistics.median(timeit.repeat(work, number=1, repeat=7)):.3f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOCALSPEC_HOME"] = f"{folder}/home"
        large = tiny.random_model(Path(folder, "0.gguf"), tokens=tiny.large_vocabulary(150_000))
        for number in range(1, 100):
            Path(folder, f"{number}.gguf").hardlink_to(large)
        show("A 150,000-token header", lambda: read_header(large))
        show("The same with its vocabulary key", lambda: ModelInfo.of([read_header(large)], 0))
        localspec_command("import", folder)
        listed = len(localspec_command("list").stdout.splitlines()) - 1
        show(f"localspec list, {listed} models", lambda: localspec_command("list"))
        show("localspec --help", lambda: localspec_command("--help"))


if __name__ == "__main__":
    main()
